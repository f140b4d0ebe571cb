"""Finds what a record may have meant otherwise than it is read. The reader warns of each kind once for a file."""

from typing import Any

from sidebranch.data.record import Record
from sidebranch.data.turns import is_filled
from sidebranch.text.messages import function_of, shows_padding


def _partial_prompt(record: Record) -> str | None:
    """Warns of a mapping that takes Alpaca's instruction for the whole prompt."""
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
    """A text file that was exported from Arrow keeps its padding, and nothing tells that from a null that was meant."""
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
        items = value  # A chat that shows its padding loses those nulls when it is cleaned.
    else:
        return None
    found = (_find_null_argument(item) for item in items if isinstance(item, dict | list))
    return next((name for name in found if name is not None), None)


def _cells(record: Record) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.fields.items()}


def _filled(record: Record, *names: str) -> list[str]:
    cells = _cells(record)
    return [name for name in names if is_filled(cells.get(name)) and cells[name] != "[]"]


NOTICES = (_partial_prompt, _unread_prompt, _null_argument)
