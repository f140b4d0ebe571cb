"""What our client and server share about `log_probs`: a request's size, its splitting, and the reply's binary form.

The reply is an Arrow IPC stream, with a record batch for each response and a row for each token.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import numpy as np

from sidebranch.errors import ResponseError
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.runtime.stats import Stats

LOG_PROBS_ROUTE = "/v1/log_probs"
ARROW_STREAM = "application/vnd.apache.arrow.stream"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def count_values(tokens: int, scored_tokens: int, top_k: int) -> int:
    """Returns a request's size, which may be at most the server's --max-body. Its memory is proportional to that."""
    return tokens + scored_tokens * top_k


def select(call: LogProbCall, indices: Sequence[int]) -> LogProbCall:
    return replace(call, sequences=[call.sequences[i] for i in indices], starts=[call.starts[i] for i in indices])


@contextmanager
def renumbering(indices: Sequence[int]) -> Iterator[None]:
    """Makes an error about a response of `select(call, indices)` name that response's index in `call`."""
    try:
        yield
    except ResponseError as error:
        raise type(error)(indices[error.index], error.cause) from None


def write_stream(results: Iterable[LogProbs], fingerprint: str, usage: Stats) -> Iterator[bytes | memoryview]:
    import pyarrow as pa  # The import is slow, and a client that only scores does not need it.

    metadata = {"fingerprint": fingerprint, "usage": json.dumps(asdict(usage))}
    schema = None
    for result in results:
        columns = {
            name: array if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])
            for name, array in vars(result).items()
            if array is not None and array.shape[1:] != (0,)
        }
        batch = pa.record_batch(columns, metadata=metadata)
        if schema is None:
            schema = batch.schema
            yield memoryview(schema.serialize())
        yield memoryview(batch.serialize())
    if schema is None:
        yield memoryview(pa.schema({"values": pa.float32()}, metadata).serialize())
    yield _END_OF_STREAM


def read_stream(data: bytes) -> tuple[list[LogProbs], str, Stats]:
    """Returns what `write_stream` was given, in arrays that the caller owns."""
    import pyarrow as pa

    def read(batch: pa.RecordBatch) -> LogProbs:
        arrays = {name: np.empty((len(batch), 0), kind) for name, kind in [("top_ids", "i4"), ("top_values", "f4")]}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if pa.types.is_fixed_size_list(column.type):
                arrays[name] = column.flatten().to_numpy().reshape(len(batch), column.type.list_size).copy()
            else:
                arrays[name] = column.to_numpy().copy()
        return LogProbs(**arrays)

    stream = pa.ipc.open_stream(data)
    metadata = stream.schema.metadata
    return list(map(read, stream)), metadata[b"fingerprint"].decode(), Stats(**json.loads(metadata[b"usage"]))
