"""The steps that a rank runs before it serves: to compile kernels, and to make it take the most memory that it will.

These steps depend on the setup alone, so all ranks run the same ones. They all write to page 0, which is still unused.
They name no entries, so windows and states lie there too, or in the unused pages of the start-up check.
"""

from collections.abc import Iterator

from msgspec.structs import replace
from torch import Tensor

from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.messages import Sampling
from spillover.workers.models.layers.decoder import Decoder
from spillover.workers.plans import Chunk, LogitsProcessing, RowSetup, Scoring, StepPlan
from spillover.workers.rank.graphs.sizes import decode_buckets
from spillover.workers.rank.metadata import StepMetadata
from spillover.workers.rank.runner import Runner
from spillover.workers.rank.warmup_image import warmup_image
from spillover.workers.setup import Setup

_NUM_TOP = 20
_COSTLIEST = Sampling(max_tokens=1, seed=0, top_p=0.5, min_p=0.1, repetition_penalty=2.0, logprobs=_NUM_TOP, embed=True)


def start_runner(setup: Setup, model: Decoder, device_kv: Tensor, group: TPGroup, is_rehearsal: bool = False) -> Runner:
    """A warm runner, with graphs if they are wanted and possible. `device_kv` ends with a page that no plan names."""
    pool = device_kv, setup.cache_map, setup.kv_heads(group.rank)
    metadata = StepMetadata(setup.limits, setup.context_length, model.kernels, *pool)
    runner = Runner(model, metadata, group, setup.spec.suppressed_token_ids)
    # The start-up check has run all of a CPU's kernels, and they are not specialised by size.
    if setup.device.type == "cuda" or setup.config.torch_compile:
        for num_tokens in (3, 1):
            runner.start(_plan(setup, 1, num_tokens), None)()
    # This comes before the graphs, which would pad these steps. Steps with adapters or images run eagerly at their own
    # sizes, so their kernels must have been compiled for those.
    if is_rehearsal:
        for plan in rehearsal(setup):
            runner.start(plan, None)()
    if setup.config.cuda_graphs and group.can_be_graphed:
        runner.start_graphs()
    if _has_slots(model):
        runner.capture_adapter_graphs()
    return runner


def run_largest_steps(setup: Setup, runner: Runner) -> None:
    for plan in largest_steps(setup):
        runner.start(plan, None)()
    if _has_slots(runner.model):
        chunks = [replace(chunk, adapter_slot=0) for chunk in next(largest_steps(setup)).chunks]
        runner.start(StepPlan(0, chunks), None)()


def largest_steps(setup: Setup) -> Iterator[StepPlan]:
    """The steps that take the most memory: by tokens, by samples, and with an image."""
    limits = setup.limits
    most_tokens = _with_processing(_plan(setup, limits.running_requests, limits.step_tokens))
    for chunk in most_tokens.chunks:
        chunk.scoring = Scoring(0, chunk.tokens, _NUM_TOP)
    yield most_tokens
    # MLA's absorbed form takes the most memory, and runs on every token up to the step's last decode. With the decodes
    # at the end, it runs on the whole step.
    if setup.spec.architecture.latent:
        yield StepPlan(0, _plan(setup, limits.running_requests, limits.step_tokens).chunks[::-1])
    if limits.draft_tokens:
        yield _with_processing(_drafted_plan(setup))
    if (image_format := setup.spec.image_format) is not None:
        with_image = _plan(setup, 1, limits.step_tokens)
        with_image.chunks[0].images = [warmup_image(image_format, setup.context_length)]
        yield from (with_image, with_image)  # Twice, so that the peak counts what the encoder keeps between steps.


def rehearsal(setup: Setup) -> Iterator[StepPlan]:
    """The largest steps, then each size that kernels may be specialised for. Sizes descend, so memory is reused."""
    yield from largest_steps(setup)
    for power in reversed(range(2, setup.limits.step_tokens.bit_length())):
        yield _plan(setup, 1, 2**power)
        yield _plan(setup, 2, 2**power - 1)
    for size in reversed(decode_buckets(setup.limits)):
        yield _plan(setup, size, size)


def _plan(setup: Setup, num_rows: int, num_tokens: int) -> StepPlan:
    """A plan of decodes, followed by the fewest prefills that hold the remaining tokens, within the limits."""
    num_tokens = min(num_tokens, setup.limits.step_tokens)
    chunks = []
    for row in reversed(range(min(num_rows, num_tokens, setup.limits.running_requests))):
        length = min(num_tokens - row, setup.context_length)
        chunks.append(Chunk(row, 0, [0] * length, 0, [0] * -(-length // setup.kv_shape.page_size), _COSTLIEST))
        num_tokens -= length
    return StepPlan(0, chunks[::-1])


def _drafted_plan(setup: Setup) -> StepPlan:
    """Decodes whose drafts bring the step to the most samples. As few requests as can be have the longest drafts."""
    longest = min(1 + setup.limits.draft_tokens, setup.context_length)
    chunks = []
    for row, start in zip(
        range(setup.limits.running_requests), range(0, setup.limits.max_samples, longest), strict=False
    ):
        length = min(longest, setup.limits.max_samples - start)
        pages = [0] * -(-length // setup.kv_shape.page_size)
        chunks.append(Chunk(row, 0, [0], 0, pages, _COSTLIEST, draft=[0] * (length - 1)))
    return StepPlan(0, chunks)


def _with_processing(plan: StepPlan) -> StepPlan:
    for chunk in plan.chunks:
        chunk.processing = LogitsProcessing(RowSetup([0], [0], {0: 1.0}), is_biased=True, avoided=[0])
    return plan


def _has_slots(model: Decoder) -> bool:
    """Whether slots for adapters were reserved at the start. They are still empty."""
    return any(layer.weights is not None for layer in model.adapters.layers)
