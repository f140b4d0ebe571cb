"""The routes that give log-probabilities: our client's, and those that TRL, prime-rl and slime call on a teacher."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from sidebranch.errors import InputError
from sidebranch.rewards.log_prob_wire import ARROW_STREAM, LOG_PROBS_ROUTE, write_stream
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.rewards.traits import RewardInfo
from sidebranch.serving.bodies import ThreadedRoute, check_count
from sidebranch.serving.engines import LogProbAnswer
from sidebranch.serving.gate import Limits
from sidebranch.serving.queue import Queue
from sidebranch.serving.streaming import Streamed
from sidebranch.serving.teacher import replies, requests

_COMPLETIONS = "/v1/completions"
_TOKENS = "/inference/v1/generate"
_SGLANG = "/generate"
# Clients of these routes fill in `model` by themselves or not at all, so only the path can pick one of several rewards.
TEACHER_ROUTES = (_COMPLETIONS, _TOKENS, _SGLANG)
_LOG = logging.getLogger("sidebranch")


async def _open_until_sent() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


_UntilSent = Annotated[ExitStack, Depends(_open_until_sent, scope="request")]


def teacher_routes(info: RewardInfo, queue: Queue, limits: Limits) -> APIRouter:
    router = APIRouter(route_class=ThreadedRoute)
    binary: Any = {200: {"content": {ARROW_STREAM: {}}}}

    async def answer(route: str, body: requests.IdsRequest, held: ExitStack) -> tuple[LogProbCall, LogProbAnswer]:
        if not info.gives_log_probs:
            remedy = "serve a language model with --reference none, or with its reference"
            raise InputError(f"only an implicit reward gives log-probabilities; {remedy}")
        check_count(body.count(), limits.max_queue)
        return await queue.log_probs(route, body.count(), body.values(), body.make_call, held)

    @cache
    def warn_of_temperature() -> None:
        _LOG.warning(
            "warning: as in vLLM and SGLang, a request's temperature does not apply to the given tokens' "
            "log-probabilities; log_probs does apply it (this is logged once)"
        )

    async def teach(body: requests.TeacherRequest, held: ExitStack) -> tuple[LogProbCall, list[LogProbs]]:
        call, found = await answer("", body, held)
        if body.sampling.temperature not in (None, 0, 1):
            warn_of_temperature()
        return call, found.results

    @router.post(LOG_PROBS_ROUTE, response_class=Response, responses=binary)
    async def log_probs(body: requests.LogProbsRequest, held: _UntilSent) -> Response:
        """Serves `log_probs`, as an Arrow IPC stream with a record batch for each response."""
        _, found = await answer(LOG_PROBS_ROUTE, body, held)
        return Streamed(write_stream(found.results, info.fingerprint, found.stats), ARROW_STREAM)

    @router.post(_COMPLETIONS)
    async def completions(body: requests.CompletionRequest, held: _UntilSent) -> Response:
        """Serves `prompt_logprobs` of vLLM's completion API."""
        return Streamed(replies.completion_reply(info.name, *await teach(body, held)))

    @router.post(_TOKENS)
    async def tokens(body: requests.TokensRequest, held: _UntilSent) -> Response:
        """Serves `prompt_logprobs` of vLLM's token API."""
        return Streamed(replies.tokens_reply(info.name, *await teach(body, held)))

    @router.post(_SGLANG)
    async def generate(body: requests.SglangRequest, held: _UntilSent) -> Response:
        """Serves `input_token_logprobs` and `input_top_logprobs` of SGLang's native API."""
        return Streamed(replies.sglang_reply(body.is_batch, *await teach(body, held)))

    return router
