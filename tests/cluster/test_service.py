"""The service and its answers, with no replica: the router here is a stand-in that the test feeds."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from spillover.cluster import samples
from spillover.cluster.answer import Answer
from spillover.cluster.api.events import event_response
from spillover.cluster.chat import Conversation
from spillover.cluster.config import ServerConfig
from spillover.cluster.generation import Delta, SamplingParams
from spillover.cluster.service import Service
from spillover.cluster.stream import Stream
from spillover.errors import ReplicaError, RequestError
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Logprobs

MORE, LAST = Delta("a", 1), Delta("b", 2, finish_reason="stop")


class Router:
    def __init__(self):
        self.cancelled = set()

    def submit(self, generations):
        return list(map(Stream, generations))

    def cancel(self, stream, reason):
        if stream not in self.cancelled:
            self.cancelled.add(stream)
            stream.fail(RequestError(reason))


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 120))


async def started(model):
    service = Service(ServerConfig(replica=ReplicaConfig(model=str(model)), served_model_name="tiny"), Router(), None)
    await service.read_model()
    service.start(SimpleNamespace(context_length=1 << 20, vocab_size=259))
    return service


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_an_answer_begins_with_any_stream_and_keeps_each_ones_order():
    async def scenario():
        answer = Answer(Router(), "ab", None)
        first, second = answer.streams
        second.put(MORE)
        await answer.begun()
        for stream, delta in (first, LAST), (second, MORE), (second, LAST):
            stream.put(delta)
        assert await answer.whole() == [[LAST], [MORE, MORE, LAST]]

    run(scenario)


def test_one_failure_reaches_the_reader_and_cancels_the_rest():
    async def scenario():
        router = Router()
        answer = Answer(router, "abc", None)
        answer.streams[0].put(MORE)
        reading = asyncio.create_task(answer.whole())
        await settle()
        answer.streams[1].fail(ReplicaError("it died"))
        with pytest.raises(ReplicaError, match="it died"):
            await reading
        assert router.cancelled >= {answer.streams[0], answer.streams[2]}

    run(scenario)


def test_what_is_not_read_stays_in_the_streams_and_leaving_ends_every_task():
    async def scenario():
        tasks, left = asyncio.all_tasks(), asyncio.Event()
        answer = Answer(Router(), "ab", left.wait)
        for _ in range(50):
            answer.streams[0].put(MORE)
            await settle()
        assert len(answer.streams[0].unread) > 40
        left.set()
        await settle()
        assert asyncio.all_tasks() == tasks

    run(scenario)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_event_loop_goes_on_while_a_huge_prompt_is_tokenized(tiny, is_chat):
    """The loop gets a turn during the native call only if that is on a thread, and has let go of the GIL."""

    async def scenario():
        service = await started(tiny)
        text = "word " * 200_000
        conversation = Conversation(messages=[{"role": "user", "content": text}])
        encoding = asyncio.create_task(service.encode_chat(conversation) if is_chat else service.encode(text))
        num_turns = 0
        while not encoding.done():
            await asyncio.sleep(0.001)
            num_turns += 1
        assert len(encoding.result()) >= len(text)
        assert num_turns > 10
        service.close()

    run(scenario)


@pytest.mark.parametrize(("num_values", "is_on_loop"), [(10, True), (100_000, False)])
def test_a_large_schema_is_checked_off_the_event_loop(tiny, monkeypatch, num_values, is_on_loop):
    threads, build = set(), samples.Generation
    monkeypatch.setattr(samples, "Generation", lambda *args: threads.add(threading.current_thread()) or build(*args))

    async def scenario():
        await samples.Samples(await started(tiny), 1).add([1], SamplingParams(json_schema={"enum": [0] * num_values}))
        assert (threads == {threading.current_thread()}) == is_on_loop

    run(scenario)


@pytest.mark.parametrize(("num_scores", "is_on_loop"), [(10, True), (1000, False)])
def test_a_long_prompts_scores_are_streamed_from_off_the_event_loop(tiny, num_scores, is_on_loop):
    async def scenario():
        answer, loop_thread = Answer(Router(), "a", None), threading.current_thread()
        scores = [None, *[Logprobs(0.0, [(1, 0.0)] * 20)] * num_scores]
        answer.streams[0].put(Delta("", 1, finish_reason="length", prompt_logprobs=scores))
        response = await event_response(
            await started(tiny), answer, lambda *_: [threading.current_thread() is loop_thread]
        )
        assert await anext(response.body_iterator) == (b"data: true\n\n" if is_on_loop else b"data: false\n\n")

    run(scenario)


def test_a_constraint_counts_once_for_each_sample(tiny):
    async def scenario():
        call = samples.Samples(await started(tiny), 1, n=128)
        with pytest.raises(RequestError, match="constraint characters over all samples must be at most 67108864"):
            await call.add([1], SamplingParams(regex="a" * 1_000_000))
        assert len(call.generations) == 1

    run(scenario)


def test_a_name_is_forgotten_when_its_client_has_gone(tiny):
    async def scenario():
        service = await started(tiny)
        call = samples.Samples(service, 1, n=2)
        await call.add([1], SamplingParams())
        with call.submit(names=lambda _: ["job"]):
            pass
        assert service.tickets.abort("", "job") == 0

    run(scenario)
