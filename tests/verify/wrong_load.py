"""`spillover serve` whose host-to-device load goes wrong on cue. All else is real.

    python -m tests.verify.wrong_load serve MODEL

While the file that WRONG_LOAD names exists, it holds the name of a fault.
"""

import os
import runpy
import sys
from pathlib import Path

from spillover.process import children


def sabotage():
    import torch

    from spillover.hicache.pools.tiers import Tiers
    from spillover.kernels.cpu.backend import CpuKernels

    load_pages, path = CpuKernels.load_pages, Path(os.environ["WRONG_LOAD"])
    load, is_part = Tiers.load, {}  # by host page; the scheduler is in rank 0's process

    def noted_load(tiers, kind, sources, targets):
        is_part.update({page.id: bool(page.node.part) for page in sources})
        return load(tiers, kind, sources, targets)

    def wrong_load_pages(kernels, device_kv, host_kv, device_pages, host_pages):
        fault = path.read_text() if path.exists() else None
        if fault != "nothing_copied":
            load_pages(kernels, device_kv, host_kv, device_pages, host_pages)
        if fault == "planes_swapped":
            device_kv[:, device_pages] = device_kv[:, device_pages].flip(2)
        elif fault == "one_bit" or (fault == "one_bit_of_a_checkpoint" and is_part[int(host_pages[-1])]):
            device_kv[-1, int(device_pages[-1])].view(torch.uint8).view(-1)[0] ^= 1

    CpuKernels.load_pages = wrong_load_pages
    Tiers.load = noted_load


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from spillover.cli import main

        spawn_module = children.spawn_module
        children.spawn_module = lambda *args, **options: spawn_module(__spec__.name, *args, **options)
        sys.exit(main())
    sabotage()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
