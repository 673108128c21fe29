"""Replays a step's forward pass rather than launch its kernels one by one: CUDA graphs, or recordings on a CPU.

A step of decodes is one graph. A step with a prefill or a load is a chain of graphs, with attention run between them.
Either is padded to its *bucket* with tokens on a scratch page, which the scheduler does not know. Padding changes the
size of every collective, so all ranks must agree on how to run a step. That therefore depends on the plan alone.
"""
