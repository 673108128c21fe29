"""Images that would crash a step are refused by the replica itself, and large ones do not all enter one step."""

import pytest
from msgspec.structs import replace

from spillover.hicache.config import CacheConfig
from spillover.workers.images.formats import QwenFormat, SmolVLMFormat
from spillover.workers.messages import Generate, Image, Sampling
from spillover.workers.scheduler.core import Core
from spillover.workers.scheduler.refusal import refusal
from spillover.workers.scheduler.step import SchedulerLimits
from tests.simulation.model import IMAGE_FORMAT, image_at
from tests.simulation.replica import SimulatedReplica

pytestmark = pytest.mark.quick

COMMON = {"placeholder": "<i>", "placeholder_id": 3, "resample": 0, "mean": (0, 0, 0), "std": (1, 1, 1)}
QWEN = QwenFormat(**COMMON, token_side=28, min_pixels=1, max_pixels=10**6)
SMOL = SmolVLMFormat(**COMMON, longest_edge=64, tile_side=32, tile_side_tokens=2, splits=True)
PROMPT = [1, 3, 3, 3, 3, 1, 3, 3, 3, 3]
FIRST, SECOND = (Image(start, start + 4, bytes(32), b"file", [start], (2, 2), 2) for start in (1, 6))
TILED = Image(1, 10, bytes(32), b"file", [1, 6], (2, 2))


def refused(image_format, images):
    info = replace(SimulatedReplica().info, image_format=image_format)
    command = Generate(request_id="", prompt=PROMPT, images=images, sampling=Sampling(max_tokens=1, seed=0))
    return refusal(command, info, (), ())


def test_images_that_fit_the_prompt_and_the_model_are_taken():
    assert refused(QWEN, [FIRST, SECOND]) is refused(SMOL, [TILED]) is None


@pytest.mark.parametrize(
    ("image_format", "images", "cause"),
    [
        (None, [FIRST], "takes no images"),
        (QWEN, [SECOND, FIRST], "image 1 must lie within"),
        (QWEN, [FIRST, FIRST], "image 1 must lie within"),
        (QWEN, [replace(SECOND, end=11)], "must lie within"),
        (QWEN, [replace(FIRST, start=-9)], "must lie within"),
        (QWEN, [replace(FIRST, digest=b"short")], "32 bytes"),
        (QWEN, [replace(FIRST, file=b"")], "a file"),
        (QWEN, [replace(FIRST, rope_shift=99)], "as this model cuts"),
        (QWEN, [replace(FIRST, tile_grid=(-2, -2), rope_shift=6)], "as this model cuts"),
        (QWEN, [replace(TILED, rope_shift=2)], "as this model cuts"),
        (SMOL, [replace(TILED, tile_grid=(1, 4))], "as this model cuts"),
        (QWEN, [replace(FIRST, start=2, end=6, tile_starts=[2])], "on placeholder tokens"),
        (SMOL, [replace(TILED, tile_starts=[])], "on placeholder tokens"),
        (SMOL, [replace(TILED, tile_starts=[1])], "on placeholder tokens"),
        (SMOL, [replace(TILED, tile_starts=[6])], "on placeholder tokens"),
        (SMOL, [replace(TILED, tile_starts=[1, 1, 6])], "on placeholder tokens"),
        (SMOL, [replace(TILED, end=5)], "on placeholder tokens"),
    ],
)
def test_a_malformed_image_is_refused(image_format, images, cause):
    assert cause in refused(image_format, images)


def test_large_files_are_spread_over_steps_and_text_passes_them():
    info = replace(SimulatedReplica(device_pages=64).info, image_format=QWEN)
    limits = SchedulerLimits(step_tokens=64, running_requests=8, plans_in_flight=2, intake_tokens=2**30)
    core, file = Core(CacheConfig(page_size=4), info, limits, frozenset()), bytes(40 << 20)
    images = [[replace(FIRST, digest=bytes([index] * 32), file=file)] for index in range(3)]
    commands = [
        Generate(request_id=str(index), prompt=PROMPT, images=own, sampling=Sampling(max_tokens=1, seed=0))
        for index, own in enumerate([*images, []])
    ]
    plans = core.turn(0.0, commands).to_ranks
    assert [[len(chunk.images) for chunk in plan.chunks] for plan in plans] == [[1, 1, 0], [1]]


def test_requests_that_each_lack_one_token_of_an_image_do_not_all_encode_it_in_one_step():
    sim = SimulatedReplica(store=None, device_pages=64, step_tokens=16)
    image = image_at(0, (4, 4))
    prompt = [IMAGE_FORMAT.placeholder_id] * 16
    sim.generate(prompt, images=[image], max_tokens=1)
    for _ in range(5):
        sim.submit(prompt, images=[image], max_tokens=1)
    sim.settle()
    assert [sum(len(chunk.images) for chunk in plan.chunks) for plan in sim.plans] == [1] * 6


def test_a_step_that_encodes_a_tile_past_its_budget_is_given_longer_before_it_counts_as_hung():
    info = replace(SimulatedReplica(device_pages=64).info, image_format=QWEN)
    limits = SchedulerLimits(step_tokens=2, running_requests=8, plans_in_flight=1)
    stalls = []
    for images in [], [FIRST]:
        core = Core(CacheConfig(page_size=4), info, limits, frozenset())
        core.turn(0.0, [Generate(request_id="", prompt=PROMPT, images=images, sampling=Sampling(max_tokens=1, seed=0))])
        core.turn(90.0, [])
        stalls.append(core.status().stall_s)
    assert stalls == [90, 30]
