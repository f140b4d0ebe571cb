"""The server's HTTP routes, and the statuses of its errors."""

import time
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from sidebranch.errors import InputError, ModelError, ResponseError
from sidebranch.rewards.wire import TooManyValuesError
from sidebranch.serving import calls, decisions, messages, replies
from sidebranch.serving.bodies import OUR_ROUTE, Reply, ThreadedRoute, in_thread, refusal
from sidebranch.serving.engines import Engines, UnavailableError
from sidebranch.serving.gate import Gate, Limits
from sidebranch.serving.metrics import Metrics
from sidebranch.serving.queue import Queue
from sidebranch.serving.teacher.routes import teacher_routes

_STATUSES: dict[type[Exception], int] = {
    ModelError: 500,
    InputError: 400,
    TooManyValuesError: 413,
    UnavailableError: 503,
}


def make_app(engines: Engines, limits: Limits) -> FastAPI:
    errors: Any = {status: {"model": messages.ErrorReply} for status in ("4XX", "5XX")}
    app = FastAPI(title="sidebranch", version=version("sidebranch"), responses=errors, redoc_url=None)
    info = engines.info
    metrics = Metrics(engines)
    created = int(time.time())
    queue = Queue(engines, limits, metrics)
    app.router.route_class = ThreadedRoute
    app.state.limits = limits
    app.state.has_served_openrlhf = False

    @app.post(OUR_ROUTE, response_model=messages.ScoreReply | messages.PairsReply)
    async def score(body: messages.ScoreRequest) -> Reply:
        """Scores `responses`, as `score`, `score_turns` and `explain` do. A body with vLLM's texts goes to /score."""
        if body.responses is None and body.has_texts:
            return await score_pairs(body)
        make_call = partial(calls.score_call, limits=limits)
        return await queue.answer(body, body.responses, make_call, replies.score_reply, OUR_ROUTE, bool(body.turns))

    @app.post("/score", response_model=messages.PairsReply)
    async def score_pairs(body: messages.PairsRequest) -> Reply:
        """Serves vLLM's score API. A query is a prompt, and a document a response."""
        return await queue.answer(body, body.find_texts()[1], calls.pairs_call, replies.pairs_reply)

    @app.post("/get_reward", response_model=messages.OpenRlhfReply)
    async def get_reward(body: messages.OpenRlhfRequest) -> Reply:
        """Serves OpenRLHF's remote reward. `extra_logs` has the mean of each part, and the share of unscored rows."""
        make_call = partial(calls.openrlhf_call, has_served=app.state.has_served_openrlhf)
        reply = await queue.answer(body, body.query, make_call, replies.openrlhf_reply)
        app.state.has_served_openrlhf |= bool(body.query)
        return reply

    @app.post("/classify", response_model=messages.ClassifyReply)
    async def classify(body: messages.PoolingRequest) -> Reply:
        """Serves vLLM's classification API, with one class."""
        return await queue.answer(body, body.input, calls.pooling_call, replies.classify_reply)

    @app.post("/pooling", response_model=messages.PoolingReply)
    async def pooling(body: messages.PoolingRequest) -> Reply:
        """Serves vLLM's pooling API, with one value for each text."""
        return await queue.answer(body, body.input, calls.pooling_call, replies.pooling_reply)

    @app.post("/rerank", response_model=messages.RerankReply)
    @app.post("/v2/rerank", response_model=messages.RerankReply)
    @app.post("/v1/rerank", response_model=messages.RerankReply)
    async def rerank(body: messages.RerankRequest) -> Reply:
        """Reranks as Cohere, Jina and vLLM do. The query is the prompt, and each document a response."""
        return await queue.answer(body, body.documents, calls.rerank_call, replies.rerank_reply)

    @app.post("/v1/systemone", response_model=decisions.DecisionReply)
    async def systemone(body: decisions.DecisionRequest) -> Reply:
        """Has a judge answer typed questions about one text, as vLLM and SGLang do."""
        answer = await queue.decide(body.count(), body.make_call)
        return await in_thread(decisions.decision_reply, body, info, answer)

    app.include_router(teacher_routes(info, queue, limits))

    @app.get("/v1/models")
    async def models() -> messages.ModelsReply:
        sizes: dict[str, Any] = {"max_body": limits.max_body, "max_queue": limits.max_queue}
        return messages.ModelsReply(data=[messages.ServedModel(id=info.name, created=created, reward=info, **sizes)])

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers 503 if the engine has died."""
        await engines.check()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (*_STATUSES, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, limits=limits, metrics=metrics, paths=set(app.openapi()["paths"]))
    return app


async def _refuse(request: Request, error: Exception) -> Reply:
    if isinstance(error, HTTPException):
        cause = f": {error.__cause__}" if error.__cause__ else ""
        return refusal(error.status_code, error.detail + cause, headers=error.headers)
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):
            return refusal(415, "the body must be JSON, sent with Content-Type: application/json")
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return refusal(400, f"the body is not JSON: {first['ctx']['error']}, at character {first['loc'][1]}")
        return refusal(400, f"{'.'.join(map(str, first['loc'][1:])) or 'the body'}: {first['msg']}")
    status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    return refusal(status, str(error), error.index if isinstance(error, ResponseError) else None)
