"""The wrappers of the KV write and the page copies."""

import torch
from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride, mismatch, pool_address
from spillover.kernels.cpu.runtime.launch import Helpers, kernel


def write_kv(k: Tensor, v: Tensor | None, kv: Tensor, slots: Tensor) -> None:
    num_pages, _, heads, page_size, dim = kv.shape
    tokens, planes = k.shape[0], 1 if v is None else 2
    kernel("pages.write_kv")(
        None,
        *address_and_stride(k, (tokens, heads, dim)),
        *address_and_stride(k if v is None else v, (tokens, heads, dim)),
        address(slots, (tokens,), torch.int32),
        tokens,
        *pool_address(kv, (num_pages, planes, heads, page_size, dim)),
        *(num_pages, planes, heads, page_size, dim),
    )


def in_device_order(host_kv: Tensor) -> Tensor:
    return host_kv.permute(2, 1, 3, 0, 4, 5)


def copy(helpers: Helpers | None, source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    layers, _, planes, heads, page_size, dim = source.shape
    count = len(source_pages)
    kernel("pages.copy_pages")(
        helpers,
        *(count, layers, planes, heads, page_size * dim * source.element_size()),
        *_pool_arguments(source, source_pages, count, like=source),
        *_pool_arguments(target, target_pages, count, like=source),
    )


def _pool_arguments(pool: Tensor, page_ids: Tensor, count: int, like: Tensor) -> tuple[int, ...]:
    """The arguments for one side of a page copy. `pool` must match `like` in all but its number of pages."""
    layers, _, planes, heads, page_size, dim = like.shape
    shape = (layers, pool.shape[1], planes, heads, page_size, dim)
    if not (pool.dtype is like.dtype and pool.shape == shape and pool.is_cpu and pool[:1, :1, 0, :1].is_contiguous()):
        raise mismatch(pool, "contiguous from the tokens on", like.dtype, shape)
    byte_strides = (stride * pool.element_size() for stride in pool.stride()[:4])
    return pool.data_ptr(), address(page_ids, (count,), torch.int32), pool.shape[1], *byte_strides
