"""Builds the requests that generate a structural reward's analyses of a chat: one per side branch, such as a fact
check.

Each branch's instruction comes after the chat, so the chat is a prefix that all branches share.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError, ModelError
from sidebranch.planning.request import Generated, Generation, Ints, Readout
from sidebranch.rewards.sampling import SamplingParams, encode_for_generation, turn_length, with_reserved_tokens
from sidebranch.rewards.structural.branches import SideBranch, read_layout
from sidebranch.rewards.structural.knowledge import Knowledge
from sidebranch.rows import Rows, each
from sidebranch.runtime.loading import Role
from sidebranch.runtime.paths import DecoderCheckpoint
from sidebranch.runtime.weight_checks import read_adapter_for
from sidebranch.text.chats import Chat, Exchange
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.rendering import SAMPLE
from sidebranch.text.tokenizing import BOUNDARY_TOKENS

# The most passages to retrieve for a response, and the most tokens that they may take. Do not change these: saved
# models were trained with them.
_PASSAGES, _PASSAGE_TOKENS = 3, 512


class BranchWriter:
    def __init__(
        self,
        recipe: Recipe,
        branches: Sequence[SideBranch],
        sampling_params: SamplingParams,
        model: DecoderCheckpoint,
        encoder: ChatEncoder,
    ) -> None:
        self.branches = branches
        self.sampling_params = sampling_params
        self.model = model
        self._template = encoder.template
        self._heading = read_layout(recipe).before_passages
        self._knowledge = Knowledge(recipe.settings["knowledge"]) if "knowledge" in recipe.settings else None
        folders = list(dict.fromkeys(branch.adapter for branch in branches if branch.adapter))
        self._adapters = [read_adapter_for(folder, model.checkpoint, model.architecture) for folder in folders]
        self._numbers = [folders.index(branch.adapter) + 1 if branch.adapter else 0 for branch in branches]
        turns = [turn_length(self._template, branch.instruction, is_prompt=True) for branch in branches]
        for branch, number, turn in zip(branches, self._numbers, turns, strict=True):
            if number:
                self._check_invocation(branch, self._adapters[number - 1], turn)

        # Reserve room for the longest possible retrieved passages, so that all responses to a prompt are truncated
        # alike.
        passages = _PASSAGE_TOKENS + BOUNDARY_TOKENS if self._knowledge and encoder.truncate else 0
        longest = max(turn + (passages if branch.retrieve else 0) for turn, branch in zip(turns, branches, strict=True))
        self.encoder = with_reserved_tokens(encoder, longest + sampling_params.max_new_tokens, recipe, model)
        self.role = Role(model, {Readout.NEXT_TOKEN}, self._adapters)
        self.decoding = sampling_params.decoding(model, self._template.end_of_turn_token("assistant"))

    def chats(self, exchange: Exchange) -> list[Chat]:
        """Returns, for each side branch, the chat with that branch's instruction appended as a user message."""
        chat = [*exchange.prompt, *exchange.response]
        passages = self._retrieve(exchange)
        return [
            self._template.with_user_turn(chat, (passages if branch.retrieve else "") + branch.instruction)
            for branch in self.branches
        ]

    def requests(self, exchanges: Rows[Exchange], model: int = 0) -> Rows[list[Generation]]:
        def render(exchange: Exchange) -> list[str]:
            template = self._template.with_variables(exchange.variables)
            return [template.render(chat, is_prompt=True) for chat in self.chats(exchange)]

        def generations(group: list[Ints]) -> list[Generation]:
            return [self._request(ids, number, model) for ids, number in zip(group, self._numbers, strict=True)]

        return each(
            generations,
            encode_for_generation(self.encoder, each(render, exchanges), self.sampling_params.max_new_tokens),
        )

    def text(self, result: Generated) -> str:
        return self._template.pieces.decode(result.text_tokens).strip()

    def _retrieve(self, exchange: Exchange) -> str:
        """Searches the knowledge file for the response and its prompt, and returns the best passages as one text.

        All side branches that use retrieval get this same text, so they share its KV cache.
        """
        if self._knowledge is None:
            return ""
        query = " ".join(turn["content"] for turn in (*exchange.response, exchange.prompt[-1]))
        block = self._heading
        for passage in self._knowledge.search(query, _PASSAGES):
            if len(self._template.pieces.token_starts(f"{block}\n- {passage}\n\n")) <= _PASSAGE_TOKENS:
                block += f"\n- {passage}"
        return "" if block == self._heading else f"{block}\n\n"

    def _request(self, ids: Ints, number: int, model: int) -> Generation:
        adapter = self._adapters[number - 1] if number else None
        start = _last_start(ids, adapter.invocation) if adapter and adapter.invocation else 0
        if start is None:
            raise InputError(f"the invocation tokens of {adapter and adapter.folder} merge with the text before them")
        return Generation(ids, self.sampling_params.seed_of(ids), number, start, model)

    def _check_invocation(self, branch: SideBranch, adapter: Adapter, turn: int) -> None:
        """Raises if an activated LoRA (aLoRA) has invocation tokens that the side branch's instruction does not
        contain.

        Without them, PEFT would use the base model, or activate the adapter wherever a response happens to contain
        them.
        """
        if adapter.invocation is None:
            return
        sample = self._template.render(self._template.with_user_turn(SAMPLE, branch.instruction), is_prompt=True)
        [ids] = self._template.encode([sample], is_prompt=True)
        start = _last_start(ids, adapter.invocation)
        if start is None or start + len(adapter.invocation) <= len(ids) - turn:
            text = self._template.pieces.decode(np.array(adapter.invocation), keep_special=True)
            raise ModelError(
                f"{adapter.folder}: this activated LoRA starts at the tokens {list(adapter.invocation)} ({text!r}), "
                f"which the instruction of the branch {branch.name} does not hold; add that text to it"
            )


def _last_start(ids: Ints, wanted: tuple[int, ...]) -> int | None:
    if len(wanted) > len(ids):
        return None
    starts = np.flatnonzero((sliding_window_view(ids, len(wanted)) == wanted).all(1))
    return int(starts[-1]) if len(starts) else None
