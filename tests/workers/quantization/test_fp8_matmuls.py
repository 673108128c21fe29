"""A replica that rounds its inputs to FP8 shares no page with one that does not."""

from dataclasses import replace

import pytest

from spillover.kernels.cuda.card import A100
from spillover.workers.config import ReplicaConfig
from spillover.workers.quantization.published.scheme import read_scheme
from spillover.workers.setup import Setup
from tests.kernels.cuda.cards import H100, L40S

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


@pytest.mark.parametrize(
    ("options", "published", "depends_on_card"),
    [
        ({"quantization": "fp8"}, None, True),
        ({}, BLOCK_FP8, True),
        ({}, {"quant_method": "gptq", "bits": 4, "group_size": 128}, False),
        ({}, None, False),
        ({"quantization": "int8"}, None, False),
        ({"quantization": "fp8", "dtype": "float32"}, None, False),
        ({"quantization": "fp8", "attention_backend": "torch"}, None, False),
    ],
)
def test_page_names_differ_by_card_only_where_fp8_matmuls_run(tiny, monkeypatch, options, published, depends_on_card):
    setup = Setup.resolve(ReplicaConfig(model=str(tiny), device="cpu", **{"dtype": "bfloat16"} | options), 0)
    if published:
        setup = replace(setup, scheme=read_scheme({"quantization_config": published}, tiny))
    roots, descriptions = [setup.root(["weights"])], []
    for card in A100, L40S, H100:
        monkeypatch.setattr("spillover.workers.setup.read_card", lambda device, card=card: card)
        roots.append(setup.root(["weights"]))
        descriptions.append(setup.description)
    on_cpu, on_ampere, on_ada, on_hopper = roots
    assert (on_cpu, on_ada) == (on_ampere, on_hopper)
    assert (on_ampere != on_hopper) == (len(set(descriptions)) == 2) == depends_on_card
