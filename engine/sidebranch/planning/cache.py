"""The KV allocator and the prefix cache: one radix tree over the slots in use.

A slot holds one token's keys and values for all layers. The current step's slots are pinned until the next step, and a
decoding sequence's are held until it releases them. All other slots are evicted, least recently used first, when room
is needed. The only slots in use outside the tree are those lent to a decoding sequence, for tokens that it has yet to
sample.

A token here is an id with its adapter in the high bits. The schedulers call that a key, unrelated to attention's keys.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from sidebranch.planning.recurrent import StateCache
from sidebranch.planning.request import Ints, common_prefix

# `PrefixCache._retained` rises by this many tokens for each token that is reused shortly before its eviction, and falls
# by half a token for each new one. So a pool grows only while such late hits save over 3% of the prefixes' compute.
_RETAINED_PER_LATE_HIT = 16


class SlotAllocator:
    """A stack of the free slots. Unused slots stay at the bottom, so their memory need not be allocated yet."""

    def __init__(self, slots: range) -> None:
        self._stack = np.arange(slots.stop - 1, slots.start - 1, -1, dtype=np.int32)
        self.slots = slots
        self.free = len(slots)
        self.most_used = 0

    @property
    def used(self) -> int:
        return len(self.slots) - self.free

    def extend(self, slots: range) -> None:
        added = np.arange(slots.stop - 1, self.slots.stop - 1, -1, dtype=np.int32)
        self._stack = np.concatenate([added, self._stack])
        self.slots = slots
        self.free += len(added)

    def take(self, count: int) -> Ints:
        self.free -= count
        self.most_used = max(self.most_used, self.used)
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, slots: Ints) -> None:
        self._stack[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)


@dataclass(slots=True, eq=False)
class _Node:
    tokens: Ints
    slots: Ints
    end: int  # the number of tokens from the root to the node's end
    siblings: dict[int, "_Node"]  # the parent's children, by first token
    children: dict[int, "_Node"] = field(default_factory=dict)
    last_step: int = -1
    holders: int = 0


def _end_of(path: list[_Node]) -> int:
    return path[-1].end if path else 0


def _slots_of(path: list[_Node]) -> Ints:
    return np.concatenate([node.slots for node in path]) if path else np.empty(0, np.int32)


class PrefixCache:
    """One model's prefix cache, which maps token prefixes to KV slots. Tokens are tagged as in `with_adapter`.

    A slot's memory is allocated on its first use, and a trainer on the same GPU may need that memory. So once
    `retained` slots are in use, the cache evicts the prefixes of old calls before it touches a new slot. That threshold
    rises while old prefixes are still being reused, as when a trainer sends a batch's samples one at a time.
    """

    def __init__(self, slots: range, states: StateCache | None = None, retained: int | None = None) -> None:
        self._allocator = SlotAllocator(slots)
        self.states = states
        self._roots: dict[int, _Node] = {}
        # The nodes that no decoding sequence holds, in eviction order: least recently used first, and then deepest.
        self._by_age: OrderedDict[_Node, None] = OrderedDict()
        self._step = 0
        self._unheld = len(slots)
        self._least_retained = math.inf if retained is None else retained
        self._retained = self._least_retained
        self._call_starts = (0, 0)  # the first step of the previous call, and of the current one
        # A lookup resumes from the most recently pinned path and not from the root, since a long rollout has a node for
        # each of its turns. Nodes are evicted or split only while a newer path is pinned, so the nodes of `_last_path`
        # are always in the tree.
        self._last_path: list[_Node] = []
        self._last_tokens = np.empty(0, np.int32)

    @property
    def most_used(self) -> int:
        """The high-water mark: only the first `most_used` slots have ever been handed out."""
        return self._allocator.most_used

    @property
    def free_slots(self) -> int:
        return self._allocator.free

    @property
    def cached_tokens(self) -> int:
        """The number of tokens that could be evicted, which is all the cached tokens that no sequence holds."""
        return sum(len(node.slots) for node in self._by_age)

    def extend(self, slots: range) -> None:
        self._unheld += len(slots) - len(self._allocator.slots)
        self._allocator.extend(slots)
        if self.states:
            self.states.extend(slots.stop)

    def begin_call(self) -> None:
        """Marks the start of a call to the reward. Tokens are old once neither it nor the previous call used them."""
        self._call_starts = self._call_starts[1], self._step + 1

    def begin_step(self) -> None:
        """Unpins all slots. Reusing an earlier step's slots is safe, since steps run in the order they were planned."""
        self._step += 1
        if self.states:
            self.states.begin_step()

    def match(self, tokens: Ints) -> int:
        """Returns the length of the longest cached prefix of `tokens`."""
        return self._walk(tokens)[1]

    def path(self, tokens: Ints) -> Ints:
        """Returns the slots of the longest cached prefix of `tokens`."""
        path, length = self._walk(tokens)
        return _slots_of(path)[:length]

    def reserve(self, tokens: Ints) -> Ints | None:
        """Returns a pinned KV slot for each token, or None if too few slots are free or can be evicted.

        The step must compute every token that was not cached before.
        """
        path = self._pinned_path(tokens)
        if (cached := _end_of(path)) < len(tokens):
            if not self._evict_until_free(len(tokens) - cached):
                return None
            self._extend(path, tokens[cached:], self._allocator.take(len(tokens) - cached))
        return _slots_of(path)

    def can_hold(self, tokens: Ints, spare: int) -> bool:
        """Returns whether `hold(tokens, spare)` would fit beside the slots that decoding sequences already hold."""
        path, length = self._walk(tokens)
        shared = min(_end_of([node for node in path if node.holders]), length)
        return len(tokens) - shared + spare <= self._unheld

    def hold(self, tokens: Ints, spare: int) -> Ints:
        """Protects cached tokens from eviction until `release`. Returns their slots, then `spare` new ones."""
        path = self._pinned_path(tokens)
        for node in path:
            if not node.holders:
                del self._by_age[node]
                self._unheld -= len(node.slots)
            node.holders += 1
        if not self._evict_until_free(spare):
            raise ValueError("the step has pinned slots that it does not hold")
        self._unheld -= spare
        return np.concatenate([*(node.slots for node in path), self._allocator.take(spare)])

    def release(self, tokens: Ints, slots: Ints, held: int) -> None:
        """Undoes the `hold` of tokens[:held] that returned `slots`. Caches tokens[held:], and frees unused slots."""
        for node in self._walk(tokens[:held])[0]:
            node.holders -= 1
            self._unheld += 0 if node.holders else len(node.slots)
        self._unheld += len(slots) - held
        path = self._pinned_path(tokens)
        if (cached := _end_of(path)) < len(tokens):
            self._extend(path, tokens[cached:], slots[cached : len(tokens)].copy())
        self._allocator.give_back(np.concatenate([slots[held:cached], slots[len(tokens) :]]))

    def _pinned_path(self, tokens: Ints) -> list[_Node]:
        path, length = self._walk(tokens)
        if length < _end_of(path):
            path[-1] = self._split(path[-1], length)
        self._retain_more_for_late_hits(path)
        self._pin(path)
        self._last_path = path
        self._last_tokens = tokens.copy()
        return path

    def _extend(self, path: list[_Node], tokens: Ints, slots: Ints) -> None:
        siblings = path[-1].children if path else self._roots
        siblings[int(tokens[0])] = leaf = _Node(tokens.copy(), slots, _end_of(path) + len(tokens), siblings)
        path.append(leaf)
        self._pin(path)
        self._retained = max(self._least_retained, self._retained - len(tokens) / 2)

    def _retain_more_for_late_hits(self, path: list[_Node]) -> None:
        """Raises the eviction threshold for each old node in `path` that was over halfway to its eviction.

        A hit that late suggests that other prefixes are evicted just before their reuse.
        """
        most = 2 * self._allocator.used
        if self._retained >= most or not self._by_age:
            return
        halfway = (next(iter(self._by_age)).last_step + self._step) / 2
        late_before = min(halfway, self._call_starts[0])
        hits = sum(len(node.slots) for node in path if node.last_step < late_before and not node.holders)
        self._retained = min(most, self._retained + _RETAINED_PER_LATE_HIT * hits)

    def _walk(self, tokens: Ints) -> tuple[list[_Node], int]:
        """Returns the nodes along `tokens`, and how many tokens match. The last node may match only in part."""
        shared = common_prefix(self._last_tokens, tokens)
        path = self._last_path[: bisect_right(self._last_path, shared, key=attrgetter("end"))]
        children = path[-1].children if path else self._roots
        position = _end_of(path)
        while position < len(tokens) and (node := children.get(int(tokens[position]))):
            position += common_prefix(node.tokens, tokens[position:])
            path.append(node)
            if position < node.end:
                break
            children = node.children
        return path, position

    def _split(self, node: _Node, end: int) -> _Node:
        """Splits `node` at position `end`, and returns the new parent. `node` keeps the later tokens and its age."""
        length = len(node.tokens) - (node.end - end)
        head = _Node(node.tokens[:length].copy(), node.slots[:length].copy(), end, node.siblings)
        head.holders = node.holders
        head.last_step = node.last_step
        head.siblings[int(head.tokens[0])] = head
        node.tokens = node.tokens[length:].copy()
        node.slots = node.slots[length:].copy()
        node.siblings = head.children
        head.children[int(node.tokens[0])] = node
        return head

    def _pin(self, path: list[_Node]) -> None:
        for node in reversed(path):
            node.last_step = self._step
            if not node.holders:
                self._by_age[node] = None
                self._by_age.move_to_end(node)

    def _evict_until_free(self, count: int) -> bool:
        allocator = self._allocator
        while allocator.free < count or allocator.used + count > max(allocator.most_used, self._retained):
            oldest = next(iter(self._by_age), None)
            too_recent = self._step if allocator.free < count else self._call_starts[0]
            if oldest is None or oldest.last_step >= min(too_recent, self._step):
                return allocator.free >= count
            del self._by_age[oldest], oldest.siblings[int(oldest.tokens[0])]
            self._allocator.give_back(oldest.slots)
            if self.states:
                self.states.forget(oldest.slots)
        return True
