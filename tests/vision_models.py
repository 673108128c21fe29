"""The vision models that tests serve, and transformers as the judge of what they should say about images."""

import base64
import io
import json
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.models import GATED_DELTA, GATED_EXPERTS, QWEN3_5_ROPE, TINY_DECODER, lengthen_memory

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' or 'image' in part or 'image_url' in part %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% elif 'text' in part %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As the published one, it knows only parts of the type `image`.
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}:"
    "{% if message['content'] is string %} {{ message['content'] }}{% else %}"
    "{% if message['content'][0]['type'] != 'image' %} {% endif %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% elif part['type'] == 'image' %}<image>{% endif %}"
    "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Each list starts at id 256: the start token, the end token, the placeholder, and then the rest.
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
SMOLVLM_TOKENS = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SMOLVLM_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
PLACEHOLDER_ID = 258

_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN_TOWER = {"depth": 3, "num_heads": 3, "patch_size": 4}
_LATER_QWEN_TOWER = _QWEN_TOWER | {"hidden_size": 48, "intermediate_size": 67, "out_hidden_size": 96}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 3,
    "intermediate_size": 67,
    "patch_size": 4,
}
_QWEN_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "video_token_id": 261}
# A token is 8 pixels square, and an image takes from 4 to 64 tokens.
_QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "min_pixels": 4 * 64, "max_pixels": 64 * 64}

# By transformers' `model_type`: the config's top level, its text and vision parts, and the image processor's settings.
VISION_FAMILIES = {
    "qwen2_vl": (
        _QWEN_IDS,
        {"rope_parameters": _MROPE},
        _QWEN_TOWER | {"embed_dim": 48, "hidden_size": 96, "mlp_ratio": 2},
        _QWEN_PROCESSOR,
    ),
    "qwen2_5_vl": (
        _QWEN_IDS,
        {"rope_parameters": _MROPE},
        _LATER_QWEN_TOWER | {"window_size": 24, "fullatt_block_indexes": [1]},
        _QWEN_PROCESSOR,
    ),
    "qwen3_vl": (
        _QWEN_IDS,
        {"head_dim": 16, "rope_parameters": _MROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}},
        _LATER_QWEN_TOWER | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
        _QWEN_PROCESSOR | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    ),
    **{
        family: (
            _QWEN_IDS,
            GATED_DELTA | experts | {"rope_parameters": QWEN3_5_ROPE | {"mrope_interleaved": True}},
            _LATER_QWEN_TOWER | {"num_position_embeddings": 36},
            _QWEN_PROCESSOR | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        )
        for family, experts in [("qwen3_5", {}), ("qwen3_5_moe", GATED_EXPERTS)]
    },
    # An image is up to 2 by 2 tiles and one of the whole, each of 16 tokens.
    "idefics3": (
        {"scale_factor": 2},
        {"model_type": "llama"},
        _SIGLIP | {"image_size": 32},
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    # Up to 3 by 3 tiles and one, each of 9 tokens. As in the 2.2B model, a tile is not a whole number of patches.
    "smolvlm": (
        {"scale_factor": 3},
        {"model_type": "llama"},
        _SIGLIP | {"image_size": 38},
        {"size": {"longest_edge": 114}, "max_image_size": {"longest_edge": 38}},
    ),
}


@cache
def real_vision_model():
    from spillover.workers.loading.checkpoint import locate

    return locate(REAL_VISION_MODEL, weights=True)


def tiny_vision_model(folder, family="qwen2_5_vl", seed=0, *, text=None, vision=None, processor=None, **save_options):
    """Saves a random model, with a tokenizer that has a token a byte. The keywords add to the parts of its config."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    folder, is_qwen = Path(folder), family.startswith("qwen")
    special, template = (QWEN_TOKENS, QWEN_TEMPLATE) if is_qwen else (SMOLVLM_TOKENS, SMOLVLM_TEMPLATE)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[1], chat_template=template)
    wrapped.save_pretrained(folder)

    top, text_config, vision_config, settings = VISION_FAMILIES[family]
    config = AutoConfig.for_model(
        family,
        text_config=TINY_DECODER | {"vocab_size": 256 + len(special)} | text_config | (text or {}),
        vision_config=vision_config | (vision or {}),
        image_token_id=PLACEHOLDER_ID,
        **top,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.state_dict().items():
            if parameter.ndim == 1:  # Biases start at 0 and norms at 1, which would hide their omission.
                parameter.data += 0.2 * torch.randn_like(parameter)
            else:  # These are large enough that the output depends on all of the context, and on positions.
                parameter.data.normal_(std=1 if "pos" in name else 1.4 * parameter[0].numel() ** -0.5)
        lengthen_memory(model)
    model.save_pretrained(folder, **save_options)

    kind = "Qwen2VL" if is_qwen else "Idefics3"
    settings = settings | {"image_processor_type": f"{kind}ImageProcessor"} | (processor or {})
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    if not is_qwen:
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": side**2}))
    return folder


class VisionReference:
    """A `prompt` is a list of chat messages with `image_url` parts, or a text with a placeholder for each of `images`.

    An image is a file's bytes, a data URL or a Pillow image.
    """

    def __init__(self, folder):
        import transformers

        plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **plain).eval()
        self.model.generation_config.eos_token_id = None
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._is_qwen = self.model.config.model_type.startswith("qwen")
        self.placeholder = "<|image_pad|>" if self._is_qwen else "<image>"
        kind = transformers.Qwen2VLImageProcessorPil if self._is_qwen else transformers.Idefics3ImageProcessorPil
        self.image_processor = kind.from_pretrained(folder)
        if not self._is_qwen:
            run = json.loads((Path(folder) / "processor_config.json").read_text())["image_seq_len"]
            self._processor = transformers.Idefics3Processor(self.image_processor, self.tokenizer, image_seq_len=run)
        self._answers = {}

    def inputs(self, prompt, images=()):
        """The model's arguments."""
        if not isinstance(prompt, str):
            prompt, images = self._render(prompt)
        if not images:
            return dict(self.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False))
        pictures = [_open(image) for image in images]
        if not self._is_qwen:
            inputs = self._processor(text=prompt, images=pictures, return_tensors="pt")
            return {name: inputs[name] for name in ("input_ids", "attention_mask", "pixel_values")}
        # Qwen's whole processor needs torchvision, so the placeholders are repeated here.
        inputs = dict(self.image_processor(pictures, return_tensors="pt"))
        runs = (inputs["image_grid_thw"].prod(1) // self.image_processor.merge_size**2).tolist()
        parts = zip(prompt.split(self.placeholder), [*runs, 0], strict=True)
        inputs |= self.inputs("".join(text + self.placeholder * run for text, run in parts))
        return inputs | {"mm_token_type_ids": (inputs["input_ids"] == self.model.config.image_token_id).int()}

    def tokens(self, prompt, images=()):
        """The prompt's token ids, with each image laid out."""
        return self.inputs(prompt, images)["input_ids"][0].tolist()

    @torch.inference_mode()
    def greedy(self, prompt, images, n):
        """The next `n` tokens, past any end token, and their log-probabilities."""
        key = (repr(prompt), *(image if isinstance(image, str | bytes) else image.tobytes() for image in images), n)
        if key not in self._answers:
            for module in self.model.modules():  # Qwen's model would give a text the last image's shift of positions.
                if hasattr(module, "rope_deltas"):
                    module.rope_deltas = None
            options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            output = self.model.generate(**self.inputs(prompt, images), max_new_tokens=n, **options)
            logprobs, tokens = torch.cat(output.logits).log_softmax(-1).max(-1)
            self._answers[key] = (tokens.tolist(), logprobs.tolist())
        return self._answers[key]

    def assert_same(self, prompt, completion, images=()):
        tokens, logprobs = self.greedy(prompt, images, len(completion.token_ids))
        assert completion.token_ids == tokens
        assert [entry.chosen for entry in completion.logprobs] == pytest.approx(logprobs, abs=1e-3)

    def _render(self, messages):
        images, plain = [], []
        for message in messages:
            content = message["content"]
            if not isinstance(content, str):
                images += [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
                content = [{"type": "image"} if part["type"] == "image_url" else part for part in content]
            plain.append(message | {"content": content})
        return self.tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False), images


def _open(image):
    if isinstance(image, str):
        image = base64.b64decode(image.rpartition(",")[2])
    return Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
