"""The fields that the commands know, the user's names for them, and the lists that a table's cells may hold."""

from collections.abc import Sequence
from dataclasses import replace

from sidebranch.data.cells import decode_cell, decode_if_chat, lists_responses
from sidebranch.data.expressions import is_expression, names_in, search
from sidebranch.data.files import Reader
from sidebranch.data.notices import NOTICES
from sidebranch.data.record import Record, find_key
from sidebranch.data.shapes import PAIRED_FIELDS, RESPONSE_FIELDS, SHAPES
from sidebranch.data.turns import MEDIA_FIELDS
from sidebranch.errors import InputError
from sidebranch.text.variables import VARIABLE_COLUMNS

_SCORES = ("scores", "score_chosen", "score_rejected")
_ALWAYS_JSON = ("responses", "messages", "labels", *_SCORES, *(f"{name}_explanation" for name in _SCORES))
_KNOWN = ("prompt", *RESPONSE_FIELDS, *(name for shape in SHAPES for name in shape.other_fields), "labels", *_SCORES)


def make_reader(file_format: str | None = None, mappings: Sequence[str] = ()) -> Reader:
    """Returns the commands' reader of records. Each mapping is a value of `--field`, such as prompt=question."""
    aliases: dict[str, str | None] = {}
    for mapping in mappings:
        name, _, name_in_file = map(str.strip, mapping.partition("="))
        if not name or not name_in_file or name.lower() in aliases:
            raise InputError(f"--field takes OURS=YOURS, such as prompt=question, once for each; not {mapping!r}")
        aliases[name.lower()] = name_in_file
    expressions = [alias for alias in aliases.values() if alias and is_expression(alias)]
    known = (*(name.lower() for expression in expressions for name in names_in(expression)), *_KNOWN)
    # A mapped response field hides those of the other shapes, so that the record's shape is clear. `conversations`
    # takes no part in that, since it is also the prompt of a pair.
    exclusive = [name for name in RESPONSE_FIELDS if name != "conversations"]
    if mapped := aliases.keys() & set(exclusive):
        partners = {name for pair in PAIRED_FIELDS if pair & mapped for name in pair}
        aliases = dict.fromkeys(name for name in exclusive if name not in partners) | aliases
    return Reader(known, file_format, tuple(aliases.items()), _prepare, NOTICES)


def check_mappings(reader: Reader, columns: Sequence[str]) -> None:
    """Refuses a mapping of a field that neither the commands nor the reward's `columns` read."""
    allowed = [*_KNOWN, *VARIABLE_COLUMNS, *MEDIA_FIELDS, "id", "domain", "subset", "source", *map(str.lower, columns)]
    for name, name_in_file in reader.aliases:
        if name not in allowed:
            raise InputError(
                f"--field {name}={name_in_file}: nothing reads {name!r}; write our name first, as in prompt=question"
            )


def _prepare(record: Record) -> Record:
    try:
        record = _with_nested_values(record) if record.aliases else record
        return _decode_cells(record) if record.is_table else record
    except InputError as error:
        return replace(record, fault=str(error))


def _with_nested_values(record: Record) -> Record:
    """Evaluates each mapping that is an expression, unless a field has exactly that name."""
    nested = {
        name: value
        for name, alias in record.aliases
        if alias and is_expression(alias) and find_key(alias, record.fields) is None
        if (value := search(alias, record)) is not None
    }
    return replace(record, nested=nested) if nested else record


def _decode_cells(record: Record) -> Record:
    """Decodes a cell if its field is never text, if it is a chat, or if chosen and rejected are both lists."""
    fields = dict(record.fields)
    keys = dict(record.keys(*_ALWAYS_JSON, "prompt", "response", "completion", "chosen", "rejected"))
    has_lists = all(name in keys and lists_responses(fields[keys[name]]) for name in ("chosen", "rejected"))
    for name, key in keys.items():
        is_never_text = name in _ALWAYS_JSON or (has_lists and name in ("chosen", "rejected"))
        fields[key] = decode_cell(name, fields[key]) if is_never_text else decode_if_chat(name, fields[key])
    return replace(record, fields=fields)
