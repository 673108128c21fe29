"""Sparse attention, which `kernels/sparse.py` defines.

`keys.py` prepares the indexer's queries and key, `indexer.py` scores the cached keys, `top_k.py` chooses the best, and
`attention.py` attends to them. Nothing is planned on the host: the kernels read each token's context from the batch's
tensors. So a graph can capture them, and its cost follows the contexts of each replay.
"""
