"""Attention by FlashInfer, which reads the device pool in place. It uses only the public API that 0.6 and 0.7 share.

FlashInfer plans a step on the host, in a wrapper that then serves every layer of one kind on one page table. A wrapper
stages its plan in one pinned buffer, so planning must wait until the device has read the previous step's plans. The
device reads them as that step begins, so the host can still run a step ahead.
"""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.cuda.attention.plan import spread
from spillover.kernels.cuda.attention.tilings import LayerKind
from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.types import AttentionBatch, AttentionSpec

_HEAD_DIMS = (64, 128, 256)
_WIDE_HEAD_DIM = 512
_LATENT_DIM, _ROPE_DIM = 512, 64
_HOPPER = (9, 0)
_DECODE_PLAN_BYTES = 1 << 20  # FlashInfer's default of 8 MiB would be allocated again for each graph bucket.


@dataclass(frozen=True, slots=True)
class _Sequences:
    """Consecutive sequences of a step."""

    query_starts: np.ndarray  # [seqs + 1] among the step's tokens
    lengths: np.ndarray  # [seqs]
    rows: np.ndarray  # [seqs]
    table: np.ndarray

    def __getitem__(self, span: slice) -> "_Sequences":
        return _Sequences(
            self.query_starts[span.start : span.stop + 1], self.lengths[span], self.rows[span], self.table
        )

    def page_lists(self, page_size: int, window: int) -> tuple[Tensor, Tensor]:
        """Returns FlashInfer's `kv_indptr` and `kv_indices`: each sequence's start in the page list, and that list.

        Pages wholly behind the window are left out, since they may hold NaN. FlashInfer counts its masks from a
        sequence's end, so it sees only a shorter one.
        """
        counts = -(-self.lengths // page_size)
        if window:
            firsts = np.maximum(self.lengths - np.diff(self.query_starts) + 1 - window, 0) // page_size
            counts = counts - firsts
            seqs, indexes = spread(counts)
            pages = self.table[self.rows[seqs], firsts[seqs] + indexes]
        else:
            width = counts.max()
            pages = self.table[self.rows, :width][np.arange(width) < counts[:, None]]
        return _pinned(np.concatenate([[0], counts.cumsum()])), _pinned(pages)


class FlashInferKernels(TritonKernels):
    """Overrides only Triton's attention, and leaves Triton the layers that have sinks.

    Call it from one stream at a time, since the wrappers share a workspace.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype not in (torch.float16, torch.bfloat16):
            raise _refusal(f"it computes in float16 or bfloat16, not {dtype}")
        with _explained("it cannot be imported"):
            import flashinfer
        super().__init__(device, dtype)
        self.expands_latents = False
        if shutil.which("ninja") is None:  # FlashInfer needs ninja on PATH, even in a venv that is not activated.
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        self._flashinfer = flashinfer
        self._is_hopper = torch.cuda.get_device_capability(device) == _HOPPER
        self._workspace = torch.empty(0, dtype=torch.uint8, device=device)
        self._plans_read = torch.cuda.Event()
        self._wrappers: dict[tuple[LayerKind, int, bool, tuple[int, int] | None], Any] = {}
        # This step's wrappers, each with its tokens, by the kind of layer and its page table.
        self._plans: dict[tuple[LayerKind, int], list[tuple[Any, slice]]] = {}
        self._uses_triton = False

    def plan_attention(self, batch: AttentionBatch) -> None:
        """Plans each known kind of layer. `attention` finds new kinds, so a capture needs an eager step first."""
        if self._uses_triton or not self._plans:  # Before the first step, the kinds of layer are unknown.
            super().plan_attention(batch)
        self._plans_read.synchronize()
        with self._launching():
            self._plans = {key: self._plan(*key, batch) for key in self._plans}

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        # Sinks and views of some heads are left to Triton, as are heads of 512, which Gemma 4's full layers have.
        if spec.sinks is not None or not kv.is_contiguous() or (q.shape[2] == _WIDE_HEAD_DIM and not spec.value_dim):
            self._uses_triton = True
            return super().attention(q, kv, batch, spec)
        kind = LayerKind.of(q, kv, spec)
        out = q.new_empty(*q.shape[:2], spec.value_dim or kind.dim)
        k_scale, v_scale = spec.kv_scales or (None, None)
        with self._launching():
            if (key := (kind, batch.table)) not in self._plans:
                self._check(kind)
                self._plans[key] = self._plan(*key, batch)
            for wrapper, tokens in self._plans[key]:
                if spec.value_dim:
                    q_nope, q_pe = q.split_with_sizes([_LATENT_DIM, _ROPE_DIM], 2)
                    latent, k_pe = kv[:, 0, 0].split_with_sizes([_LATENT_DIM, _ROPE_DIM], 2)
                    scales = {} if kv.dtype == q.dtype else dict.fromkeys(["ckv_scale", "kpe_scale"], k_scale or 1.0)
                    wrapper.run(q_nope=q_nope, q_pe=q_pe, ckv_cache=latent, kpe_cache=k_pe, out=out, **scales)
                else:
                    wrapper.run(q[tokens], kv, k_scale=k_scale, v_scale=v_scale, out=out[tokens])
        return out

    def _check(self, kind: LayerKind) -> None:
        spec = kind.spec
        if not spec.value_dim:
            if kind.dim not in _HEAD_DIMS:
                raise _refusal(f"it has no kernel for heads of {kind.dim} dimensions, only for {_HEAD_DIMS}")
            return
        if (spec.value_dim, kind.dim) != (_LATENT_DIM, _LATENT_DIM + _ROPE_DIM):
            found = f"{spec.value_dim} + {kind.dim - spec.value_dim}"
            raise _refusal(f"its MLA needs a latent and RoPE part of {_LATENT_DIM} + {_ROPE_DIM}, not {found}")
        if 128 % kind.num_heads:  # FlashInfer's causal mask can lose a key if a query tile ends within a token.
            raise _refusal(f"its MLA needs a rank's number of heads to divide 128, and {kind.num_heads} does not")
        if spec.window or spec.soft_cap:
            raise _refusal("its MLA has no sliding window or soft cap")
        if kind.kv_dtype != self.dtype and not (self._is_hopper and self.dtype == torch.bfloat16):
            raise _refusal("its MLA reads an FP8 cache only in bfloat16 on a Hopper card")

    def _plan(self, kind: LayerKind, table: int, batch: AttentionBatch) -> list[tuple[Any, slice]]:
        host, window = batch.host, kind.spec.window
        assert host is not None
        step = _Sequences(host.query_starts, host.seq_lens, host.rows, [host.page_table, *host.window_tables][table])
        num_seqs, row_pages = len(step.lengths), step.table.shape[1]
        most_pages = min(row_pages, -(-window // kind.page_size) + 1) if window else row_pages
        # A CUDA graph captures its wrapper's buffers, so each bucket gets a wrapper sized for the longest page list.
        room = (num_seqs, num_seqs * most_pages) if batch.is_graphed else None
        num_decodes = 0 if kind.spec.value_dim else batch.num_decodes  # MLA has one kernel for both.
        plans = []
        for is_decode, span in [(True, slice(0, num_decodes)), (False, slice(num_decodes, num_seqs))]:
            if span.start == span.stop:
                continue
            key, sequences = (kind, table, is_decode, room), step[span]
            if key in self._wrappers:
                self._plan_wrapper(self._wrappers[key], kind, is_decode, sequences)
            else:
                with _explained("it could not prepare a kernel, which it compiles with nvcc and ninja"):
                    wrapper = self._new_wrapper(kind, is_decode, room)
                    self._plan_wrapper(wrapper, kind, is_decode, sequences)
                self._wrappers[key] = wrapper
            plans.append((self._wrappers[key], slice(int(sequences.query_starts[0]), int(sequences.query_starts[-1]))))
        self._plans_read.record()
        return plans

    def _new_wrapper(self, kind: LayerKind, is_decode: bool, room: tuple[int, int] | None) -> Any:
        """Names FlashInfer's backend, since `auto` could pick another one for a later batch and compile it mid-run."""
        num_seqs, num_pages = room or (0, 0)
        workspace = self._workspace_for(kind, num_seqs)

        def fixed(**sizes: int) -> dict[str, Any]:
            buffers = {name: workspace.new_zeros(size, dtype=torch.int32) for name, size in sizes.items()}
            return {"use_cuda_graph": True, **buffers} if room else {}

        if kind.spec.value_dim:
            buffers = fixed(qo_indptr=num_seqs + 1, kv_indptr=num_seqs + 1, kv_indices=num_pages, kv_len_arr=num_seqs)
            backend = "fa3" if self._is_hopper else "fa2"
            return self._flashinfer.BatchMLAPagedAttentionWrapper(workspace, backend=backend, **buffers)
        if not is_decode:
            backend = "fa3" if self._is_hopper and kind.kv_dtype == self.dtype else "fa2"
            return self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
        buffers = fixed(
            paged_kv_indptr_buffer=num_seqs + 1,
            paged_kv_indices_buffer=num_pages,
            paged_kv_last_page_len_buffer=num_seqs,
        )
        # Without tensor cores, FlashInfer's decode supports only a few GQA group sizes.
        wrapper = self._flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend="fa2", **buffers
        )
        wrapper.reset_workspace_buffer(workspace, workspace.new_empty(_DECODE_PLAN_BYTES))
        return wrapper

    def _workspace_for(self, kind: LayerKind, num_graphed_seqs: int) -> Tensor:
        """Returns the split-KV workspace, grown to hold two query tiles for each SM, or all the tiles of a graph.

        FlashInfer sizes a graph as if its queries were ragged: their rows packed into tiles, plus a tile per sequence.
        """
        if kind.spec.value_dim:
            num_rows = 2 * self.card.num_sms * 64
        else:
            group = kind.num_heads // kind.num_kv_heads
            eager_rows = 2 * self.card.num_sms // kind.num_kv_heads * (128 if kind.dim < 256 else 64)
            graphed_rows = num_graphed_seqs * (group + (16 if group <= 16 else 64 if group <= 64 else 128))
            num_rows = kind.num_heads * max(eager_rows, graphed_rows)
        size_bytes = num_rows * (kind.dim + 2) * torch.float32.itemsize
        if len(self._workspace) < size_bytes:
            self._workspace = self._workspace.new_zeros(size_bytes)
        return self._workspace

    def _plan_wrapper(self, wrapper: Any, kind: LayerKind, is_decode: bool, sequences: _Sequences) -> None:
        """Puts each tensor where FlashInfer reads it, host or device. Otherwise FlashInfer would synchronise."""
        spec, query_starts = kind.spec, _pinned(sequences.query_starts - sequences.query_starts[0])
        page_starts, pages = sequences.page_lists(kind.page_size, spec.window)
        options: dict[str, Any] = {"sm_scale": spec.scale, "q_data_type": self.dtype, "kv_data_type": kind.kv_dtype}
        if spec.value_dim:
            wrapper.plan(
                qo_indptr=query_starts,
                kv_indptr=page_starts,
                kv_indices=pages,
                kv_len_arr=_pinned(sequences.lengths),
                num_heads=kind.num_heads,
                head_dim_ckv=_LATENT_DIM,
                head_dim_kpe=_ROPE_DIM,
                page_size=kind.page_size,
                causal=True,
                **options,
            )
            return
        last_page_lens = _pinned((sequences.lengths - 1) % kind.page_size + 1)
        lists = (page_starts, pages.to(self.device, non_blocking=True), last_page_lens)
        shape = (kind.num_heads, kind.num_kv_heads, kind.dim, kind.page_size)
        options |= {"window_left": spec.window - 1, "logits_soft_cap": spec.soft_cap}  # -1 is no window
        if is_decode:
            wrapper.plan(*lists, *shape, **options)
        else:
            wrapper.plan(query_starts, *lists, *shape, causal=True, **options)


def _pinned(values: np.ndarray) -> Tensor:
    """Copies to pinned memory, which torch's allocator reuses only after pending copies from it have run."""
    return torch.from_numpy(values.astype(np.int32)).pin_memory()


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"--attention-backend flashinfer cannot run, but triton may: {reason}")


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing library or compiler comes as any of half a dozen types.
        raise _refusal(f"{what} ({type(error).__name__}: {error})") from error
