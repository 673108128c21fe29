"""The replica's own check of a request. Callers check first, with better messages.

This one refuses a bad request that slipped through, which could otherwise crash a step and every request in it.
"""

from collections.abc import Collection, Container

from spillover.workers.messages import Generate, ReplicaInfo


def refusal(command: Generate, info: ReplicaInfo, ids_in_use: Container[str]) -> str | None:
    prompt, sampling = command.prompt, command.sampling
    if command.request_id in ids_in_use:
        return "the request id is in use"
    if not prompt or not _are_token_ids(info, prompt, command.output):
        return f"the prompt must be one or more token ids from 0 to {info.vocab_size - 1}"
    if not _are_token_ids(info, command.logit_bias, sampling.stop_token_ids):
        return f"logit_bias and stop_token_ids must be token ids from 0 to {info.vocab_size - 1}"
    if sampling.embed and info.pooling.refusal:
        return info.pooling.refusal
    least = len(command.output) + 1 if command.output else 0
    if not least <= sampling.max_tokens <= info.context_length - len(prompt) + sampling.embed:
        return f"{len(prompt)} + {sampling.max_tokens} tokens do not fit a context of {info.context_length}"
    return None


def _are_token_ids(info: ReplicaInfo, *groups: Collection[int]) -> bool:
    return all(min(ids) >= 0 and max(ids) < info.vocab_size for ids in groups if ids)
