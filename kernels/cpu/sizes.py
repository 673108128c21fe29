"""The sizes on which wrappers and kernels must agree. A change here recompiles every kernel."""

from spillover.kernels.cpu.runtime.machine import CPU_FEATURES, TRIPLE

# TILE_ROWS vectors of sums, one vector of weights and a broadcast input must fit in the registers together.
if "+avx512f" in CPU_FEATURES:  # 32 registers of 16 lanes
    WIDTH, TILE_ROWS = 32, 8
elif "+avx" in CPU_FEATURES:  # 16 registers of 8 lanes
    WIDTH, TILE_ROWS = 16, 6
elif TRIPLE.startswith("aarch64"):  # 32 registers of 4 lanes
    WIDTH, TILE_ROWS = 16, 5
else:  # 16 registers of 4 lanes
    WIDTH, TILE_ROWS = 8, 4

CACHE_LINE_BYTES = 64

MAX_HEAD_DIM = 2048  # bounds attention's scratch space on a thread's stack
SEGMENT_KEYS = 128  # Attention adds up its keys by segments, so this is part of the order that fixes its bits.

LORA_TASK_ROWS = 4 * TILE_ROWS
LORA_ENTRY_SIZE = 4  # as in the reference, which kernels cannot import

ROWWISE_TASK_TOKENS = 16

# A quantised weight's *layout* is these words. source/quantized/codes.py describes the panels that they measure.
DEPTH, GROUP_SIZE, SCALE_TYPE, HAS_ZEROS, HEADER_BYTES, PANEL_BYTES = range(6)
FLOAT32, FLOAT16, BFLOAT16 = range(3)  # the values of SCALE_TYPE
