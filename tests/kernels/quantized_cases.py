"""Quantised weights of every kind that a reader can give, with random codes, for the tests of each backend."""

import torch

from spillover.kernels.quantized import QuantizedWeight, stack

# By the scheme that stores it: the element, the group's size or 0 for a whole row, the scales' dtype, and the rest.
KINDS = {
    "fp8 by row": ("fp8", 0, torch.float32, {}),
    "fp8 by block": ("fp8", 128, torch.float32, {}),
    "int8 by row": ("int8", 0, torch.bfloat16, {}),
    "int8 by group": ("int8", 32, torch.float16, {}),
    "int8 with zeros": ("int8", 128, torch.float16, {"has_zeros": True}),
    "int4": ("int4", 32, torch.bfloat16, {}),
    "int4 with zeros": ("int4", 128, torch.float16, {"has_zeros": True}),
    "int4 in activation order": ("int4", 32, torch.float16, {"has_zeros": True, "is_shuffled": True}),
    "mxfp4": ("fp4", 32, torch.bfloat16, {}),
    "nvfp4": ("fp4", 16, torch.bfloat16, {"has_row_scales": True}),
}


def random_weight(kind, width, num_inputs, seed=0):
    """Its values are about `num_inputs ** -0.5`, so that a product of unit inputs is about 1."""
    element, group_size, dtype, extras = KINDS[kind]
    generator, group_size = torch.Generator().manual_seed(seed), group_size or num_inputs
    limit, spread = {"int8": (256, 74), "int4": (16, 5), "fp8": (256, 100), "fp4": (16, 3)}[element]
    by_group = (width, -(-num_inputs // group_size))

    def codes(*shape):
        return torch.randint(limit, shape, generator=generator, dtype=torch.uint8)

    values = codes(width, num_inputs)
    if element == "fp8":
        values[values & 0x7F == 0x7F] = 0  # NaN
    scales = (0.5 + torch.rand(by_group, generator=generator)) / spread * num_inputs**-0.5
    groups = torch.arange(num_inputs) // group_size
    return QuantizedWeight.of_codes(
        element,
        values,
        scales.to(dtype),
        groups[torch.randperm(num_inputs, generator=generator)] if extras.get("is_shuffled") else group_size,
        zeros=codes(*by_group) if extras.get("has_zeros") else None,
        row_scales=0.5 + torch.rand(width, generator=generator) if extras.get("has_row_scales") else None,
    )


def random_stack(kind, num_members, width, num_inputs, seed=0):
    return stack([random_weight(kind, width, num_inputs, 1000 * seed + member) for member in range(num_members)])
