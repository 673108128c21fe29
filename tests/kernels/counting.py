"""Kernels that only count the weights that they are given."""

from spillover.kernels.quantized import QuantizedWeight
from spillover.kernels.reference import TorchKernels


class CountingKernels(TorchKernels):
    """Counts the bytes of the matrices that it is given to hold, but for routers. The plain ones are 16 bits."""

    size_bytes = 0

    def hold(self, *weights):
        self.size_bytes += sum(
            each.nbytes if isinstance(each, QuantizedWeight) else 2 * each.numel() for each in weights
        )
        return None, None

    embedding = tied_embedding = head_map = hold

    def experts(self, gate_up, down, *settings):
        return self.hold(gate_up, down)

    def linear(self, weight, bias=None):
        return self.hold(weight)
