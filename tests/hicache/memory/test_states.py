"""Where a recurrent state's rows lie in its pages, and which rank offloads them."""

import queue
import threading
from contextlib import ExitStack, closing

import pytest
import torch

from spillover.errors import ConfigError
from spillover.hicache.memory.copier import Copier
from spillover.hicache.memory.kv_memory import KVMemory, KVShape, new_host_pool
from spillover.hicache.memory.states import StateLayout
from spillover.hicache.transfers import Copy, Digest
from spillover.kernels.reference import TorchKernels
from spillover.workers.distributed.parallel import split_heads

CPU = torch.device("cpu")
KV_HEADS, GROUPS, KEY_DIM, VALUES, LAYERS = 2, 6, 12, 10, (0, 1, 3)


def layout_of(dtype=torch.float32, page_size=8):
    return StateLayout(KVShape(2, 2, page_size, 16, dtype), LAYERS, GROUPS // KV_HEADS, KEY_DIM, VALUES, conv_width=3)


def write_state(layout, pool, num_ranks, rank, pages):
    """Writes a rank's share of one state, whose every value is different. Returns how many that is."""
    groups, heads = split_heads(GROUPS, KV_HEADS, num_ranks, rank)
    sizes = [KEY_DIM * 3, KEY_DIM * 3, VALUES * 3, VALUES * KEY_DIM]
    whole = 1 + torch.arange(len(LAYERS) * GROUPS * sum(sizes)).float().view(len(LAYERS), GROUPS, -1)
    for values, arrays in zip(whole, layout.arrays(pool, heads).values(), strict=True):
        *channels, memory = (each.flatten() for each in values[groups].split(sizes, 1))
        for array, rows in zip(arrays, [torch.cat(channels), memory], strict=True):
            array.pool[array.indexes(pages)] = rows.view(-1, array.width)
    return whole[:, groups].numel()


def offloaded(layout, num_ranks):
    """The objects in the host pools, [KV head, part, bytes], and all ranks' digests before and after a load."""
    parts, answers, objects, ranks = [*range(layout.num_parts)], queue.SimpleQueue(), {}, []
    pages, state_parts = parts[::-1], dict(enumerate(parts))

    def on_all(transfer):
        for copier in ranks:
            copier.submit(transfer)
            yield answers.get(timeout=30).digests

    with ExitStack() as stack:
        shared = [stack.enter_context(open(new_host_pool())) for _ in range(KV_HEADS)]
        for rank in range(num_ranks):
            heads = split_heads(GROUPS, KV_HEADS, num_ranks, rank)[1]
            path = f"/proc/self/fd/{shared[heads[0].head].fileno()}" if heads[0].num_holders > 1 else None
            memory = stack.enter_context(closing(KVMemory(layout.shape, heads, b"", CPU, len(parts), len(parts), path)))
            write_state(layout, memory.device_kv, num_ranks, rank, torch.tensor(pages))
            start = lambda name, target: threading.Thread(target=target).start()  # noqa: E731
            ranks.append(Copier(memory, TorchKernels(CPU, torch.float32), answers.put, start, layout))
            stack.callback(ranks[-1].close)
            objects |= {share.head: memory.host_kv[index] for index, share in enumerate(heads)}
        computed = [*on_all(Digest(pages, state_parts))]
        [*on_all(Copy("offload", pages, parts, state_parts))]
        [*on_all(Copy("load", parts, pages))]
        loaded = [*on_all(Digest(pages, state_parts))]
        return torch.stack([objects[head].view(torch.uint8) for head in range(KV_HEADS)]).flatten(2), computed, loaded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_rows_are_aligned_and_never_overlap_or_straddle_a_cell(dtype):
    layout = layout_of(dtype)
    pool = torch.zeros(2, layout.num_parts + 2, 2, KV_HEADS, 8, 16, dtype=dtype)
    pages, cell_floats = 1 + torch.arange(layout.num_parts), 8 * 16 * dtype.itemsize // 4
    assert write_state(layout, pool, 1, 0, pages) == pool.view(torch.float32)[:, 1:-1].count_nonzero()
    for arrays in layout.arrays(pool, split_heads(GROUPS, KV_HEADS, 1, 0)[1]).values():
        assert (arrays.heads.indexes(pages)[:, 0] % 4 == 0).all()
        for array in arrays:
            cells = array.indexes(pages) // cell_floats
            assert torch.equal(cells[:, 0], cells[:, -1])


def test_a_head_groups_bytes_are_as_the_format_says():
    """A cell takes 10 rows of the heads' state, or 42 of the convolution's. So those have 3 cells each, in 2 parts."""
    objects = offloaded(layout_of(), 1)[0].view(torch.float32)
    cells = objects[1, 2:4].view(8, 128)  # KV head 1's second head group, which is the model's fifth
    per_group = 2 * KEY_DIM * 3 + VALUES * 3 + VALUES * KEY_DIM
    values = 1 + torch.arange(3 * GROUPS * per_group).float().view(3, GROUPS, -1)[:, 4]
    conv, heads = values.split([per_group - VALUES * KEY_DIM, VALUES * KEY_DIM], 1)
    expected = torch.zeros(8, 128)
    expected[:3, :120] = heads
    expected[3:6, :126] = torch.cat([conv.flatten(), torch.zeros(3 * 126 - conv.numel())]).view(3, 126)
    assert torch.equal(cells, expected)


@pytest.mark.parametrize("num_ranks", [2, 3, 4, 6])
def test_any_tp_size_offloads_the_same_objects_and_a_load_changes_no_digest(num_ranks):
    layout = layout_of(torch.bfloat16)
    objects, computed, loaded = offloaded(layout, num_ranks)
    assert torch.equal(objects, offloaded(layout, 1)[0])
    assert computed == loaded
    assert all(any(digests[part] != [0] for digests in computed) for part in range(layout.num_parts))


def test_a_page_too_small_for_a_row_is_refused():
    with pytest.raises(ConfigError, match=r"--page-size 2 is too small .* has 32 bytes .* at least 48"):
        layout_of(torch.float8_e4m3fn, page_size=2)
