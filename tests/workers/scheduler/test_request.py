import pytest

from spillover.clock import Clock
from spillover.workers.messages import Generate, Sampling
from spillover.workers.phases import Stopwatch
from spillover.workers.scheduler.request import Request
from tests.logprobs import packed

pytestmark = pytest.mark.quick

PROMPT = list(range(100, 112))


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("num_cached", [0, 3, 8])
def test_a_preempted_request_scores_each_token_once_however_much_the_cache_has_kept(first, num_cached):
    sampling = Sampling(max_tokens=1, seed=0, prompt_logprobs=0, prompt_logprobs_from=first)
    request = Request(Generate(request_id="r", prompt=PROMPT, sampling=sampling), frozenset(), 0, Stopwatch(Clock()))
    scored = []
    for start, end in [(0, 8), *((start, min(start + 2, 12)) for start in range(num_cached, 12, 2))]:
        if scoring := request.scoring(start, end):
            assert scoring.targets[0] == PROMPT[start + scoring.offset + 1]
            scored += scoring.targets
            request.prompt_logprobs += [packed(0.0)] * len(scoring.targets)
    assert scored == PROMPT[max(1, first) :]
