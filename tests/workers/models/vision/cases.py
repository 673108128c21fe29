"""The chats and checks that the tests of vision models share, on a CPU and on a GPU."""

from spillover.workers.models.vision.tower import Tower
from tests.engines import PAGE, assert_clean, greedy, tiers
from tests.pictures import picture, user_turn
from tests.vision_models import PLACEHOLDER_ID

# The first is wide and the second tall, and neither is a whole number of Qwen2.5-VL's windows.
WIDE, TALL, SPECK = picture(61, 36, seed=1), picture(31, 170, seed=2), picture(3, 2, seed=3)
CHAT = [
    user_turn("Compare", WIDE, SPECK, "please."),
    {"role": "assistant", "content": "One is small."},
    user_turn(TALL, "And this?"),
]
BATCH = [
    [user_turn("No picture here.")],
    [user_turn(SPECK, SPECK, "Twice?")],
    [user_turn("A longer question, which has no picture either.")],
    [user_turn("Last:", TALL)],
]


def placeholders(reference, chat):
    """Their positions in the prompt."""
    return [index for index, token in enumerate(reference.tokens(chat)) if token == PLACEHOLDER_ID]


def ask(engine, reference, chat, max_tokens=6, **fields):
    """Checks the answer against transformers, and returns the tokens cached by tier, leaving out tiers with none."""
    completion = engine.chat(chat, greedy(max_tokens), **fields)
    assert completion.prompt_tokens == len(reference.tokens(chat))
    reference.assert_same(chat, completion)
    return tiers(completion)


def assert_every_tier_is_same(engine, reference, chat=CHAT, **fields):
    length = len(reference.tokens(chat))
    reusable = (length - 1) // PAGE * PAGE if engine.info.layout.bounded else length - 1  # Checkpoints end a page.
    assert ask(engine, reference, chat, **fields) == {}
    assert ask(engine, reference, chat, **fields) == {"device": reusable}
    engine.flush_cache("device")
    assert ask(engine, reference, chat, **fields) == {"host": reusable}
    engine.flush_cache("all")
    stored = max(length // PAGE * PAGE, placeholders(reference, chat)[-1] + 1)  # A page, or else the last image, ends.
    assert ask(engine, reference, chat, **fields) == {"storage": min(reusable, stored)}
    assert_clean(engine)


def assert_batch_is_same(engine, reference, chats=BATCH, max_tokens=6):
    for chat, completion in zip(chats, engine.chat_batch(chats, greedy(max_tokens)), strict=True):
        reference.assert_same(chat, completion)


def record_calls(monkeypatch, owner=Tower, name="__call__"):
    """A list that gains the arguments of each call on rank 0. By default, that is each tile that is encoded."""
    calls, real = [], getattr(owner, name)

    def recording(*args):
        calls.append(args)
        return real(*args)

    monkeypatch.setattr(owner, name, recording)
    return calls
