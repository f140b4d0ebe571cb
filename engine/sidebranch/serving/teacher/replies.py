"""Writes vLLM's and SGLang's replies, in pieces. No token is generated, so each text and list of new ids is empty."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any
from uuid import uuid4

from sidebranch.planning.request import Ints
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.serving.teacher.rows import sglang_rows, sglang_top_rows, vllm_rows, write_rows

_Json = Iterator[bytes]


def completion_reply(model: str, call: LogProbCall, results: list[LogProbs]) -> _Json:
    choices = (
        _object(_choice(index) | {"text": ""}, prompt_logprobs=_prompt_logprobs(sequence, result))
        for index, (sequence, result) in enumerate(zip(call.sequences, results, strict=True))
    )
    head = {"id": f"cmpl-{uuid4().hex}", "object": "text_completion"}
    return _object(head | _vllm_fields(model, call), choices=_list(choices))


def tokens_reply(model: str, call: LogProbCall, results: list[LogProbs]) -> _Json:
    head = {"request_id": uuid4().hex, "output_mode": "tokens", "choices": [_choice(0) | {"token_ids": []}]}
    return _object(head | _vllm_fields(model, call), prompt_logprobs=_prompt_logprobs(call.sequences[0], results[0]))


def sglang_reply(is_batch: bool, call: LogProbCall, results: list[LogProbs]) -> _Json:
    outputs = map(_sglang_output, call.sequences, call.starts, results)
    return _list(outputs) if is_batch else next(outputs)


def _choice(index: int) -> dict[str, Any]:
    return {"index": index, "logprobs": None, "finish_reason": "length"}


def _vllm_fields(model: str, call: LogProbCall) -> dict[str, Any]:
    tokens = sum(map(len, call.sequences))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
    return {"created": int(time.time()), "model": model, "usage": usage}


def _prompt_logprobs(sequence: Ints, result: LogProbs) -> _Json:
    return _rows(None, write_rows(vllm_rows, sequence[1:], result))


def _sglang_output(sequence: Ints, start: int, result: LogProbs) -> _Json:
    ids = sequence[start:]
    meta: dict[str, Any] = {"id": uuid4().hex, "finish_reason": {"type": "length", "length": 0}}
    meta |= {"prompt_tokens": len(sequence), "completion_tokens": 0, "output_token_logprobs": []}
    first = [None, int(sequence[start - 1]), None]
    rows = {"input_token_logprobs": _rows(first, write_rows(sglang_rows, ids, result))}
    if result.top_ids.shape[1]:
        meta["output_top_logprobs"] = []
        rows["input_top_logprobs"] = _rows(None, write_rows(sglang_top_rows, ids, result))
    return _object({"text": "", "output_ids": []}, meta_info=_object(meta, **rows))


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _rows(first: object, others: _Json) -> _Json:
    return chain([b"[" + _encode(first)], others, [b"]"])


def _object(fields: dict[str, Any], **written: _Json) -> _Json:
    yield _encode(fields).removesuffix(b"}")
    for name, pieces in written.items():
        yield b"," + _encode(name) + b":"
        yield from pieces
    yield b"}"


def _list(items: Iterable[_Json]) -> _Json:
    yield b"["
    for index, pieces in enumerate(items):
        yield b"," if index else b""
        yield from pieces
    yield b"]"
