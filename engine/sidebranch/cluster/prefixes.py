"""Groups token sequences by their prompts, for a request that does not say where the prompts end."""

import hashlib
from threading import Lock

from cachetools import LRUCache

from sidebranch.planning.request import Ints

_BLOCK_TOKENS = 64
_LARGEST_GROUP = 128  # A prefix of more sequences than this is taken for a system prompt.
_PREFIXES = 1 << 16


class PrefixKeys:
    """Hashes a sequence up to the end of its first block that is not common to many recent sequences.

    Hashing a fixed number of tokens would send all the prompts with one long system prompt to one replica.
    """

    def __init__(self) -> None:
        self._counts = LRUCache[bytes, int](_PREFIXES)
        self._lock = Lock()

    def key_of(self, sequence: Ints) -> bytes:
        digest = hashlib.sha256()
        key = None
        with self._lock:
            for start in range(0, len(sequence), _BLOCK_TOKENS):
                digest.update(sequence[start : start + _BLOCK_TOKENS].tobytes())
                prefix = digest.digest()
                self._counts[prefix] = count = self._counts.get(prefix, 0) + 1
                if key is None and count <= _LARGEST_GROUP:
                    key = prefix
        return key or digest.digest()
