"""DBRX's config as it was published, which is not what transformers writes."""

import json
import shutil

import pytest

from spillover.errors import ConfigError
from tests.engines import ask, greedy, prompt, start
from tests.models import FAMILIES, Reference, tiny_model
from tests.workers.models.test_published import DBRX, spec_of

TOKENS = prompt("dbrx", 40)


def with_settings(config, section, **settings):
    return config | {section: config[section] | settings}


def test_the_published_spelling_gives_the_same_answers_which_depend_on_the_clip(tmp_path):
    saved = tiny_model(tmp_path / "saved", "dbrx")
    config = DBRX | {"d_model": 96, "n_heads": 6, "n_layers": 3, "vocab_size": 259, "torch_dtype": "float32"}
    for section in ("attn_config", "ffn_config"):
        config = with_settings(config, section, **FAMILIES["dbrx"][section])
    published, reference = shutil.copytree(saved, tmp_path / "published"), Reference(saved)
    (published / "config.json").write_text(json.dumps(config))
    with start(published) as engine:
        assert ask(engine, reference, TOKENS) == {}

    (published / "config.json").write_text(json.dumps(with_settings(config, "attn_config", clip_qkv=None)))
    with start(published) as engine:
        assert engine.generate(TOKENS, greedy(6)).token_ids != reference.greedy(TOKENS, 6)[0]


def test_the_nested_settings_are_read(tmp_path):
    spec = spec_of(tmp_path, DBRX)
    model, moe = spec.architecture, spec.architecture.mixture
    assert (model.rope["theta"], model.qkv_clip, model.num_kv_heads) == (500000, 8, 8)
    assert (moe.num_experts, moe.num_chosen, moe.normalises) == (16, 4, True)
    assert spec.eos_token_ids == set()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (with_settings(DBRX, "ffn_config", moe_normalize_expert_weights=2), "moe_normalize_expert_weights 2"),
        (with_settings(DBRX, "ffn_config", uniform_expert_assignment=True), "uniform_expert_assignment True"),
        (with_settings(DBRX, "ffn_config", ffn_act_fn={"name": "gelu"}), "ffn_act_fn 'gelu'"),
        (DBRX | {"rope_parameters": {"rope_theta": 10000.0}}, "rope_theta as both 10000.0 and 500000"),
        (DBRX | {"d_model": None}, "not a valid dbrx config: it has no d_model"),
    ],
)
def test_a_setting_that_we_do_not_compute_is_refused(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, config)
