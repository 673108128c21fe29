"""Mistral: Llama with a sliding window."""

from typing import Any

from spillover.workers.models import llama
from spillover.workers.models.spec import Architecture, describe_decoder, read_windows, require


def describe(config: Any) -> Architecture:
    require(config, "hidden_act", "silu")
    return describe_decoder(config, windows=read_windows(config))


block = llama.block
