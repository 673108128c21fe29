"""Between the protocol's messages and `Generation`'s terms. Ranges are `Generation`'s to check."""

from collections.abc import Iterable

from spillover.cluster.grpc.v1 import inference_pb2 as pb
from spillover.cluster.inputs.generation import MAX_BIASED_TOKENS, MAX_STOP_TOKEN_IDS, Delta, Generation, SamplingParams
from spillover.errors import RequestError
from spillover.workers.logprobs import Logprobs
from spillover.workers.messages import FinishReason

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH, "abort": pb.FINISH_REASON_ABORT}


def sampling_params(message: pb.SamplingParams) -> SamplingParams:
    """The fields have the same names on both sides, and one that is not set takes its default."""
    fields = {field.name: value for field, value in message.ListFields()}
    # A packed list can have millions of ids, which would take far more room as objects.
    if (num_ids := len(message.stop_token_ids)) > MAX_STOP_TOKEN_IDS:
        raise RequestError(f"stop_token_ids has {num_ids} ids; the limit is {MAX_STOP_TOKEN_IDS}")
    if (num_biases := len(message.logit_bias)) > MAX_BIASED_TOKENS:
        raise RequestError(f"logit_bias has {num_biases} tokens; the limit is {MAX_BIASED_TOKENS}")
    for name in fields.keys() & {"stop", "stop_token_ids"}:
        fields[name] = list(fields[name])
    if "logit_bias" in fields:
        fields["logit_bias"] = dict(message.logit_bias)
    if "choice" in fields:
        fields["choice"] = list(message.choice.options)
    return SamplingParams(**fields)


def messages(chat: pb.Chat) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in chat.messages]


def generate_response(index: int, generation: Generation, deltas: list[Delta], is_first: bool) -> bytes:
    """A serialized `GenerateResponse`. Joined messages are read as one, so prompt scores are serialized one by one."""
    command = generation.command
    scored = [(delta.token, delta.logprobs) for delta in deltas if delta.token is not None]
    response = pb.GenerateResponse(
        index=index, text="".join(delta.text for delta in deltas), token_ids=[token for token, _ in scored]
    )
    if command.sampling.logprobs is not None:
        response.logprobs.extend(_logprobs(scored))
    if reason := deltas[-1].finish_reason:
        response.finish.CopyFrom(_finish(generation, reason))
    parts = [response.SerializeToString()]
    if is_first and generation.prompt_logprobs:
        listed = command.prompt[command.sampling.prompt_logprobs_from :]
        scores = _logprobs(zip(listed, generation.prompt_logprobs, strict=True))
        parts += (pb.GenerateResponse(prompt_logprobs=[each]).SerializeToString() for each in scores)
    return b"".join(parts)


def embed_response(generations: Iterable[Generation]) -> bytes:
    """Serialized an embedding at a time, which lets other threads run. Messages that are joined are read as one."""
    embeddings = (pb.Embedding(values=each.embedding, usage=_usage(each)) for each in generations)
    return b"".join(pb.EmbedResponse(embeddings=[each]).SerializeToString() for each in embeddings)


def _logprobs(scored: Iterable[tuple[int, Logprobs | None]]) -> Iterable[pb.TokenLogprobs]:
    for token, logprobs in scored:
        if logprobs is None:
            yield pb.TokenLogprobs(token_id=token)
        else:
            top = [pb.Candidate(token_id=other, logprob=logprob) for other, logprob in logprobs.top]
            yield pb.TokenLogprobs(token_id=token, logprob=logprobs.chosen, top=top)


def _finish(generation: Generation, reason: FinishReason) -> pb.Finish:
    finish = pb.Finish(reason=_FINISH_REASONS[reason], usage=_usage(generation))
    match generation.matched_stop:
        case str(text):
            finish.stop_text = text
        case int(token):
            finish.stop_token_id = token
    return finish


def _usage(generation: Generation) -> pb.Usage:
    cached = generation.cached
    return pb.Usage(
        prompt_tokens=generation.prompt_tokens,
        completion_tokens=generation.completion_tokens,
        cached_tokens=pb.CachedTokens(device=cached.device, host=cached.host, storage=cached.storage),
    )
