"""An LLM judge's rubric, which is a list of weighted criteria: parses it, and combines its answers into a score.

A rubric that is given as a tree is flattened into its leaves. Each leaf gets its share of its ancestors' points.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from sidebranch.config.keys import fold_keys
from sidebranch.config.values import check_number
from sidebranch.data.cells import decode_cell, decode_if_nested
from sidebranch.errors import InputError, located
from sidebranch.rewards.call import PART_NAME
from sidebranch.rewards.columns import Cell, listed_items
from sidebranch.text.variables import is_missing_value

_MOST_CRITERIA = 256
_RESERVED = re.compile(r"reward|criterion_\d+")
# Matches text that starts like a JSON list or object. A rubric that matches must be valid JSON.
_NESTED = re.compile(r"""\s*(\[\s*\{?|\{)\s*["']""")
_TEXT_KEYS = ("criterion", "text", "description", "criteria", "requirements")
_POINTS_KEYS = ("points", "weight", "score")
_OTHER_TEXT_KEYS = ("title", "name", "tags")
_CHILDREN_KEYS = ("criteria", "children", "sub_tasks", "subtasks", "sub_criteria", "subcriteria")
_ID = re.compile(r"(?i:(\A|[\W_])(u{0,2}id|idx|index))\s*\Z|[a-z](Id|ID|Index)\Z")
_KEY = "|".join((*_TEXT_KEYS, *_POINTS_KEYS, *_OTHER_TEXT_KEYS, *_CHILDREN_KEYS))
_OBJECT = re.compile(rf"""\s*+\{{(?=\s*+["']).*?["']({_KEY})["']""", re.IGNORECASE | re.DOTALL)
# The most that negative points may outweigh the positive ones. A higher ratio could overflow a float32 score.
_LARGEST_SHARE = 1e30
_TIE = 1e-6  # A criterion that is within this distance of its best possible score is never reported as the weakest.


@dataclass(frozen=True)
class Criterion:
    name: str
    text: str
    points: float = 1.0


Rubric = Sequence[Criterion]


@dataclass(frozen=True)
class _Node:
    """A criterion as a dataset gives it. The judge is asked about it only if it has no children."""

    place: str  # where the node is, for error messages, as in "criterion_0.sub_tasks[2]"
    points: float
    text: str = ""
    children: Sequence[tuple[str, Any]] = ()  # each child's place, and the child as it was given


# The default rubric. Its criteria match the five built-in side branches of the `structural` reward, by name.
BUILT_IN = (
    Criterion("semantic", "The response does exactly what the user asked for."),
    Criterion("entity", "The response is about the people, places and things that the user asked about."),
    Criterion("factcheck", "Everything that the response states is correct."),
    Criterion("style", "The tone and format of the response suit the request."),
    Criterion("quality", "The response is clear, and free of repetition and padding."),
)


def read_criteria(table: Mapping[str, Any]) -> list[Criterion]:
    """Parses the `[criteria]` table of a judge's recipe."""
    criteria = []
    for name, value in table.items():
        if not isinstance(name, str) or not PART_NAME.fullmatch(name) or _RESERVED.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a criterion; use up to 40 letters, digits, _ or -, but not 'reward' or "
                "'criterion_N'"
            )
        with located(f"the criterion {name}"):
            fields = fold_keys(value) if isinstance(value, dict) else {"text": value}
            if unknown := [key for key in fields if key not in ("text", "points")]:
                raise InputError(f"unknown key {unknown[0]!r}; the keys here are text, points")
            criteria.append(Criterion(name, _text(fields.get("text")), _points(fields.get("points"))))
    return criteria


def read_cell(cell: Cell) -> list[Criterion]:
    """Parses a rubric from a dataset column: a list of criteria or a tree of them, or either as JSON. Any other text is
    one criterion.
    """
    items: Any = _decoded(cell) if isinstance(cell, str) else cell or ()
    items = listed_items(items) if isinstance(items, list | tuple) else [items]
    _check_count(len(items))
    nodes = [_read_node(item, f"criterion_{index}") for index, item in enumerate(items)]
    leaves = list(islice((leaf for node in nodes for leaf in _leaves(node, node.points)), _MOST_CRITERIA + 1))
    if len(leaves) > _MOST_CRITERIA:
        raise InputError(f"has more than {_MOST_CRITERIA} criteria at its leaves, which is the limit")
    return [Criterion(f"criterion_{index}", text, points) for index, (text, points) in enumerate(leaves)]


def check_rubric(rubric: Rubric) -> None:
    _check_points([criterion.points for criterion in rubric])


def terms(rubric: Rubric, verdicts: Sequence[float] | np.ndarray) -> np.ndarray:
    """Returns each criterion's contribution to the score: the judge's answer times the criterion's share of the points.

    `verdicts` is [..., criteria].
    """
    points = np.array([criterion.points for criterion in rubric])
    shares: np.ndarray = points * np.asarray(verdicts) / points.clip(min=0).sum()
    return shares


def weakest(rubric: Rubric, verdicts: Sequence[float], bounds: tuple[float, float]) -> str | None:
    """Names the criterion that cost the response the most points, or returns None if none cost it any."""
    best = [bounds[criterion.points > 0] for criterion in rubric]
    shortfalls = terms(rubric, best) - terms(rubric, verdicts)
    return rubric[int(shortfalls.argmax())].name if shortfalls.max() > _TIE else None


def _check_count(count: int) -> None:
    if count > _MOST_CRITERIA:
        raise InputError(f"has {count:,} criteria, but the limit is {_MOST_CRITERIA}")


def _check_points(points: Sequence[float]) -> None:
    _check_count(len(points))
    positive = sum(max(each, 0) for each in points)
    if not positive:
        raise InputError("has no criterion with positive points, and the score is a share of those")
    if -min(points) > positive * _LARGEST_SHARE:
        raise InputError(f"has {min(points):g} points beside {positive:g} positive ones, so its score would overflow")


def _read_node(given: Any, place: str) -> _Node:
    with located(place):
        item = _decoded(given) if isinstance(given, str) and _OBJECT.match(given) else given
        fields = fold_keys(item) if isinstance(item, Mapping) else {"criterion": item}
        points = _as_number(_one_of(fields, *_POINTS_KEYS))
        key, children = _find_children(fields, has_points=points is not None)
        if points is None and isinstance(item, Mapping):
            _check_has_no_weight(item)
        if not children:
            # A leaf's `criteria` may be its empty list of children, and not its text.
            text = _one_of(fields, *(name for name in _TEXT_KEYS if fields.get(name) != []))
            return _Node(place, _points(points), _text(text))
        _check_count(len(children))
        places = [f"{place}.{key}[{index}]" for index in range(len(children))]
        return _Node(place, _points(points), children=list(zip(places, children, strict=True)))


def _leaves(node: _Node, points: float) -> Iterator[tuple[str, float]]:
    """Yields the text and the points of each leaf under a node that is worth `points` in the whole rubric.

    A node is scored as a rubric is, so its children share its points in proportion to its positive children's weights.
    """
    if not node.children:
        yield node.text, points
        return
    children = [_read_node(child, place) for place, child in node.children]
    weights = [child.points for child in children]
    with located(node.place):
        if points < 0 and min(weights) < 0:
            raise InputError(
                "has negative points, and so does a criterion under it; give a fault's parts positive ones"
            )
        _check_points(weights)
    positive = sum(max(weight, 0) for weight in weights)
    for child in children:
        yield from _leaves(child, points * (child.points / positive))


def _find_children(fields: Mapping[str, Any], has_points: bool) -> tuple[str, Sequence[Any]]:
    """Returns the key that holds a criterion's children, and the children.

    Raises if criteria are nested in any other way, since they would be silently ignored.
    """
    found = {}
    for key, given in fields.items():
        value = _decoded(given) if key in _CHILDREN_KEYS and isinstance(given, str) and _NESTED.match(given) else given
        children = value if isinstance(value, list | tuple) else [value] if isinstance(value, Mapping) and value else []
        is_weighted = any(isinstance(child, Mapping) and child.keys() & _POINTS_KEYS for child in children)
        # A dict beside the criterion's own points is metadata, even if it has a `score` key.
        is_note = has_points and isinstance(value, Mapping)
        if children and key in _CHILDREN_KEYS and not isinstance(value, Mapping):
            found[key] = children
        elif children and (key in _CHILDREN_KEYS or (is_weighted and not is_note)):
            raise InputError(f"has more criteria under {key!r}; give them as a list under 'children'")
    if len(found) > 1:
        raise InputError(f"has more criteria under both {' and '.join(map(repr, found))}; give them as one list")
    return next(iter(found.items()), ("", ()))


def _check_has_no_weight(item: Mapping[str, Any]) -> None:
    """Raises if a criterion has no `points`, but has a number under an unknown key.

    That number is probably its weight. Ignoring it would give every criterion one point, even one meant as a penalty.
    """
    for key, value in item.items():
        if not _ID.search(key) and key.strip().lower() not in (*_TEXT_KEYS, *_OTHER_TEXT_KEYS):
            number = _as_number(value)
            if isinstance(number, int | float) and not isinstance(number, bool) and not is_missing_value(number):
                raise InputError(f"has a number under {key!r:.40}, but no points; give its weight as 'points'")


def _text(text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"needs the criterion's text, not {text!r:.80}")
    return text.strip()


def _points(points: object) -> float:
    return 1.0 if points is None else check_number("points", points)


def _decoded(text: str) -> Any:
    """Parses a rubric's text if it is JSON.

    Broken JSON, such as a rubric that a spreadsheet cut off, raises an error instead of being read as one criterion.
    """
    return decode_cell("rubric", text) if _NESTED.match(text) else decode_if_nested(text)


def _one_of(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _as_number(value: object) -> object:
    """Converts a number that a spreadsheet or a script saved as text. Any other value is returned unchanged."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
