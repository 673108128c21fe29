"""Text in and out, on the real model's byte-level BPE and on a sentencepiece-style tokenizer with byte fallback."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from spillover.cluster.inputs.detokenizer import Detokenizer
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.errors import ConfigError, RequestError
from tests.models import real_model

pytestmark = pytest.mark.quick

MIXED = "naïve 你好，世界 🎉👩‍👩‍👧 done\n\tสวัสดี ok"  # noqa: RUF001
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": MIXED}]
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def save_sentencepiece(folder, chat_template=None, truncation=None):
    """Llama 2's pipeline over a few pieces: any other character falls back to bytes."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", "▁a", "ab"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    if truncation:
        backend.enable_truncation(truncation)
    reference = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")
    reference.chat_template = chat_template
    reference.save_pretrained(folder)
    return folder


def encode_chat(tokenizer, messages):
    return tokenizer.encode(tokenizer.render_chat(messages), add_special_tokens=False)


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(real_model())


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def joined_bytes(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens))


def run(tokenizer, tokens, stop=(), prompt="so"):
    stream = Detokenizer(tokenizer, tokenizer.encode(prompt), stop)
    return [stream.push(token) for token in tokens], stream.finish(), stream.matched is not None


def spelt_out(tokenizer, text):
    return [token for char in text for token in tokenizer.encode(char)]


def test_ids_equal_the_reference(byte_level):
    reference = AutoTokenizer.from_pretrained(real_model())
    assert byte_level.encode(MIXED) == reference(MIXED).input_ids
    assert encode_chat(byte_level, CHAT) == reference.apply_chat_template(CHAT, add_generation_prompt=True).input_ids


def test_a_saved_truncation_does_not_cut_prompts(tmp_path, sentencepiece):
    assert Tokenizer(save_sentencepiece(tmp_path, truncation=4)).encode(MIXED) == sentencepiece.encode(MIXED)


@pytest.mark.parametrize("with_config", [False, True])
def test_a_folder_with_no_tokenizer_is_refused(tmp_path, with_config):
    if with_config:
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match="cannot load a tokenizer"):
        Tokenizer(tmp_path)


def test_chat_needs_a_template(sentencepiece):
    with pytest.raises(RequestError, match="no chat template"):
        encode_chat(sentencepiece, CHAT)


def test_a_templates_refusal_is_passed_on(tmp_path):
    tokenizer = Tokenizer(save_sentencepiece(tmp_path, "{{ raise_exception('roles must alternate') }}"))
    with pytest.raises(RequestError, match="roles must alternate"):
        encode_chat(tokenizer, CHAT)


@pytest.mark.parametrize(
    "messages", [[], "hi", ["hi"], [CHAT], [{"content": "hi"}], [{"role": "user", "content": 5}]], ids=repr
)
def test_malformed_messages_are_refused(byte_level, messages):
    with pytest.raises(RequestError, match="messages"):
        encode_chat(byte_level, messages)


def test_a_lone_surrogate_is_refused(byte_level):
    with pytest.raises(RequestError, match=r"U\+D83D"):
        byte_level.encode("a\ud83d")
    with pytest.raises(RequestError, match=r"U\+D83D"):
        encode_chat(byte_level, [{"role": "user", "content": "a\ud83d"}])


def test_token_bytes_rebuild_the_text(tokenizer):
    text = MIXED + "".join(map(chr, range(0x20, 0x100)))
    assert joined_bytes(tokenizer, tokenizer.encode(text)).decode().removeprefix(" ") == text


def test_labels_of_special_and_partial_tokens(byte_level):
    assert byte_level.token_text(byte_level.encode("<|im_end|>")[0]) == "<|im_end|>"
    assert "".join(map(byte_level.token_text, byte_level.encode("🎉"))) == r"\xf0\x9f\x8e\x89"


def test_ids_in_the_padding_add_nothing(tokenizer):
    padding = tokenizer.backend.get_vocab_size() + 3
    assert (tokenizer.token_bytes(padding), tokenizer.token_text(padding)) == (b"", "")
    stream = Detokenizer(tokenizer, [padding])
    tokens = tokenizer.encode("ok")
    text = "".join(map(stream.push, [padding, *tokens, padding])) + stream.finish()
    assert text == joined_bytes(tokenizer, tokens).decode()


def test_cjk_and_emoji_cut_anywhere_show_no_stray_replacement(tokenizer):
    tokens = tokenizer.encode(MIXED)
    for cut in range(len(tokens) + 1):
        pieces, rest, _ = run(tokenizer, tokens[:cut])
        assert "\ufffd" not in "".join(pieces) + rest[:-1]
        assert "".join(pieces) + rest == joined_bytes(tokenizer, tokens[:cut]).decode(errors="replace")


@quick
@given(data=st.data())
def test_any_tokens_give_the_text_of_their_bytes(tokenizer, data):
    """Apart from how many replacement characters stand for a run of invalid bytes."""
    valid = st.sampled_from(["你", "🎉", "é", " a", "b"]).map(tokenizer.encode)
    stray = st.sampled_from(tokenizer.encode("🎉")[-2:]).map(lambda token: [token, *tokenizer.encode(" a")])
    tokens = [token for run in data.draw(st.lists(valid | stray, max_size=10)) for token in run]
    pieces, rest, _ = run(tokenizer, tokens)
    assert ("".join(pieces) + rest).replace("\ufffd", "") == joined_bytes(tokenizer, tokens).decode(errors="ignore")


@pytest.mark.parametrize("prompt", ["so", "你好世界", "🎉🎉🎉", "bad \ufffd"])
def test_the_output_keeps_its_leading_space_and_repeats_none_of_the_prompt(sentencepiece, prompt):
    pieces, rest, _ = run(sentencepiece, sentencepiece.encode("ab"), prompt=prompt)
    assert "".join(pieces) + rest == " ab"


def test_a_prompt_that_ends_mid_character_is_not_repeated(tokenizer):
    stream = Detokenizer(tokenizer, tokenizer.encode("so 🎉")[:-1])
    tokens = tokenizer.encode("ok")
    assert "".join(map(stream.push, tokens)) == joined_bytes(tokenizer, tokens).decode()


def test_special_tokens_are_not_shown(byte_level):
    assert run(byte_level, byte_level.encode("a<|im_end|>b"))[0] == ["a", "", "b"]


@pytest.mark.parametrize(
    ("text", "stop", "shown", "stopped"),
    [
        ("one END two", ["END"], "one ", True),
        ("END", ["END"], "", True),
        ("one aaab", ["aab"], "one a", True),
        ("one two three", ["three", "two"], "one ", True),
        ("one three", ["ree", "three"], "one ", True),
        ("one EN", ["END"], "one EN", False),
        ("one EN two", ["END"], "one EN two", False),
        ("你好🎉世界", ["🎉"], "你好", True),
    ],
)
@pytest.mark.parametrize("split", [Tokenizer.encode, spelt_out])
def test_the_earliest_stop_string_wins_and_none_of_it_leaks(byte_level, split, text, stop, shown, stopped):
    pieces, rest, did_stop = run(byte_level, split(byte_level, text), stop)
    assert ("".join(pieces) + rest, did_stop) == (shown, stopped)


def test_text_is_held_only_while_it_may_become_a_stop_string(byte_level):
    assert run(byte_level, spelt_out(byte_level, "xENxE"), ["END"]) == (["x", "", "", "ENx", ""], "E", False)


@quick
@given(text=st.text("ab 好", max_size=20), stop=st.text("ab 好", min_size=1, max_size=4))
def test_a_stop_string_cuts_where_a_search_of_the_whole_text_does(byte_level, text, stop):
    pieces, rest, stopped = run(byte_level, byte_level.encode(text), [stop])
    assert ("".join(pieces) + rest, stopped) == (text.partition(stop)[0], stop in text)


def test_threads_share_a_tokenizer(byte_level):
    def round_trip(index):
        encode_chat(byte_level, CHAT)
        return "".join(run(byte_level, byte_level.encode(f"{index} {MIXED}"))[0])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(round_trip, range(64))) == [f"{index} {MIXED}" for index in range(64)]


def test_the_stop_string_is_named_and_may_be_shown(byte_level):
    stream = Detokenizer(byte_level, [1], ["three", "two"], include_stop_text=True)
    assert "".join(map(stream.push, byte_level.encode("one two three"))) == "one two"
    assert stream.matched == "two"


@pytest.mark.parametrize(("min_tokens", "shown"), [(2, "x"), (3, "xab-"), (5, "xab-"), (6, "xab-ab-")])
def test_a_stop_string_that_ends_within_min_tokens_is_plain_text(byte_level, min_tokens, shown):
    stream = Detokenizer(byte_level, [1], ["ab"], min_tokens=min_tokens)
    assert "".join(map(stream.push, spelt_out(byte_level, "xab-ab-"))) + stream.finish() == shown


def test_special_tokens_can_be_shown_all_or_some(byte_level):
    text = "a<|im_start|>b<|im_end|>"
    tokens = byte_level.encode(text)
    assert "".join(map(Detokenizer(byte_level, [1], skip_special_tokens=False).push, tokens)) == text
    assert "".join(run(byte_level.showing(["<|im_end|>", "other"]), tokens)[0]) == "ab<|im_end|>"
    assert "".join(run(byte_level, tokens)[0]) == "ab"


@pytest.mark.parametrize(
    ("stop", "shown", "stopped"),
    [
        ("<|im_start|>", "a\n", True),
        ("\n<|im_start|>user", "a", True),
        ("<|im_start|>system", "a\nuser b", False),
        ("b<|im_end|>c", "a\nuser b", False),
        ("start", "a\nuser b", False),
        ("\nuser", "a", True),
    ],
)
def test_a_stop_string_may_name_a_hidden_token_which_stays_hidden(byte_level, stop, shown, stopped):
    pieces, rest, did_stop = run(byte_level, byte_level.encode("a\n<|im_start|>user b<|im_end|>"), [stop])
    assert ("".join(pieces) + rest, did_stop) == (shown, stopped)


def test_a_new_text_has_no_leading_space(sentencepiece):
    stream, tokens = Detokenizer(sentencepiece, ()), sentencepiece.encode("a a")
    assert "".join(map(stream.push, tokens)) + stream.finish() == sentencepiece.decode(tokens) == "a a"


def test_an_added_tokens_label_is_the_text_that_it_adds(tmp_path):
    reference = AutoTokenizer.from_pretrained(save_sentencepiece(tmp_path))
    reference.add_tokens([tokenizers.AddedToken("▁▁▁▁", normalized=False)])
    reference.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    token = tokenizer.added_token("▁▁▁▁")
    assert tokenizer.token_text(token) == run(tokenizer, [token])[0][0] == "    "


@pytest.mark.parametrize(
    ("model_type", "label"), [("llama", "LlamaTokenizerFast"), ("mistral", "LlamaTokenizer"), ("gemma2", None)]
)
def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_class_it_names(tmp_path, byte_level, model_type, label):
    shutil.copy(real_model() / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label}))
    assert Tokenizer(tmp_path).encode(MIXED) == byte_level.encode(MIXED)


@pytest.mark.parametrize(("model_type", "label"), [("qwen3_5_text", "Qwen2Tokenizer"), ("minimax", "GPT2Tokenizer")])
def test_words_are_split_by_the_files_pattern_whatever_class_it_names(tmp_path, model_type, label):
    """Unlike these classes, Qwen3.5 and MiniMax M2 keep a letter's combining marks in its word."""
    saved = tokenizers.Tokenizer(tokenizers.models.BPE({"à": 0, "¤": 1, "ķ": 2, "¿": 3, "ķà": 4}, [("ķ", "à")]))
    split = pre_tokenizers.Split(tokenizers.Regex(r"[\p{L}\p{M}]+"), "isolated")
    saved.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    saved.decoder = decoders.ByteLevel()
    saved.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label}))
    assert Tokenizer(tmp_path).encode("कि") == saved.encode("कि").ids == [0, 1, 4, 1, 3]


def test_a_folder_with_only_a_sentencepiece_model_gives_sentencepieces_tokens(tmp_path):
    """As in Llama 2's vocabulary, a run of spaces has an early id and the lowest score."""
    model = ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.remove_extra_whitespaces = False
    kinds = model.SentencePiece
    for piece, kind in ("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL):
        model.pieces.add(piece=piece, type=kind)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    for piece, score in {"▁▁": -1e9, "▁a": -1, "▁": -2, "a": -3}.items():
        model.pieces.add(piece=piece, score=score)
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match=r"add tokenizer_config\.json"):
        Tokenizer(tmp_path)

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    expected = SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("a  a 好    a", add_bos=True)
    assert Tokenizer(tmp_path).encode("a  a 好    a") == expected


def test_a_processors_chat_template_is_used_in_place_of_the_tokenizers(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "chat_template.json"
    path.write_text(json.dumps({"chat_template": "Said: {{ messages[0].content }}"}))
    assert Tokenizer(path.parent).render_chat([{"role": "user", "content": "Hi"}]) == "Said: Hi"
    path.write_text("{}")
    with pytest.raises(ConfigError, match=r"chat_template\.json is not valid"):
        Tokenizer(path.parent)


def test_a_process_without_torch_gets_the_same_ids_and_stays_without(byte_level):
    program = (
        "import json, pathlib, sys; from spillover.cluster.inputs.tokenizer import Tokenizer; "
        "tokenizer = Tokenizer(pathlib.Path(sys.argv[1])); "
        "ids = tokenizer.encode(tokenizer.render_chat(json.loads(sys.argv[2])), add_special_tokens=False); "
        "print(json.dumps([ids, 'torch' in sys.modules]))"
    )
    argv = [sys.executable, "-c", program, real_model(), json.dumps(CHAT)]
    ran = subprocess.run(argv, capture_output=True, check=True)
    assert (json.loads(ran.stdout), ran.stderr) == ([encode_chat(byte_level, CHAT), False], b"")
