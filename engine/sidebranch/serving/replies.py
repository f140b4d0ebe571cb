"""Builds the HTTP reply of each API (sidebranch's, OpenRLHF's and vLLM's) from an engine's scores."""

import math
import time
from dataclasses import asdict
from itertools import islice
from typing import Any
from uuid import uuid4

from sidebranch.data.tasks import ranking
from sidebranch.errors import InputError
from sidebranch.rewards.results import MOST_CAUSES, TRUNCATED, UNSCORED, Explanation, sigmoid
from sidebranch.rewards.traits import RewardInfo
from sidebranch.rewards.wire import write_row
from sidebranch.serving import messages
from sidebranch.serving.bodies import Reply
from sidebranch.serving.calls import list_documents
from sidebranch.serving.engines import Answer


def score_reply(body: messages.ScoreRequest, info: RewardInfo, answer: Answer) -> Reply:
    evaluation = answer.evaluation
    explanations = (_explained(evaluation.explanation(index)) for index in range(len(evaluation.scores)))
    turn_scores = ([_or_null(turn.score) for turn in result.turns] for result in evaluation.results)
    warnings = [text for text, notice in evaluation.warnings.items() if notice.name != TRUNCATED]
    return Reply(
        {
            "scores": list(map(_or_null, _scores(answer))),
            **({"turn_scores": turn_scores} if body.turns else {}),
            "parts": {name: list(map(_or_null, values)) for name, values in _parts(answer).items()},
            **({"explanations": explanations} if body.explain else {}),
            "truncated": evaluation.counted(TRUNCATED),
            "unscored": evaluation.counted(UNSCORED),
            "warnings": [*map(evaluation.with_first_turn, warnings), *islice(evaluation.causes.values(), MOST_CAUSES)],
            **({} if body.rows is None else {"rows": map(write_row, evaluation.results)}),
            "usage": asdict(answer.stats),
            "fingerprint": info.fingerprint,
        }
    )


def openrlhf_reply(body: messages.OpenRlhfRequest, info: RewardInfo, answer: Answer) -> Reply:
    evaluation = answer.evaluation
    scores = _scores(answer)
    logs = evaluation.every_parts_mean | evaluation.shares(info.counts)
    return Reply({"rewards": scores, "scores": scores, "extra_logs": logs})


def classify_reply(body: messages.PoolingRequest, info: RewardInfo, answer: Answer) -> Reply:
    scores = enumerate(_scores(answer, body.wants_sigmoid(default=True)))
    data = [{"index": index, "label": None, "probs": [score], "num_classes": 1} for index, score in scores]
    return _like_vllm(info, answer, data=data)


def pooling_reply(body: messages.PoolingRequest, info: RewardInfo, answer: Answer) -> Reply:
    scores = enumerate(_scores(answer, body.wants_sigmoid(default=True)))
    return _like_vllm(info, answer, data=[{"index": at, "object": "pooling", "data": [score]} for at, score in scores])


def pairs_reply(body: messages.PairsRequest, info: RewardInfo, answer: Answer) -> Reply:
    scores = enumerate(_scores(answer, body.wants_sigmoid(default=True)))
    return _like_vllm(info, answer, data=[{"index": at, "object": "score", "score": score} for at, score in scores])


def rerank_reply(body: messages.RerankRequest, info: RewardInfo, answer: Answer) -> Reply:
    """Orders the documents by raw score, since the sigmoid can round different scores to 1."""
    scores = _scores(answer, body.wants_sigmoid(default=False))
    documents = list_documents(body.documents)
    results = (
        {"index": index, "relevance_score": scores[index]}
        | ({} if body.return_documents is False else {"document": {"text": documents[index][0]["content"]}})
        for index in ranking(_scores(answer))[: body.top_n or None]
    )
    return _like_vllm(info, answer, results=results)


def _like_vllm(info: RewardInfo, answer: Answer, **fields: Any) -> Reply:
    tokens = answer.stats.input_tokens
    head = {"id": uuid4().hex, "object": "list", "created": int(time.time())}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
    return Reply({**head, "model": info.name, **fields, "usage": usage})


def _scores(answer: Answer, activate: bool = False) -> list[float]:
    if activate and answer.evaluation.parts:  # vLLM would give a softmax over the labels.
        raise InputError("this reward's score has parts, so it has no one probability; send use_activation: false")
    scores = answer.evaluation.scores.astype(float)
    return list(map(float, sigmoid(scores) if activate else scores))


def _parts(answer: Answer) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in answer.evaluation.parts.items()}


def _explained(explanation: Explanation) -> dict[str, Any]:
    parts = {name: _or_null(value) for name, value in explanation.parts.items()}
    return vars(explanation) | {"score": _or_null(explanation.score), "parts": parts}


def _or_null(score: float) -> float | None:
    """Converts NaN, which marks a missing value, to null, since JSON has no NaN."""
    return None if math.isnan(score) else score
