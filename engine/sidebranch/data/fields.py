"""Builds the `Reader` that the CLI uses for input files.

That reader renames fields as `--field prompt=question` asks, parses CSV cells that hold lists or chats, and warns of
likely mistakes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sidebranch.data.cells import decode_cell, decode_if_chat, lists_responses
from sidebranch.data.expressions import is_expression, names_in, search
from sidebranch.data.files import Reader
from sidebranch.data.record import Record, find_key
from sidebranch.data.shapes import PAIRED_FIELDS, RESPONSE_FIELDS, SHAPES
from sidebranch.data.tasks import RESERVED_FIELDS, OutputOptions
from sidebranch.data.turns import MEDIA_FIELDS, is_filled
from sidebranch.errors import InputError
from sidebranch.text.messages import function_of, shows_padding
from sidebranch.text.variables import VARIABLE_COLUMNS

_SCORES = ("scores", "score_chosen", "score_rejected")
_ALWAYS_JSON = ("responses", "messages", "labels", *_SCORES, *(f"{name}_explanation" for name in _SCORES))
_KNOWN = ("prompt", *RESPONSE_FIELDS, *(name for shape in SHAPES for name in shape.other_fields), "labels", *_SCORES)


def make_reader(file_format: str | None = None, mappings: Sequence[str] = ()) -> Reader:
    """Returns the CLI's reader of input files. `mappings` are the values of `--field`, such as "prompt=question"."""
    aliases: dict[str, str | None] = {}
    for mapping in mappings:
        name, _, name_in_file = map(str.strip, mapping.partition("="))
        if not name or not name_in_file or name.lower() in aliases:
            raise InputError(f"--field takes OURS=YOURS, such as prompt=question, once for each; not {mapping!r}")
        aliases[name.lower()] = name_in_file
    expressions = [alias for alias in aliases.values() if alias and is_expression(alias)]
    known = (*(name.lower() for expression in expressions for name in names_in(expression)), *_KNOWN)
    # A dataset's format is detected from its response fields, such as `completion` or `chosen`. If `--field` maps one
    # of them, ignore those of all other formats, so that only the user's format can match. `conversations` is exempt
    # from this rule, since it can also be the prompt of a preference pair.
    exclusive = [name for name in RESPONSE_FIELDS if name != "conversations"]
    if mapped := aliases.keys() & set(exclusive):
        partners = {name for pair in PAIRED_FIELDS if pair & mapped for name in pair}
        aliases = dict.fromkeys(name for name in exclusive if name not in partners) | aliases
    return Reader(
        known, file_format, tuple(aliases.items()), _prepare, (_partial_prompt, _unread_prompt, _null_argument)
    )


def check_mappings(reader: Reader, columns: Sequence[str]) -> None:
    """Raises if `--field NAME=...` gives a NAME that nothing uses. `columns` are the extra fields the reward reads."""
    allowed = [*_KNOWN, *VARIABLE_COLUMNS, *MEDIA_FIELDS, "id", "domain", "subset", "source", *map(str.lower, columns)]
    for name, name_in_file in reader.aliases:
        if name not in allowed:
            raise InputError(
                f"--field {name}={name_in_file}: nothing reads {name!r}; write our name first, as in prompt=question"
            )


def check_score_field(name: str | None, reader: Reader, columns: Sequence[str] = ()) -> None:
    """Raises if `--score-field` names a field that is read, or that holds something other than scores."""
    if name is None:
        return
    if not name.strip() or not name.isprintable():
        raise InputError(f"--score-field needs a name, such as helpfulness, not {name!r}")
    mapped = [alias for _, alias in reader.aliases if alias]
    taken = {*reader.known, *mapped, *columns, *VARIABLE_COLUMNS, *MEDIA_FIELDS, "system"} - set(_SCORES)
    if name.strip().lower() in map(str.lower, taken | RESERVED_FIELDS):
        raise InputError(f"--score-field {name}: that field has another meaning in a record; choose another name")
    added = OutputOptions(score_field=name.strip().lower()).added_fields
    if clashes := added & set(map(str.lower, taken)):
        raise InputError(f"--score-field {name}: it may write {min(clashes)}, which has another meaning in a record")


def _prepare(record: Record) -> Record:
    try:
        record = _with_nested_values(record) if record.aliases else record
        return _decode_cells(record) if record.is_table else record
    except InputError as error:
        return replace(record, fault=str(error))


def _with_nested_values(record: Record) -> Record:
    """Evaluates the `--field` mappings that are JMESPath expressions, such as `responses=samples[].text`.

    If the record has a field whose name is exactly the expression's text, that field is used instead.
    """
    nested = {
        name: value
        for name, alias in record.aliases
        if alias and is_expression(alias) and find_key(alias, record.fields) is None
        if (value := search(alias, record)) is not None
    }
    return replace(record, nested=nested) if nested else record


def _decode_cells(record: Record) -> Record:
    """Parses the cells of a CSV row that hold lists or objects as text.

    Those are the fields that are always structured (such as `messages`), any cell that holds a chat, and `chosen` and
    `rejected` if both hold lists.
    """
    fields = dict(record.fields)
    keys = dict(record.keys(*_ALWAYS_JSON, "prompt", "response", "completion", "chosen", "rejected"))
    has_lists = all(name in keys and lists_responses(fields[keys[name]]) for name in ("chosen", "rejected"))
    for name, key in keys.items():
        is_never_text = name in _ALWAYS_JSON or (has_lists and name in ("chosen", "rejected"))
        fields[key] = decode_cell(name, fields[key]) if is_never_text else decode_if_chat(name, fields[key])
    return replace(record, fields=fields)


def _partial_prompt(record: Record) -> str | None:
    """Returns a warning if `--field prompt=instruction` would drop an Alpaca-format record's `input` or `history`."""
    aliases = {name: alias.lower() for name, alias in record.aliases if alias}
    if aliases.get("prompt") != "instruction":
        return None
    left_out = [name for name in _filled(record, "input", "history") if name not in aliases.values()]
    if not left_out:
        return None
    return (
        f"--field prompt=instruction leaves out its {' and '.join(left_out)}, so the reward sees only part of the "
        "prompt; Alpaca's records are read whole with no mapping, or with output=FIELD for another response"
    )


def _unread_prompt(record: Record) -> str | None:
    aliases = dict(record.aliases)
    if "prompt" not in aliases or aliases.get("messages", "") is None or not _filled(record, "messages"):
        return None
    if _filled(record, "response", "completion", "responses", "chosen"):
        return None
    return f"--field prompt={aliases['prompt']} has no effect, since the record's messages hold its prompt"


def _null_argument(record: Record) -> str | None:
    """Returns a warning if a tool call in a JSON or CSV record has a null argument.

    Exporting from Arrow adds such nulls for missing keys, and in a text file they cannot be told from real nulls.
    """
    if record.stored or (name := _find_null_argument(record.fields)) is None:
        return None
    return (
        f"a tool call has the argument {name!r:.40} as null, and is scored with it. If pandas or datasets added such "
        "nulls, save the data as Parquet or with save_to_disk, from which they are removed"
    )


def _find_null_argument(value: Any) -> str | None:
    if isinstance(value, dict):
        calls = value.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            arguments = function_of(call).get("arguments") if isinstance(call, dict) else None
            if isinstance(arguments, dict) and None in arguments.values():
                return str(next(name for name, argument in arguments.items() if argument is None))
        items = value.values()
    elif value and isinstance(value[0], dict | list) and not any(map(shows_padding, value)):
        # Search a list only if it shows no clear sign of nulls added by Arrow. If it does, the chat parser removes the
        # nulls later, and no warning is needed.
        items = value
    else:
        return None
    found = (_find_null_argument(item) for item in items if isinstance(item, dict | list))
    return next((name for name in found if name is not None), None)


def _cells(record: Record) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.fields.items()}


def _filled(record: Record, *names: str) -> list[str]:
    cells = _cells(record)
    return [name for name in names if is_filled(cells.get(name)) and cells[name] != "[]"]
