"""The kernels for quantised weights. Each file of them is compiled once for each element that a model has.

codes.py     how a weight is packed, and how its codes are widened in registers
linear.py    packing, the linear layer, and the embedding's lookup
experts.py   the product of a stack of experts
"""
