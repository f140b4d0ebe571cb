"""The server's HTTP routes, and the statuses of its errors."""

import time
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException

from sidebranch.api.several import UNNAMED
from sidebranch.errors import InputError, ModelError, ResponseError
from sidebranch.rewards.wire import TooManyValuesError
from sidebranch.serving import calls, decisions, messages, replies
from sidebranch.serving.bodies import OUR_ROUTE, Reply, ThreadedRoute, in_thread, refusal
from sidebranch.serving.engines import Engines, UnavailableError
from sidebranch.serving.gate import Gate, Limits
from sidebranch.serving.metrics import ByReward, Metrics, RequestMetrics, render
from sidebranch.serving.queue import Queue
from sidebranch.serving.teacher.routes import TEACHER_ROUTES, teacher_routes

_STATUSES: dict[type[Exception], int] = {
    ModelError: 500,
    InputError: 400,
    TooManyValuesError: 413,
    UnavailableError: 503,
}


def make_app(rewards: Mapping[str, Engines], limits: Limits) -> FastAPI:
    """Serves one unnamed reward at the top, or each named one under /NAME."""
    metrics = {name: Metrics(engines) for name, engines in rewards.items()}
    apps = {name: _reward_app(engines, limits, metrics[name]) for name, engines in rewards.items()}
    routes = next(iter(apps.values())).openapi()["paths"]
    counted: dict[str, RequestMetrics] = {UNNAMED: RequestMetrics(), **metrics}
    if UNNAMED in rewards:
        app = apps[UNNAMED]
        picking = set()
    else:
        app = _directory_app(apps)
        _add_status_routes(app, rewards, limits, ByReward(counted))
        picking = {route for route, methods in routes.items() if "post" in methods}.difference(TEACHER_ROUTES)
    app.add_middleware(Gate, limits=limits, metrics=counted, routes=set(routes), picking=picking)
    return app


def _new_app(description: str = "") -> FastAPI:
    errors: Any = {status: {"model": messages.ErrorReply} for status in ("4XX", "5XX")}
    app = FastAPI(
        title="sidebranch", description=description, version=version("sidebranch"), responses=errors, redoc_url=None
    )
    for kind in (*_STATUSES, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


def _directory_app(apps: Mapping[str, FastAPI]) -> FastAPI:
    names = ", ".join(apps)
    app = _new_app(f"Each reward's routes are under /NAME, and described at /NAME/docs. The names are {names}.")
    for name, own in apps.items():
        app.mount(f"/{name}", own)

    @app.exception_handler(404)
    async def not_found(request: Request, error: Exception) -> Reply:
        return refusal(404, f"no such route; each reward's routes are under /NAME, and the names are {names}")

    return app


def _reward_app(engines: Engines, limits: Limits, metrics: Metrics) -> FastAPI:
    app = _new_app()
    info = engines.info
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
    _add_status_routes(app, {UNNAMED: engines}, limits, metrics.registry)
    return app


def _add_status_routes(app: FastAPI, rewards: Mapping[str, Engines], limits: Limits, metrics: Collector) -> None:
    created = int(time.time())

    @app.get("/v1/models")
    async def models() -> messages.ModelsReply:
        common: dict[str, Any] = {"created": created, "max_body": limits.max_body, "max_queue": limits.max_queue}
        served = [
            messages.ServedModel(
                id=engines.info.name,
                reward=engines.info,
                path=name and f"/{name}",
                max_model_len=engines.info.max_model_len,
                **common,
            )
            for name, engines in rewards.items()
        ]
        return messages.ModelsReply(data=served)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers 503 if a reward's engine has died."""
        for name, engines in rewards.items():
            try:
                await engines.check()
            except UnavailableError as error:
                raise UnavailableError(f"{name}: {error}" if name else str(error)) from None
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(render(metrics), media_type=CONTENT_TYPE_LATEST)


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
