"""Kimi K2's tokenizer, built from its tiktoken.model, against tiktoken on a real model's vocabulary."""

import base64
import json
import random
import shutil

import pytest
import tiktoken

from spillover import SamplingParams
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.errors import ConfigError
from spillover.workers.loading.kimi_tokenizer import PATTERN
from tests.engines import start
from tests.models import real_model, tiny_model

BYTES = [bytes([byte]) for byte in range(256)]
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 11: ("<|tool_call_begin|>", False)}
FRAGMENTS = [*" \t\n\r'.,_<|>", "  ", "\r\n", "'LL", "'s", "the", "The", "JSON", "camelCase", "1234567", "²", "🌊"]
FRAGMENTS += ["中文", "々", "。", "かな", "한글", "ǅ", "e\u0301", "Привет", "नमस्ते", "\u00a0", "\u3000", "\x85", "\x1c"]
FRAGMENTS += ["<|im_end|>", "<|tool_call_begin|>", "[EOS]"]


def save_as_kimi(folder, tokens, **config):
    lines = (base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code was run')")
    published = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(tokens) + offset: {"content": text, "special": is_special}
            for offset, (text, is_special) in NAMED.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(published | config))
    return folder


def test_any_text_gets_the_tokens_that_tiktoken_gives_it(tmp_path):
    real = Tokenizer(real_model())
    across_scripts = [text.encode() for text in ("文t", "中文", "中", "文", "lC")]  # Only the pattern cuts these.
    tokens = list(dict.fromkeys([*BYTES, *map(real.token_bytes, range(17, 12000)), *across_scripts]))
    ours, rng = Tokenizer(save_as_kimi(tmp_path, tokens)), random.Random(0)
    special = {text: len(tokens) + offset for offset, (text, _) in NAMED.items()}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    for text in [__doc__, *("".join(rng.choices(FRAGMENTS, k=12)) for _ in range(1000))]:
        assert (ids := ours.encode(text)) == theirs.encode(text, allowed_special="all"), text
        assert ours.decode(ids, skip_special_tokens=False) == text
    assert ours.decode(ours.encode("a<|im_end|><|tool_call_begin|>")) == "a<|tool_call_begin|>"
    assert (ours.eos_id, ours.backend.get_vocab_size()) == (special["[EOS]"], len(tokens) + 256)


def test_merges_stay_within_kimis_pieces(tmp_path):
    pieces = ["in", "中文", "A", "文", "camel", "Case's", " JSON", " ", "123", "45", "!?\n", "  ", " end"]
    text = "".join(pieces)
    found = Tokenizer(save_as_kimi(tmp_path, BYTES)).backend.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in found] == pieces


def test_a_model_with_it_serves_chats_and_grammars(tmp_path):
    source = tiny_model(tmp_path / "source", vocab_size=512, num_hidden_layers=1, eos_token_id=258)
    folder = save_as_kimi(
        shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")), BYTES
    )
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    assert Tokenizer(folder).render_chat([{"role": "user", "content": "Hi"}]) == "Hi<|im_end|>"
    with start(folder) as engine:
        reply = engine.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=9, regex="yes|no"))
    assert reply.text in ("yes", "no")


@pytest.mark.parametrize(
    ("tokens", "config", "message"),
    [
        (BYTES[1:], {}, "tiktoken.model lacks some tokens"),
        ([*BYTES, b"[EOS]"], {}, "also an ordinary token"),
        (BYTES, {"eos_token": "</s>"}, "eos_token '</s>' is not in the added_tokens_decoder"),
        (BYTES, {"auto_map": {"AutoTokenizer": ["other.TikTokenTokenizer", None]}}, "needs the model's own code"),
    ],
)
def test_one_that_would_give_other_tokens_is_refused(tmp_path, tokens, config, message):
    with pytest.raises(ConfigError, match=message):
        Tokenizer(save_as_kimi(tmp_path, tokens, **config))


def test_a_file_that_git_lfs_has_not_fetched_is_refused(tmp_path):
    (save_as_kimi(tmp_path, BYTES) / "tiktoken.model").write_text("version 1\noid sha256:00\nsize 2795286\n")
    with pytest.raises(ConfigError, match="is not a tiktoken file"):
        Tokenizer(tmp_path)
