"""Makes one page of a hit wrong, in any tier, in a way that none of the cache's own checks can see.

The page is the first part of the checkpoint's last entry, or else the hit's last page. Only its first KV head changes,
and in a sparse model only the indexer's keys. Values change their sign, so they stay finite and of a usual size.
"""

from pathlib import Path

import torch

from spillover.hicache.memory.layout import TRAILER_BYTES, seal
from spillover.hicache.names import Namespace, chain_seed, pack_pages, pack_part, page_key, page_name, page_names
from spillover.storage_backends.file import FileBackend
from spillover.workers.rank.runner import Runner
from tests.engines import PAGE


def stored_object(store, root, salt, tokens, part=None, head=0):
    """The key and the file of the last whole page of `tokens`, or of one of its parts."""
    name = page_names(chain_seed(root, Namespace(salt=salt)), tokens, PAGE)[-1]
    key = f"{page_key(root, name if part is None else page_name(name, pack_part(part)))}/{head}"
    return key, Path(FileBackend({"path": str(store)}, memoryview(b"")).path_of(key))


def spoil_in_store(model, store, root, salt, tokens):
    key, file = stored_object(store, root, salt, tokens, part=0 if model.is_grouped else None)
    stored = bytearray(file.read_bytes())
    _spoil(model, torch.frombuffer(stored, dtype=torch.float32)[: -TRAILER_BYTES // 4])
    seal(key, memoryview(stored))
    file.write_bytes(stored)


def spoil_in_host_pool(model, engine, salt, tokens):
    """The engine must be idle."""
    tree = engine._replica._core.cache._tree
    node = tree.roots[chain_seed(engine.info.root, Namespace(salt=salt))]
    for packed in pack_pages(tokens, (), PAGE) + [pack_part(0)] * model.is_grouped:
        node = tree.child(node, packed)
    _spoil(model, engine._replica._first_rank._memory.host_kv[0, node.host.id])


class Resumptions:
    """Notes where each request goes on from a hit. While `spoils` is set, it finds a wrong page on the device."""

    def __init__(self, model, engine, monkeypatch, spoils=False):
        self.starts, self.spoils = [], spoils
        pool, start = engine._replica._first_rank._memory.device_kv, Runner.start

        def watched_start(runner, plan, gate):
            for chunk in plan.chunks:
                if chunk.start and not chunk.first_new_page:
                    self.starts.append(chunk.start)
                    if self.spoils:
                        if gate:
                            gate.wait(len(pool) - 1)
                        _spoil(model, pool[:, _page_to_spoil(chunk), :, 0])
            return start(runner, plan, gate)

        monkeypatch.setattr(Runner, "start", watched_start)


def _page_to_spoil(chunk):
    last = chunk.start // PAGE - 1
    return next((entry.pages[0] for entry in chunk.entries if entry.index == last), chunk.new_pages[last])


@torch.inference_mode()
def _spoil(model, values):
    if indexer := model.architecture.indexer:
        rows = values.view(-1, model.architecture.head_dim) if values.ndim == 1 else values
        values = rows[..., : indexer.head_dim]
    values.neg_()
