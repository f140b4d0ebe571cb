"""Turns each protocol's request into a call of the reward, or says why this reward cannot serve it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sidebranch.data.record import find_key
from sidebranch.errors import Fault, InputError, ResponseError, RowError
from sidebranch.rewards.call import Call, Cut, OnError, make_call, with_top
from sidebranch.rewards.floor import LARGEST
from sidebranch.rewards.given import unpack
from sidebranch.rewards.traits import RewardInfo
from sidebranch.rewards.turns import every_turn, expand, expanded_size
from sidebranch.rewards.wire import RowsRequest, check_expansion, errors_of
from sidebranch.rows import all_good, each, good
from sidebranch.serving import messages
from sidebranch.serving.bodies import MAX_TEMPLATED, check_count, without_long_chats
from sidebranch.serving.gate import Limits
from sidebranch.serving.splitting import find_response
from sidebranch.text.chats import Chat, TextForm, as_chat, is_one, split_last_turn
from sidebranch.text.messages import REASONING_FIELDS
from sidebranch.text.variables import VARIABLE_COLUMNS, check_variables

_ROWS = TypeAdapter(RowsRequest)
_MOST_ROWS_FIELDS = 1000
_INSTEAD = "use /v1/score"
_TURN_FIELDS = ("content", "tool_calls", *REASONING_FIELDS)
# vLLM's request fields that would change the tokens or the result, each with its harmless values other than null.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "truncate_prompt_tokens": (-1,),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "padding": ("do_not_pad",),
    "add_generation_prompt": (False,),
    "continue_final_message": (False,),
    "chat_template": (),
    "dimensions": (1,),
}


def score_call(body: messages.ScoreRequest, info: RewardInfo, limits: Limits) -> Call:
    fields = messages.ResponsesRequest.model_fields
    for name in ("responses", "prompts"):
        if getattr(body, name) is None:
            raise InputError(f"{name}: Field required")
    if unknown := body.model_fields_set - fields.keys():
        raise InputError(f"unknown field {min(unknown)!r}; beside responses, the fields are {', '.join(fields)}")
    if not isinstance(body.columns, dict | None):
        raise InputError("columns must be an object of lists")
    count = len(body.responses) if isinstance(body.responses, list) else 1
    prompts, long_prompts = without_long_chats(body.prompts, "its prompt", Fault.DATA)
    responses, errors = without_long_chats(body.responses, "it", Fault.RESPONSE)
    if long_prompts and is_one(body.prompts):
        long_prompts = dict.fromkeys(range(count), long_prompts[0])
    columns = body.columns or {}
    shared = _variable_columns(body, count)
    if repeated := shared.keys() & columns.keys():
        raise InputError(f"{min(repeated)} is given both as a field and as a column; give it once")
    rows = _read_rows(body, count, limits.max_queue)
    columns = unpack(columns, rows.repeats, info.text_columns(info.columns))
    call = make_call(
        info.columns, prompts, responses, columns | shared, bool(body.explain), traits=info, on_error=rows.on_error
    )
    call = call.failing(errors | long_prompts)
    if body.top is not None:
        if body.turns or rows.cuts or rows.on_error.is_training:
            raise InputError("top leaves responses without a score, so it cannot go with turns or allow_gaps")
        call = with_top(call, body.top, "top")
    listed = [Cut(row, None if row in call.errors else turn) for row, turn in rows.cuts]
    if cuts := every_turn(call, info, with_whole=True) if body.turns else listed:
        check_count(len(cuts), limits.max_queue, "turns")
        check_expansion(expanded_size(call, cuts), limits.max_body)
        call = expand(call, cuts)
    prompt_errors = {**call.prompt_errors, **errors_of(rows.prompt_errors)}
    call = replace(
        call,
        records=rows.records,
        scopes=rows.scopes or call.scopes,
        is_penalty=rows.is_penalty,
        floor=rows.floor,
        prompt_errors=prompt_errors,
    )
    return call.failing(errors_of(rows.errors))


def _read_rows(body: messages.ScoreRequest, count: int, max_queue: int) -> RowsRequest:
    if body.rows is None:
        return RowsRequest(OnError.FLOOR_OR_NONE if body.allow_gaps else OnError.RAISE)
    with suppress(ValidationError):
        has_cuts = isinstance(body.rows, dict) and body.rows.get("cuts")
        _check_lists(body.rows, max_queue if has_cuts else count)
        rows = _ROWS.validate_python(body.rows)
        fits = {len(rows.records), len(rows.scopes)} <= {0, len(rows.cuts) or count}
        if fits and abs(rows.floor or 0) <= LARGEST and not body.turns:
            return rows
    raise InputError("rows is for sidebranch's own client, of the same version as the server")


def _check_lists(value: object, most: int, depth: int = 2) -> None:
    """Refuses overlong lists before pydantic sees them, since listing all their errors would stall the server."""
    if isinstance(value, list | dict) and len(value) > max(most, _MOST_ROWS_FIELDS):
        raise InputError("rows has more entries than there are responses")
    if isinstance(value, dict) and depth:
        for item in value.values():
            _check_lists(item, most, depth - 1)


def openrlhf_call(body: messages.OpenRlhfRequest, info: RewardInfo, has_served: bool) -> Call:
    """Builds the call for an OpenRLHF request.

    Each label holds the dataset columns that the reward reads: a bare value for one column, or an object of columns.
    Until the route has served a query, a request with no usable query raises, since the set-up is probably wrong.
    """
    _check_takes_templated(info)
    queries = _texts(body.query, "query")
    labels = [] if body.labels is None else body.labels
    prompts = _texts(body.prompts, "prompts") if body.prompts else [""] * len(queries)
    if not isinstance(labels, list):
        raise InputError("labels must be a list")
    if len(prompts) != len(queries) or (info.columns and len(labels) != len(queries)):
        raise InputError(f"query has {len(queries)} texts, but prompts has {len(prompts)} and labels {len(labels)}")
    columns = {name: [_cell(label, name, info) for label in labels] for name in info.columns}
    remedy = "query must start with its templated prompt, or with the end of that"
    # An overlong query fails below. Its start is still split here, so that it is grouped with its prompt's responses.
    halves = each(
        lambda query, prompt: _split(query[:MAX_TEMPLATED], prompt[:MAX_TEMPLATED], info, remedy), queries, prompts
    )
    if not has_served and not good(halves):
        all_good(halves)
    if not has_served or (len(labels) > 1 and not any(isinstance(label, Mapping) for label in labels)):
        _check_labels(labels, info)
    texts = [(prompt, "") if isinstance(row, RowError) else row for prompt, row in zip(prompts, halves, strict=True)]
    starts = [start for start, _ in texts]
    ends = [end for _, end in texts]
    call = make_call(info.columns, starts, ends, columns, traits=info, form=TextForm.ROLLOUT, on_error=OnError.FLOOR)
    checked = each(
        lambda _, prompt, query: (_check_length(prompt, "prompt", Fault.DATA), _check_length(query, "query")),
        halves,
        prompts,
        queries,
    )
    return call.failing({index: row for index, row in enumerate(checked) if isinstance(row, RowError)})


def pooling_call(body: messages.PoolingRequest, info: RewardInfo) -> Call:
    _check_plain(body, info)
    if (body.input is None) == (body.messages is None):
        raise InputError("give either input or messages")
    if body.messages is not None:
        if (body.model_extra or {}).get("add_special_tokens"):
            raise InputError("add_special_tokens is not supported with messages, since the chat template writes them")
        all_good(list(without_long_chats(body.messages, "its chat", Fault.DATA)[1].values()))
        prompt, response = split_last_turn(body.messages)
        return make_call((), prompt, [response], _variable_columns(body, 1), traits=info)
    _check_takes_templated(info)
    for name in VARIABLE_COLUMNS:
        if getattr(body, name):
            raise InputError(f"{name} is for a chat template, but input is templated already; send messages")
    texts = all_good(each(partial(_check_length, name="input"), _texts(body.input, "input")))
    if info.needs_split:
        pairs = all_good(each(lambda text: _split(text, "", info, f"send messages, or {_INSTEAD}"), texts))
        halves = [start for start, _ in pairs], [end for _, end in pairs]
    else:  # Treat the whole text as the prompt, whose KV is cached, since the next request may share any prefix of it.
        halves = texts, [""] * len(texts)
    return make_call((), *halves, None, traits=info, form=TextForm.TEMPLATED)


def pairs_call(body: messages.PairsRequest, info: RewardInfo) -> Call:
    _check_plain(body, info)
    queries, documents = body.find_texts()
    queries = queries if isinstance(queries, list) else [queries]
    documents = list_documents(documents)
    if len(queries) not in (1, len(documents)):
        raise InputError(f"got {len(queries)} queries for {len(documents)} documents; give one, or one for each")
    prompts = [_as_turn(query, "user", f"query {index}") for index, query in enumerate(queries)]
    return _ranking_call(body, info, prompts * len(documents) if len(prompts) == 1 else prompts, documents)


def rerank_call(body: messages.RerankRequest, info: RewardInfo) -> Call:
    _check_plain(body, info)
    if isinstance(body.query, list) or (isinstance(body.query, dict) and "role" in body.query):
        if errors := without_long_chats([body.query], "query", Fault.DATA)[1]:
            raise errors[0]
        prompt = as_chat(body.query, "user", "query")
    else:
        prompt = _as_turn(body.query, "user", "query")
    documents = list_documents(body.documents)
    call = _ranking_call(body, info, [prompt] * len(documents), documents)
    # A comparison is left whole, since its knockout would give the winner another score.
    return with_top(call, body.top_n, "top_n") if body.top_n and not info.compares else call


def list_documents(given: object) -> list[Chat]:
    """Returns each document as an assistant's turn. One document need not be in a list."""
    return all_good(each(lambda text: _as_turn(text, "assistant", "it"), given if isinstance(given, list) else [given]))


def _as_turn(given: object, role: str, name: str) -> Chat:
    """Converts a query or a document to a chat of one turn.

    It may be a string, an object with `text` (Cohere and Jina), or an object with `content` (vLLM). Unrelated fields,
    such as an id, are ignored.
    """
    if isinstance(given, dict) and given.get("text") is None and "content" in given:
        if "role" in given:  # Otherwise each message of a chat would be scored as a separate text.
            raise InputError(f"{name} is a chat's message, but this route takes texts; {_INSTEAD} with responses")
        return as_chat([{"role": role} | {key: given[key] for key in _TURN_FIELDS if key in given}], role, name)
    if not isinstance(text := given.get("text") if isinstance(given, dict) else given, str):
        raise InputError(f"{name} must be a text, or an object with a text or a content; token ids are not taken")
    return as_chat(text, role, name)


def _ranking_call(body: messages.RankingRequest, info: RewardInfo, queries: list[Chat], documents: list[Chat]) -> Call:
    columns = _variable_columns(body, len(documents))
    if body.instruction is not None:
        variables = check_variables(body.chat_template_kwargs)
        columns["chat_template_kwargs"] = [{"instruction": body.instruction, **variables}] * len(documents)
    return make_call((), queries, documents, columns, traits=info)


def _variable_columns(body: messages.ChatRequest, count: int) -> dict[str, list[Any]]:
    """Repeats the request's tools and chat template variables as columns, with one value for each response."""
    return {name: [value] * count for name in VARIABLE_COLUMNS if (value := getattr(body, name)) is not None}


def _split(text: str, prompt: str, info: RewardInfo, remedy: str) -> tuple[str, str]:
    """Splits a templated text into its prompt and its response.

    If the response's start is not found, the whole text is the prompt, unless the reward needs the split, which raises.
    """
    if (start := find_response(text, prompt, info.reply_marker)) is None:
        if info.needs_split:
            marker = f", and the text has no {info.reply_marker!r}" if info.reply_marker else ""
            raise RowError(f"this reward must know where the response starts{marker}; {remedy}")
        start = len(text)
    return text[:start], text[start:]


def _cell(label: Any, name: str, info: RewardInfo) -> Any:
    if isinstance(label, Mapping):
        return label.get(find_key(name, label))
    return label if len(info.columns) == 1 else None


def _check_labels(labels: list[Any], info: RewardInfo) -> None:
    """Raises if no label supplies a column that the reward needs. Null labels are missing values, and are ignored."""
    given = [label for label in labels if label is not None]
    for name in info.columns if given else ():
        has_it = (find_key(name, label) if isinstance(label, Mapping) else len(info.columns) == 1 for label in given)
        if name not in info.optional_columns and not any(has_it):
            raise ResponseError(0, f"its label must be an object with the columns {', '.join(info.columns)}")


def _check_length(text: str, name: str, fault: Fault = Fault.RESPONSE) -> str:
    if len(text) > MAX_TEMPLATED:
        raise RowError(f"its {name} has {len(text):,} characters, but a server takes at most {MAX_TEMPLATED:,}", fault)
    return text


def _texts(value: object, name: str) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} must be a text or a list of texts; token ids are not taken, nor are images")
    return texts


def _check_takes_templated(info: RewardInfo) -> None:
    if info.writes:
        raise InputError(
            f"this reward adds a turn or markers to the chat, so it cannot score templated text; {_INSTEAD}"
        )


def _check_plain(body: messages.VllmRequest, info: RewardInfo) -> None:
    if info.columns:
        raise InputError(f"this reward needs the column {info.columns[0]!r}, which this route lacks; {_INSTEAD}")
    extra = body.model_extra or {}
    # `truncation_side` matters only to a request that asks for truncation.
    side = {} if extra.get("truncate_prompt_tokens") is None else {"truncation_side": ()}
    for name, harmless in (_UNSUPPORTED | side).items():
        if extra.get(name) not in (None, *harmless):
            raise InputError(f"{name} is not supported; the server's flags set the template and the truncation")
