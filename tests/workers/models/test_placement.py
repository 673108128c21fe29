"""How a model's layers are sorted into the cache's groups."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spillover.errors import ConfigError
from spillover.hicache.groups import CacheLayout, Entry, Full, State, Window
from spillover.hicache.names import chain_root
from spillover.workers.models.placement import Placement, map_cache
from spillover.workers.models.spec import Architecture, RecurrentConfig
from spillover.workers.plans import Chunk
from spillover.workers.rank.entries import RowEntries

PAGE, CONTEXT = 4, 1000
SIZES = {"hidden_size": 8, "mlp_size": 8, "num_heads": 2, "num_kv_heads": 2, "head_dim": 16, "vocab_size": 8}
FLAGS = {"attention_bias": False, "mlp_bias": False, "tied_embeddings": False, "frees_windows": True}
RECURRENT = RecurrentConfig(layers=(0, 1), num_groups=4, num_heads=4, key_dim=4, value_dim=4, conv_taps=4)


def mapped(num_layers=0, **fields):
    layers = num_layers or len(fields["windows"])
    architecture = Architecture(family="test", num_layers=layers, norm_eps=0, rope={}, **SIZES | FLAGS | fields)
    return map_cache(architecture, CONTEXT, PAGE, torch.float32)


def test_window_layers_fill_their_parts_slot_by_slot_and_each_size_is_a_group():
    cache_map = mapped(windows=(9, 9, 0, 9, 5, 0, CONTEXT, 9))
    assert cache_map.layout == CacheLayout(Full((2, 5, 6)), (Window((4,), 5, 1), Window((0, 1, 3, 7), 9, 2)))
    assert [cache_map.placements[layer] for layer in (0, 1, 3, 7, 4, 5)] == [
        *(Placement(slot, 1, part, table=2 + part) for slot in range(2) for part in range(2)),
        Placement(0, 0, 0, table=1),
        Placement(1),
    ]
    assert (cache_map.kv_shape.num_layers, cache_map.num_tables) == (3, 4)
    assert cache_map.unused_slots(1, lane=0) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    "fields",
    [{"windows": (9, 0), "frees_windows": False}, {"windows": (9, 5)}, {"windows": (CONTEXT, 0)}],
    ids=["a family that was released so", "no full layer", "no window below the context"],
)
def test_these_models_keep_one_group_and_the_names_of_format_1(fields):
    layout = mapped(**fields).layout
    assert layout == CacheLayout(Full((0, 1)))
    assert chain_root({}, PAGE, layout) == chain_root({}, PAGE)


def test_a_grouped_models_names_depend_on_its_layout():
    layouts = [None, mapped(windows=(9, 0)).layout, mapped(windows=(0, 9)).layout]
    assert len({chain_root({}, PAGE, layout) for layout in layouts}) == 3


def test_recurrent_layers_wait_for_the_last_slot_and_mlps_take_no_room():
    cache_map = mapped(5, recurrent=RECURRENT, mlp_only_layers=(3,))
    assert cache_map.layout == CacheLayout(Full((2, 4)), (State((0, 1), 2),))
    assert cache_map.placements == {0: Placement(1, 0), 1: Placement(1, 0), 2: Placement(0), 4: Placement(1)}


def test_a_state_that_cannot_be_paged_is_refused():
    with pytest.raises(ConfigError, match="no attention layer is not supported"):
        mapped(2, recurrent=RECURRENT)
    with pytest.raises(ConfigError, match="3 groups of recurrent heads cannot be divided among its 2 KV heads"):
        mapped(3, recurrent=replace(RECURRENT, num_groups=3, num_heads=3))


def test_a_row_goes_on_from_the_state_that_it_last_wrote_and_only_new_states_are_zeroed():
    pool = torch.ones(2, 9, 2, 2, PAGE, 16)
    entries = RowEntries(mapped(4, recurrent=RECURRENT), pool, np.zeros((1, 3, 8), np.int32))

    def step(row, start, length, *named):
        """The pages that are read, written and zeroed."""
        pool.fill_(1)
        chunk = Chunk(row, start, [0] * length, 0, [], None, entries=[Entry(0, *each) for each in named])
        [source], [target] = entries.advance_states([chunk])
        zeroed = [page for page in range(9) if not pool[:, page].all()]
        assert not pool[:, zeroed].any()
        return source.tolist(), target.tolist(), zeroed

    assert step(0, 0, 3, (0, [1, 2])) == ([1, 2], [1, 2], [1, 2])
    assert step(0, 3, 1) == ([1, 2], [1, 2], [])
    assert step(0, 4, 1, (1, [3, 4])) == ([1, 2], [3, 4], [3, 4])
    assert step(1, 4, 8, (0, [1, 2]), (2, [5, 6])) == ([1, 2], [5, 6], [5, 6])
    assert step(0, 5, 1) == ([3, 4], [3, 4], [])
    assert step(2, 0, 1) == ([8, 8], [8, 8], [])  # a graph's padding
