"""The route that `spillover verify` calls, which runs a probe on one replica.

The server makes up the prompt and runs it under a reserved tenant, so the route cannot read or move a user's pages.
A probe bypasses the router, so it appears in no request metric or trace.
"""

import random
from functools import partial
from typing import Literal

from fastapi import Response
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from spillover.cluster.api.admin.guard import admin_routes
from spillover.cluster.api.http.replies import json_response
from spillover.cluster.api.service import Service
from spillover.cluster.inputs.body import Body
from spillover.cluster.inputs.params import SamplingParams
from spillover.cluster.inputs.preprocessor import RequestInput, RequestOptions
from spillover.errors import RequestError
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import MAX_PRIORITY, Probe

_TENANT = "spillover verify"
_TIMEOUT_S = 300.0


class ProbeRequest(Body):
    salt: str
    seed: int = Field(description="Seeds the prompt's random tokens. A longer prompt starts with a shorter one.")
    prefix_pages: int = Field(ge=0, description="The prompt's first pages. Only these can come from the cache.")
    scored_tokens: int = Field(ge=1, description="How many tokens to score, after the prefix.")
    leave_in: Literal["device", "host", "storage", "none"] = Field(
        default="none", description="The fastest tier in which the salt's pages are left."
    )


class ProbeReply(Struct):
    """For each page of the prefix that is on the device, `digests` has one digest from each rank.

    `checkpoint_digests` has the same for the windows and states at the prefix's end, if they are all on the device.
    """

    cached: CachedTokens
    logprobs: list[float]
    digests: list[list[str]]
    checkpoint_digests: list[list[str]]
    seconds: float
    preempted: bool


class VerifyApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = admin_routes(service.control.say)
        self.routes.post("/replicas/{replica_id}/probe")(self.probe)

    async def probe(self, replica_id: int, body: ProbeRequest) -> Response:
        """Scores a random prompt, and moves its pages to `leave_in`. It waits for the store under any policy."""
        info = self._service.info
        link = self._service.router.replicas.links.get(replica_id)
        if link is None or link.state != "ready":
            raise RequestError(f"replica {replica_id} is not ready, or does not exist")
        first_scored = body.prefix_pages * info.page_size + 1  # A token is scored by computing the one before it.
        if (num_tokens := first_scored + body.scored_tokens) > info.context_length:
            raise RequestError(f"the probe does not fit the context length of {info.context_length} tokens")

        prompt = await self._service.run(
            lambda: random.Random(body.seed).choices(range(info.vocab_size), k=num_tokens), num_tokens
        )
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprobs_from=first_scored)
        options = RequestOptions(tenant=_TENANT, cache_salt=body.salt, priority=MAX_PRIORITY)
        request = RequestInput(prompt, params, options, use_model_defaults=False)
        prepare = partial(self._service.preprocessor.prepare, [request], info)
        command = replace((await self._service.run(prepare, num_tokens))[0].command, is_check=True)
        tier = None if body.leave_in == "none" else body.leave_in
        reply = await link.ask(lambda call_id: Probe(call_id, replace(command, request_id=call_id), tier), _TIMEOUT_S)
        probed = reply.probed
        assert probed is not None
        digests = _in_hex(probed.digests), _in_hex(probed.checkpoint_digests)
        return json_response(ProbeReply(probed.cached, probed.logprobs, *digests, probed.seconds, probed.was_preempted))


def _in_hex(digests: list[list[int]]) -> list[list[str]]:
    return [sorted(f"{digest:016x}" for digest in page) for page in digests]
