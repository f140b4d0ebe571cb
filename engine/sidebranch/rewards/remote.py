"""The HTTP client for a reward that `sidebranch serve` runs in another process. Nothing here imports torch."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sidebranch.config.keys import RecipeKeys
from sidebranch.config.options import CLIENT_OPTIONS, EVERY_KINDS_OPTIONS, ClientOptions
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.errors import Fault, InputError, ModelError, ResponseError, RowError, located
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call
from sidebranch.rewards.connection import FIRST_RETRIES, Connection, read_api_key
from sidebranch.rewards.given import COMPLETION_IDS, as_json, is_json, pack
from sidebranch.rewards.log_prob_wire import LOG_PROBS_ROUTE, count_values, read_stream, renumbering, select
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.rewards.results import WARNED, Details, Notice, Result
from sidebranch.rewards.splitting import rollout_rows, split_by_count, with_other_ranks
from sidebranch.rewards.structural.blame import diagnose_branches
from sidebranch.rewards.traits import BY_PROMPT, Traits
from sidebranch.rewards.turns import collapse_prefixes, expanded_size
from sidebranch.rewards.wire import (
    MARKS,
    RowsRequest,
    TooManyValuesError,
    check_expansion,
    most_marks,
    parse_body,
    read_row,
)
from sidebranch.rows import Rows
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats

if TYPE_CHECKING:
    from sidebranch.rewards.setup import Setup

# The most responses in one HTTP request, unless more must be scored together, as in a pairwise judge's group.
_MOST_RESPONSES = 256


class RemoteReward(Evaluator):
    """Scores by calling a server. The caches and weights live there, so `clear_cache` and `release` do nothing."""

    class Keys(RecipeKeys):
        options = (*EVERY_KINDS_OPTIONS, *CLIENT_OPTIONS)
        model: Text | None = None

    # Failed responses are sent too, since the server's weighted sum or pairwise judge takes them into account.
    reads_failed_rows = True

    def __init__(self, recipe: Recipe, setup: "Setup | None" = None) -> None:
        options = ClientOptions(**{name: recipe.settings[name] for name in CLIENT_OPTIONS if name in recipe.settings})
        # Name the recipe's file in errors, unless the client was loaded from a bare URL.
        with located(recipe.source) if setup else nullcontext():
            api_key = read_api_key(options.api_key)
        self._connection = Connection(recipe.settings["url"], api_key, options.timeout)
        listing = self._connection.ask("/v1/models", retries=FIRST_RETRIES)
        try:
            paths = [served["path"] for served in listing["data"] if served.get("path")]
            [served] = listing["data"][:1]
            info = served["reward"]
            super().__init__(recipe, setup, info["columns"])
            self.name = info["name"]
            self._served = str(info["fingerprint"])
            self.traits = Traits(**{trait.name: info[trait.name] for trait in fields(Traits)})
            self._max_body = served["max_body"]
            self._max_queue = served["max_queue"]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ModelError(f"{self._connection.url} is not a sidebranch server of this version") from None
        if paths:
            raise InputError(f"{self._connection.url} serves its rewards by name; add one of {', '.join(paths)} to it")
        self.fingerprint = lambda: self._served
        self.files_digest = self._served
        # An explanation that is relative to a prompt's other responses need not keep them in one request, since
        # `_compare_within_groups` recomputes those relative values on the client.
        self._splitting = replace(self.traits, has_relative=False)

    def clear_cache(self) -> None:
        pass

    def release(self, *, weights: bool = False) -> None:
        pass

    def admit(self, call: Call) -> Call:
        """Validates the batch. In distributed training, may first gather each prompt's responses from all ranks.

        That is needed if the server runs a weighted sum that gives a failed response a score below the real scores seen
        so far. The server can guarantee that only among the responses of one request.
        """
        if call.ranks and self.traits.has_moving_floor:
            by_prompt = replace(self.traits, group_by=[*self.traits.group_by, BY_PROMPT])
            gathered = with_other_ranks(call, by_prompt, self.columns)
            return replace(super().admit(replace(gathered, ranks=None)), ranks=call.ranks)
        return super().admit(call)

    def find_unusable(self, call: Call) -> dict[int, RowError]:
        """Returns the errors of rows with invalid column values. In training, those values are sent as null."""
        if call.on_error.is_training:
            return {}
        needed = (cells for name, cells in call.columns.items() if name not in self.traits.optional_columns)
        rows = (pair for cells in needed for pair in zip(call.ids, cells, strict=True))
        return {row: cell for row, cell in rows if isinstance(cell, RowError)}

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        if chunk.templated:
            raise InputError("templated text must go to the server that holds the model")
        chunk, notices = self._without_unsendable(chunk)
        found: dict[int, Result | RowError] = {}
        most = min(self._max_queue, max([_MOST_RESPONSES, *map(len, rollout_rows(chunk))]))
        for piece in split_by_count(chunk, self._splitting, most) if len(chunk) else ():
            for sent, body in self._bodies(piece):
                rows = [body] * len(sent) if isinstance(body, RowError) else self._ask(sent, body, job)
                found |= zip(sent.ids, sent.screen(rows), strict=True)
                job.report_progress(len(found) / len(chunk))
        for result in found.values():
            if notices and isinstance(result, Result):
                result.notices += notices
        results = [found[row] for row in chunk.ids]
        if chunk.explain and self.traits.has_relative:
            _compare_within_groups(chunk, results)
        return results

    def log_probs(self, call: LogProbCall, job: Job) -> list[LogProbs]:
        if not self.traits.gives_log_probs:
            return super().log_probs(call, job)
        results: list[LogProbs] = []
        most = min(self._max_queue, _MOST_RESPONSES)
        for start in range(0, len(call), most):
            for indices, body in self._log_prob_bodies(call, range(len(call))[start : start + most]):
                with renumbering(indices):
                    found, fingerprint, usage = self._connection.ask(LOG_PROBS_ROUTE, body, job=job, read=read_stream)
                self._check_same_reward(fingerprint)
                job.count(usage)
                results += found
        return results

    def _log_prob_bodies(self, call: LogProbCall, indices: Sequence[int]) -> Iterator[tuple[Sequence[int], bytes]]:
        """Yields requests with their responses' indices, halving `indices` until each is within the server's limits."""
        body = self._encode_ids(select(call, indices))
        if isinstance(body, bytes):
            yield indices, body
        elif half := len(indices) // 2:
            yield from self._log_prob_bodies(call, indices[:half])
            yield from self._log_prob_bodies(call, indices[half:])
        else:
            raise ResponseError(indices[0], body)

    def _encode_ids(self, call: LogProbCall) -> bytes | str:
        """Returns the JSON body for `/v1/log_probs`, or a string that says why the call cannot be sent whole."""
        limit = f"but the server's --max-body is {self._max_body:,}"
        tokens = sum(map(len, call.sequences))
        if (values := count_values(tokens, tokens - sum(call.starts), int(call.top_k))) > self._max_body:
            return f"it needs {values:,} values, or top_k + 1 for each token, {limit}"
        pairs = list(zip(call.sequences, call.starts, strict=True))
        prompts = [sequence[:start] for sequence, start in pairs]
        are_equal = all(np.array_equal(prompt, prompts[0]) for prompt in prompts)
        request = {
            "prompt_ids": prompts[0].tolist() if are_equal else [prompt.tolist() for prompt in prompts],
            "response_ids": [sequence[start:].tolist() for sequence, start in pairs],
            "top_k": int(call.top_k),
            "temperature": float(call.temperature),
            "with_reference": call.with_reference,
            "shares_rows": call.shares_rows,
        }
        body = json.dumps(request, separators=(",", ":")).encode()
        if len(body) > self._max_body or sum(map(body.count, MARKS)) > most_marks(self._max_body):
            return f"with its prompt it has {tokens:,} ids in {len(body):,} bytes, {limit}, which allows fewer"
        return body

    def _check_same_reward(self, fingerprint: str) -> None:
        if fingerprint != self._served:
            cause = "now serves a reward with other files or settings; load it again if you want that one's scores"
            raise ModelError(f"{self._connection.url} {cause}")

    def _without_unsendable(self, call: Call) -> tuple[Call, tuple[Notice, ...]]:
        """Drops the dataset columns that JSON cannot hold, such as dates or images, and returns a warning for each."""
        if call.given is None or not self.traits.takes_given:
            return replace(call, given=None), ()
        given = call.given.portable(is_json, self.columns)
        left_out = [name for name in call.given.columns if name not in given.columns]
        texts = [f"JSON cannot hold the column {name!r}, so the server's function lacks it" for name in left_out]
        return replace(call, given=given), tuple(Notice(WARNED, text) for text in texts)

    def _ask(self, call: Call, body: bytes, job: Job) -> list[Result]:
        with renumbering(call.ids):
            reply = self._connection.ask("/v1/score", body, job=job)
        self._check_same_reward(reply["fingerprint"])
        job.count(Stats(*(reply["usage"][key.name] for key in fields(Stats))))
        results = []
        for index, (score, extra) in enumerate(zip(reply["scores"], reply["rows"], strict=True)):
            parts = {name: _or_nan(values[index]) for name, values in reply["parts"].items()}
            details = _read_details(reply["explanations"][index], parts) if call.explain else None
            results.append(result := Result(_or_nan(score), parts, details))
            if extra:
                read_row(extra, result)
        return results

    def _bodies(self, call: Call) -> Iterator[tuple[Call, bytes | RowError]]:
        """Yields sub-batches with their request bodies, halving the batch until each is within the server's size
        limits.

        A single response, or a group that must be scored together, cannot be halved, and may yield an error instead.
        """
        body = self._encode(call, is_packed=False)
        if isinstance(body, bytes):
            yield call, body
        elif len(pieces := split_by_count(call, self._splitting, (len(call) + 1) // 2)) > 1:
            for piece in pieces:
                yield from self._bodies(piece)
        elif call.given and isinstance(packed := self._encode(call), bytes):
            yield call, packed
        elif len(call) > self._max_queue:
            cause = f"it has {len(call):,} responses, but the server's --max-queue is {self._max_queue:,}"
            yield call, RowError(f"its group must go to the server whole, and {cause}", Fault.SETUP)
        else:
            yield self._without_largest(
                call, f"its group must go to the server whole, and {body}" if len(call) > 1 else body
            )

    def _without_largest(self, call: Call, cause: str) -> tuple[Call, bytes | RowError]:
        """Marks the largest responses as failed until the request fits the server's size limits.

        If it would not fit even with every response empty, all responses fail, with an error about the prompt or
        columns.
        """
        responses: list[Any] = call.given.selected(call.given.completions) if call.given else call.exchanges.responses
        if call.given and COMPLETION_IDS in call.given.columns:
            responses = list(zip(responses, call.given.selected(call.given.columns[COMPLETION_IDS]), strict=True))
        sizes = dict(zip(call.ids, map(_size, responses), strict=True))
        order = sorted(sizes, key=lambda row: -sizes[row])
        error = RowError(cause)

        def without(count: int) -> Call:
            return replace(call, errors={**dict.fromkeys(order[:count], error), **call.errors})

        count = bisect_left(range(len(call) + 1), True, 1, key=lambda n: isinstance(self._encode(without(n)), bytes))
        if count > len(call) or isinstance(body := self._encode(without(count)), str):
            return call, RowError(cause, Fault.DATA)
        return without(count), body

    def _encode(self, piece: Call, is_packed: bool = True) -> bytes | str:
        """Returns the JSON body for `/v1/score`, or a string that says why the batch cannot be sent.

        A response that has already failed is sent as "". Under `score_turns`, each rollout is sent once, and the server
        builds its prefix for each turn.
        """
        if len(piece) > self._max_queue:
            return "it has too many responses"
        call, cuts = collapse_prefixes(piece) if piece.cuts else (piece, [])
        exchanges = call.exchanges
        given = call.given
        columns: dict[str, Any] = {
            name: [None if isinstance(cell, RowError) else cell for cell in cells]
            for name, cells in call.columns.items()
            if name in self.columns
        }
        if rows := exchanges.variables:
            columns["tools"] = [row.get("tools") for row in rows]
            columns["chat_template_kwargs"] = [{k: v for k, v in row.items() if k != "tools"} for row in rows]
        prompts: Any = exchanges.prompts
        responses: Any = exchanges.responses
        if given:
            prompts = given.selected(given.prompts)
            responses = given.selected(given.completions)
            columns = {name: given.selected(values) for name, values in given.columns.items()}
            if ids := columns.get(COMPLETION_IDS):
                columns[COMPLETION_IDS] = [
                    [] if row in call.errors else own for row, own in zip(call.ids, ids, strict=True)
                ]
        are_equal = len(set(map(id, exchanges.prompts))) == len(set(map(type, prompts))) == 1 and not call.prompt_errors
        try:
            columns, repeats = (
                pack(columns, self.traits.text_columns(self.columns)) if given and is_packed else (columns, {})
            )
            request = {
                "prompts": prompts[0] if are_equal else prompts,
                "responses": [
                    "" if row in call.errors else text for row, text in zip(call.ids, responses, strict=True)
                ],
                "columns": columns,
                "explain": call.explain,
                "top": call.top,
                "rows": vars(RowsRequest.of(piece, self.floor.chosen(call.floor), repeats, cuts)),
            }
            body = json.dumps(request, default=as_json, separators=(",", ":")).encode()
        except (TypeError, ValueError, RecursionError) as error:
            return f"its messages or columns cannot be sent as JSON: {error}"
        if len(body) > self._max_body:
            return f"with its prompt it has {len(body):,} bytes, but the server's --max-body is {self._max_body:,}"
        try:
            if sum(map(body.count, MARKS)) > (limit := most_marks(self._max_body)):
                parse_body(body, limit)
            check_expansion(expanded_size(call, cuts), self._max_body)
        except TooManyValuesError as error:
            return str(error)
        return body


def _compare_within_groups(call: Call, rows: Rows[Result]) -> None:
    """Recomputes the values in a structural reward's explanations that are relative to a prompt's other responses.

    Those are `relative` (each side branch's effect on the score, minus its mean over the prompt's responses) and
    `weakest`. The server's values may be wrong, since a prompt's responses may have gone in several requests.
    """
    scored = {index: row for index, row in enumerate(rows) if isinstance(row, Result) and not row.error}
    parts = [row.parts or {} for row in scored.values()]
    contributions = np.array([list(each.values()) for each in parts], np.float32)  # [responses, branches]
    diagnoses = (
        diagnose_branches(list(parts[0]), contributions, None, call.select(list(scored)).groups()) if parts else []
    )
    for row, (relative, weakest) in zip(scored.values(), diagnoses, strict=True):
        row.details = replace(row.details or Details(), relative=relative, weakest=weakest)


def _size(response: object) -> float:
    try:
        return len(json.dumps(response, default=as_json))
    except (TypeError, ValueError, RecursionError):
        return math.inf


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _read_details(explanation: dict[str, Any], common_parts: dict[str, Any]) -> Details:
    return Details(
        {name: value for name, value in explanation["parts"].items() if name not in common_parts},
        explanation["texts"],
        {name: np.array(ids, np.int32) for name, ids in explanation["token_ids"].items()},
        explanation["weakest"],
        explanation.get("relative", {}),
    )
