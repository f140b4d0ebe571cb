"""Writes log-probabilities as the JSON rows of vLLM and SGLang.

A row may have hundreds of entries, so Arrow formats them, a block of rows at a time. It makes no Python objects, and
releases the GIL.
"""

import hashlib
from collections.abc import Callable, Iterator
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from sidebranch.planning.request import Floats, Ints
from sidebranch.rewards.log_probs import LogProbs

# Takes the actual tokens' ids and values, [rows], and the top k's, [rows, k]. Returns a string for each row, which
# starts with a comma, since a null row always comes first.
_Format = Callable[[Ints, Floats, Ints, Floats], pa.Array]

_BLOCK_VALUES = 1 << 14
_CACHED_BYTES = 64 << 20
_MINUS_INFINITY = -9999.0  # JSON has no infinity, so vLLM writes this.


def write_rows(form: _Format, ids: Ints, result: LogProbs) -> Iterator[bytes]:
    """Yields the JSON of a row for each of `ids`, which are the tokens that `result` describes."""
    step = _BLOCK_VALUES // (result.top_ids.shape[1] + 1)
    arrays = ids, result.values, result.top_ids, result.top_values
    for start in range(0, len(ids), step):
        yield _write_block(form, *(array[start : start + step] for array in arrays))


def vllm_rows(ids: Ints, values: Floats, top_ids: Ints, top_values: Floats) -> pa.Array:
    """Formats maps from an id to its value and rank. As in vLLM, the actual token is first, and then the top k.

    The rank of a token outside the top k is not computed. It gets k + 1, since TRL sorts the entries by rank.
    """
    rows, k = top_ids.shape
    if not k:
        return _concatenate(',{"', ids, '":{"logprob":', values, ',"rank":null}}')
    is_actual = top_ids == ids[:, None]  # [rows, k]
    rank = np.where(is_actual.any(1), is_actual.argmax(1), k) + 1  # [rows]
    is_kept = np.column_stack([np.ones(rows, bool), ~is_actual])  # [rows, 1 + k]
    all_ids, all_values, ranks = (
        np.column_stack(pair)[is_kept]
        for pair in [(ids, top_ids), (values, top_values), (rank, np.tile(np.arange(1, k + 1), (rows, 1)))]
    )
    entries = _concatenate('"', all_ids, '":{"logprob":', all_values, ',"rank":', ranks, "}")
    return _concatenate(",{", _join_rows(entries, is_kept.sum(1)), "}")


def sglang_rows(ids: Ints, values: Floats, top_ids: Ints, top_values: Floats) -> pa.Array:
    """Formats the actual tokens as [value, id, text], with no text."""
    return _concatenate(",[", values, ",", ids, ",null]")


def sglang_top_rows(ids: Ints, values: Floats, top_ids: Ints, top_values: Floats) -> pa.Array:
    entries = _concatenate("[", top_values.ravel(), ",", top_ids.ravel(), ",null]")
    return _concatenate(",[", _join_rows(entries, np.full(len(ids), top_ids.shape[1])), "]")


def _block_key(form: _Format, *arrays: Any) -> object:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return form, arrays[-1].shape, digest.digest()


# A prompt's rows are the same in each of its group's sequences, and hashing a block is much faster than formatting it.
@cached(LRUCache(_CACHED_BYTES, getsizeof=lambda text: len(text) + 1024), key=_block_key, lock=Lock())
def _write_block(form: _Format, *arrays: Any) -> bytes:
    rows = form(*arrays)
    return bytes(_join_rows(rows, np.array([len(rows)]), "")[0].as_buffer())


def _concatenate(*parts: Any) -> pa.Array:
    """Joins constant texts and arrays, element by element. A float32 gets the shortest text that reads back as it."""

    def as_text(part: Any) -> Any:
        if not isinstance(part, np.ndarray):
            return part
        numbers = np.where(part == -np.inf, _MINUS_INFINITY, part) if part.dtype.kind == "f" else part
        return pa.array(numbers).cast(pa.string())

    return pc.binary_join_element_wise(*map(as_text, parts), "")


def _join_rows(entries: pa.Array, counts: Any, separator: str = ",") -> pa.Array:
    offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, entries), separator)
