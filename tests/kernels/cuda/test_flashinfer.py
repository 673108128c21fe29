"""The FlashInfer backend without a GPU: its calls are bound to the installed FlashInfer's signatures, and then run by
plain-torch wrappers that keep FlashInfer's rules on what a plan may be given, and when.
"""

import importlib.util
import inspect
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from spillover.errors import ConfigError
from spillover.kernels.cuda.flashinfer_backend import FlashInferKernels
from spillover.kernels.types import HostBatch, KVScales
from tests.kernels.cuda.cards import H100
from tests.kernels.cuda.triton_cases import REFERENCE, SCALED, SCALED_LATENT, TOLERANCE, Step, build_inputs
from tests.servers import require

CPU, DTYPE = torch.device("cpu"), torch.float16
MIXED = Step(decodes=(70, 16, 1, 17), prefills=((0, 37), (50, 1), (55, 9)))
MLA = replace(MIXED, kv_heads=1, group=16, dim=576, value_dim=512)
STEPS = {
    "mixed": MIXED,
    "decodes": replace(MIXED, prefills=()),
    "prefills": replace(MIXED, decodes=()),
    "group of 7": replace(MIXED, group=7, dim=128, page_size=64),
    "window": replace(MIXED, window=21),
    "window of one": replace(MIXED, window=1),
    "soft cap": replace(MIXED, soft_cap=0.5),
    "FP8": replace(MIXED, fp8=True),
    "KV scales": replace(MIXED, soft_cap=2.0, **SCALED),
    "MLA": MLA,
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    require(importlib.util.find_spec("flashinfer"), "FlashInfer is not installed; make test installs it")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path_factory.mktemp("flashinfer")))
        return importlib.import_module("flashinfer")


class Device:
    """Reads a staged plan as late as it may: when the host waits for an event that was recorded after it."""

    def __init__(self):
        self.plans, self.num_recorded, self.num_read = [], 0, 0

    def record(self):
        self.num_recorded = len(self.plans)

    def synchronize(self):
        self.num_read = self.num_recorded


class Wrapper:
    def __init__(self, real, device, *args, **kwargs):
        self.real, self.device = real, device
        self.options = self.bind("__init__", args, kwargs)
        self.buffers = [value for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
        self.is_mla = "MLA" in real.__name__

    def bind(self, method, args, kwargs):
        # Decode's `plan` takes any keyword, and hands them on.
        function = getattr(self.real, "_plan_impl", self.real.plan) if method == "plan" else getattr(self.real, method)
        bound = inspect.signature(function).bind(self, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def reset_workspace_buffer(self, *args):
        self.bind("reset_workspace_buffer", args, {})

    def plan(self, *args, **kwargs):
        assert self not in self.device.plans[self.device.num_read :], "the device has not read the last plan"
        self.device.plans.append(self)
        self.planned = self.bind("plan", args, kwargs)
        lists = [value for value in self.planned.values() if isinstance(value, torch.Tensor)]
        assert all(each.dtype == torch.int32 and each.is_contiguous() for each in lists)
        if self.options["use_cuda_graph"]:
            for buffer, values in zip(self.buffers, lists, strict=True):
                (buffer[: len(values)] if buffer is self.buffers[-2] else buffer).copy_(values)
        self.lists = self.buffers or lists

    def run(self, *args, **kwargs):
        given, plan = self.bind("run", args, kwargs), self.planned
        *query_starts, page_starts, pages, lengths = self.lists
        query_starts = query_starts[0] if query_starts else torch.arange(len(page_starts))
        if self.is_mla:
            q = torch.cat([given["q_nope"], given["q_pe"]], -1)
            v = self.pool = given["ckv_cache"]
            assert [given["ckv_scale"] is None, given["kpe_scale"] is None] == 2 * [v.itemsize > 1]
            v = v.float() * (given["ckv_scale"] or 1)
            k, v = torch.cat([v, given["kpe_cache"].float() * (given["kpe_scale"] or 1)], -1)[:, None], v[:, None]
            assert (plan["num_heads"], plan["head_dim_ckv"] + plan["head_dim_kpe"]) == q.shape[1:]
        else:
            q, self.pool = given["q"], given["paged_kv_cache"]
            k, v = (self.pool[:, i].float() * (given[f"{name}_scale"] or 1) for i, name in enumerate("kv"))
            lengths = (page_starts.diff() - 1) * plan["page_size"] + lengths
            assert self.options["kv_layout"] == "HND"
            assert (plan["num_qo_heads"], plan.get("head_dim") or plan["head_dim_qk"]) == q.shape[1:]
            assert plan["num_kv_heads"] == k.shape[1]
        assert (plan["q_data_type"], plan["kv_data_type"]) == (q.dtype, self.pool.dtype)
        assert plan["page_size"] == k.shape[2]
        assert query_starts[-1] == len(q) == len(given["out"])
        assert torch.equal(page_starts.diff(), (lengths - 1) // plan["page_size"] + 1)
        for index, length in enumerate(lengths):
            ours, span = pages[page_starts[index] : page_starts[index + 1]], slice(*query_starts[index : index + 2])
            keys, values = (each[ours].transpose(0, 1).flatten(1, 2)[:, :length] for each in (k, v))
            given["out"][span] = self.attend(q[span].float().transpose(0, 1), keys, values).transpose(0, 1)

    def attend(self, q, k, v):
        """All [heads, tokens, dim]."""
        k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
        scores = q @ k.mT * self.planned["sm_scale"]
        if cap := self.planned.get("logits_soft_cap"):
            scores = cap * (scores / cap).tanh()
        visible, cached = torch.ones_like(scores, dtype=torch.bool), k.shape[1] - q.shape[1]
        if self.planned.get("causal"):
            visible = visible.tril(cached)
        if (left := self.planned.get("window_left", -1)) >= 0:
            visible = visible.triu(cached - left)
        return scores.where(visible, -torch.inf).softmax(-1) @ v


@pytest.fixture
def device(installed, monkeypatch):
    device = Device()

    def stand_in(real):
        return lambda *args, **kwargs: Wrapper(real, device, *args, **kwargs)

    names = [
        "BatchDecodeWithPagedKVCacheWrapper",
        "BatchPrefillWithPagedKVCacheWrapper",
        "BatchMLAPagedAttentionWrapper",
    ]
    wrappers = {name: stand_in(getattr(installed, name)) for name in names}
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(**wrappers))
    monkeypatch.setattr(torch.cuda, "Event", lambda: device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    monkeypatch.setenv("PATH", "/usr/bin")
    return device


@pytest.fixture
def kernels(device):
    return FlashInferKernels(CPU, DTYPE)


def planned(kernels, step, is_graphed=False, row_pages=16, plans=True):
    """The arguments of `attention`, but for the spec, and a batch that only the reference may read."""
    inputs = build_inputs(step, kernels.dtype)
    inputs.page_table = torch.nn.functional.pad(inputs.page_table, (0, row_pages - inputs.page_table.shape[1]))
    (q, k, v), batch = inputs.split("cpu", kernels.dtype), inputs.batch("cpu")
    REFERENCE.write_kv(k, v, inputs.kv, batch.slots)
    names = ["query_starts", "seq_lens", "rows", "page_table"]
    host = {name: np.array(getattr(batch, name).tolist()) for name in names}
    unreadable = {name: getattr(batch, name).to("meta") for name in names}
    ours = replace(batch, host=HostBatch(**host), is_graphed=is_graphed, **unreadable)
    if plans:
        kernels.plan_attention(ours)
    return q, inputs.kv, ours, batch


def assert_close(out, q, kv, batch, spec):
    expected = REFERENCE.attention(q.double(), kv.double(), batch, spec)
    torch.testing.assert_close(out.double(), expected, atol=TOLERANCE[q.dtype], rtol=0)


@pytest.mark.parametrize("name", STEPS)
def test_attention_matches_the_reference_and_reads_the_pool_in_place(kernels, device, name):
    for step in (STEPS[name], replace(STEPS[name], decodes=(33, 5), prefills=((9, 23),))):
        q, kv, ours, batch = planned(kernels, step)
        out = kernels.attention(q, kv, ours, step.spec)
        assert_close(out, q, kv, batch, step.spec)
        assert out.is_contiguous()
        assert device.plans[-1].pool.data_ptr() == kv.data_ptr()


@pytest.mark.parametrize("pool", [{"fp8": True}, SCALED_LATENT], ids=["plain", "scaled"])
def test_mla_reads_an_fp8_pool_in_bfloat16(kernels, pool):
    kernels.dtype = torch.bfloat16  # The Triton base refuses it on a CPU.
    q, kv, ours, batch = planned(kernels, step := replace(MLA, **pool))
    assert_close(kernels.attention(q, kv, ours, step.spec), q, kv, batch, step.spec)


def test_layers_with_other_kv_scales_share_their_plans(kernels, device):
    q, kv, ours, batch = planned(kernels, STEPS["FP8"])
    for scales in [KVScales(0.5, 1.25), KVScales(1.5, 0.25)]:
        spec = replace(MIXED.spec, kv_scales=scales)
        assert_close(kernels.attention(q, kv, ours, spec), q, kv, batch, spec)
    assert len(device.plans) == 2  # one for the decodes, and one for the prefills


def test_layers_with_sinks_go_to_triton_with_each_steps_own_plan(kernels, device, monkeypatch):
    monkeypatch.setattr(kernels._attention, "attend", lambda q, kv, batch, spec, runs: runs)
    for num_decodes in (1, 2, 3):
        q, kv, ours, _ = planned(kernels, Step(decodes=(5,) * num_decodes))
        kernels.attention(q, kv, ours, MIXED.spec)
        assert len(kernels.attention(q, kv, ours, replace(MIXED, sinks=(1.0,) * 8).spec).lengths) == num_decodes
    assert len(device.plans) == 3


def test_heads_of_512_and_views_of_some_heads_go_to_triton(kernels, device, monkeypatch):
    monkeypatch.setattr(kernels._attention, "attend", lambda q, kv, batch, spec, runs: "triton")
    q, kv, ours, _ = planned(kernels, step := replace(MIXED, dim=512))
    assert kernels.attention(q, kv, ours, step.spec) == "triton"
    q, kv, ours, _ = planned(kernels, MIXED)
    assert kernels.attention(q, kv[:, :, :1], ours, MIXED.spec) == "triton"
    assert not device.plans


def test_a_step_is_planned_once_for_each_kind_of_layer_and_before_its_first_layer(kernels, device):
    specs = 3 * [MIXED.spec, STEPS["window"].spec]
    for num_steps in (1, 2, 3):
        q, kv, ours, batch = planned(kernels, MIXED)
        assert len(device.plans) == (4 * num_steps if num_steps > 1 else 0)
        for spec in specs:
            assert_close(kernels.attention(q, kv, ours, spec), q, kv, batch, spec)
        assert len(device.plans) == 4 * num_steps
    assert len(set(device.plans)) == 4


@pytest.mark.parametrize("is_graphed", [False, True], ids=["eager", "graphed"])
def test_each_window_table_is_followed_and_its_freed_pages_are_not_read(kernels, is_graphed):
    step = replace(STEPS["window"], decodes=(70, 37, 36, 1), prefills=() if is_graphed else ((55, 9),))
    for _ in range(2):  # The first step shows the tables, and the second is planned ahead for them.
        q, kv, ours, batch = planned(kernels, step, is_graphed, plans=False)
        pool, tables = torch.cat([kv, 2 * kv]), [ours.host.page_table + first for first in (0, len(kv))]
        for row, length, new in zip(batch.rows, batch.seq_lens, batch.query_starts.diff(), strict=True):
            for table in tables:
                table[row, : max(0, length - new + 1 - step.window) // step.page_size] = 0
        kernels.plan_attention(ours := replace(ours, host=replace(ours.host, window_tables=tables)))
        for table in (1, 2):
            out = kernels.attention(q, pool, replace(ours, table=table), step.spec)
            assert_close(out / table, q, torch.stack([table * kv[:, 0], kv[:, 1]], 1), batch, step.spec)


@pytest.mark.parametrize("step", [MIXED, STEPS["window"], MLA], ids=["GQA", "window", "MLA"])
def test_a_graphs_wrapper_follows_later_plans_through_its_fixed_buffers(kernels, device, step):
    q, kv, ours, _ = planned(kernels, step)
    kernels.attention(q, kv, ours, step.spec)
    captured = {}
    for decodes in [(1, 1, 1, 1), (1, 1), (200, 33, 1, 1), (208, 208), (5, 6, 7, 8)]:
        q, kv, ours, batch = planned(kernels, replace(step, decodes=decodes, prefills=()), is_graphed=True)
        wrapper, num_plans = device.plans[-1], len(device.plans)
        assert wrapper.options["use_cuda_graph"]
        assert captured.setdefault(len(decodes), wrapper) is wrapper
        assert_close(kernels.attention(q, kv, ours, step.spec), q, kv, batch, step.spec)
        assert len(device.plans) == num_plans
        planned(kernels, step)
        assert device.plans[-1] not in captured.values()


@pytest.mark.parametrize("is_graphed", [False, True], ids=["eager", "graphed"])
@pytest.mark.parametrize("step", [MIXED, MLA], ids=["GQA", "MLA"])
def test_drafts_may_repeat_a_full_row_more_often_than_the_table_has_rows(kernels, step, is_graphed):
    step = replace(step, decodes=(), drafts=((247, 9), (250, 6)), prefills=())
    q, kv, ours, batch = planned(kernels, step, is_graphed, row_pages=16)
    assert len(batch.rows) > len(batch.page_table)
    assert_close(kernels.attention(q, kv, ours, step.spec), q, kv, batch, step.spec)


@pytest.mark.parametrize(("kv_heads", "group"), [(8, 4), (32, 1), (4, 7), (4, 16), (2, 32)])
@pytest.mark.parametrize("num_seqs", [1, 256, 512])
def test_a_graphs_workspace_holds_what_flashinfer_reserves(kernels, device, kv_heads, group, num_seqs):
    """As PrefillPlan counts in its scheduler.cuh. In a graph it always splits, and takes the queries to be ragged."""
    kernels.card = H100
    step = Step(decodes=(1,) * num_seqs, prefills=(), kv_heads=kv_heads, group=group, dim=64, page_size=4)
    planned_step = planned(kernels, step, is_graphed=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Wrapper, "run", lambda *args, **kwargs: None)
        kernels.attention(*planned_step[:3], step.spec)
    tile_rows = 16 if group <= 16 else 64
    num_tiles = max(2 * 132 // kv_heads, math.ceil(num_seqs * group / tile_rows) + num_seqs - 1)
    needed_bytes = kv_heads * group * num_tiles * tile_rows * (step.dim + 1) * 4
    assert device.plans[-1].options["float_workspace_buffer"].nbytes >= needed_bytes


@pytest.mark.parametrize(
    ("capability", "fp8", "backends"),
    [((9, 0), False, ["fa2", "fa3"]), ((9, 0), True, ["fa2", "fa2"]), ((8, 0), False, ["fa2", "fa2"])],
)
def test_only_a_16_bit_prefill_on_hopper_uses_fa3(device, monkeypatch, capability, fp8, backends):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    kernels = FlashInferKernels(CPU, DTYPE)
    kernels.attention(*planned(kernels, replace(MIXED, fp8=fp8))[:3], MIXED.spec)
    assert [wrapper.options["backend"] for wrapper in device.plans] == backends


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (replace(MIXED, dim=80), "heads of 80"),
        (replace(MLA, dim=48, value_dim=32), r"not 32 \+ 16"),
        (replace(MLA, group=6), "6 does not"),
        (replace(MLA, window=8), "sliding window"),
        (replace(MLA, fp8=True), "FP8"),
    ],
)
def test_a_layer_that_it_cannot_run_is_refused_by_cause(kernels, step, cause):
    with pytest.raises(ConfigError, match=cause):
        kernels.attention(*planned(kernels, step)[:3], step.spec)


def test_a_failed_compilation_is_refused_by_cause(kernels, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("Could not find nvcc")

    monkeypatch.setattr(Wrapper, "plan", fail)
    with pytest.raises(ConfigError, match="Could not find nvcc"):
        kernels.attention(*planned(kernels, MIXED)[:3], MIXED.spec)


def test_float32_and_a_failed_import_are_refused_by_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ConfigError, match="float32"):
        FlashInferKernels(CPU, torch.float32)
    with pytest.raises(ConfigError, match=r"cannot be imported \(ModuleNotFoundError"):
        FlashInferKernels(CPU, DTYPE)
