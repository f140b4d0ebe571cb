"""Finds a value inside a record, by a JMESPath expression such as `samples[].text`."""

import re
from typing import Any

import jmespath
from jmespath.visitor import TreeInterpreter

from sidebranch.data.cells import decode_if_nested
from sidebranch.data.record import Record, find_key, list_fields
from sidebranch.data.turns import is_filled
from sidebranch.errors import InputError, one_line

_OPERATOR = re.compile(r"""[.\[({|"'`]""")


class _Interpreter(TreeInterpreter):  # type: ignore[misc]
    """A JMESPath interpreter that keeps the nulls in a projection such as `samples[].text`.

    Standard JMESPath drops a sample that has no `text`, which would put every later score beside the wrong sample.
    """

    def visit_projection(self, node: dict[str, Any], value: Any) -> Any:
        items = self.visit(node["children"][0], value)
        wanted = node["children"][1]
        return [self.visit(wanted, item) for item in items] if isinstance(items, list) else None

    def visit_filter_projection(self, node: dict[str, Any], value: Any) -> Any:
        source, wanted, condition = node["children"]
        kept = {**node, "children": [source, {"type": "identity", "children": []}, condition]}
        items = super().visit_filter_projection(kept, value)
        return None if items is None else [self.visit(wanted, item) for item in items]


_INTERPRETER = _Interpreter()


def is_expression(name: str) -> bool:
    return bool(_OPERATOR.search(name))


def names_in(expression: str) -> list[str]:
    """Returns the identifiers in a JMESPath expression: `samples[].text` gives "samples" and "text"."""
    return [quoted or word for quoted, word in re.findall(r'"([^"]+)"|([^\W\d]\w*)', expression)]


def search(expression: str, record: Record) -> Any:
    """Evaluates a JMESPath expression on a record, including JSON in its CSV cells. No match gives None."""
    fields = record.fields
    if record.is_table:
        # Parse a CSV cell as JSON only if the expression indexes into it, as `samples[].text` does with `samples`. Any
        # other cell stays text, even if it looks like JSON.
        nested = names_in(" ".join(re.findall(r'(?:"[^"]+"|\w+)(?=\s*[.\[|])|(?<=\()\w+(?=,\s*&)', expression)))
        fields = fields | {name: decode_if_nested(fields[name]) for name in nested if name in fields}
    try:
        return _INTERPRETER.visit(jmespath.compile(expression).parsed, fields)
    except (ValueError, TypeError, RecursionError) as error:  # JMESPath's errors are ValueErrors.
        cause = one_line(error).removesuffix(" ^")[:200]
        raise InputError(f"has no field {expression!r}, and that fails as a JMESPath expression: {cause}") from None


def required_value(field: str, flag: str, record: Record) -> Any:
    if not is_filled(value := _find_value(field, record)):
        raise InputError(f"has no value in {field!r}, which {flag} names. It has: {list_fields(record.fields)}")
    return value


def _find_value(field: str, record: Record) -> Any:
    """Returns a record's value for `field`: a key in the file, a name given by `--field`, or a JMESPath expression."""
    if field.lower() not in (record.nested or ()) and (key := find_key(field, record.fields)) is not None:
        return record.fields[key]
    return search(field, record) if is_expression(field) else record.find(field).get(field)
