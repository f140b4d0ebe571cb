"""The DPO implicit reward: Σ log π(token) - log π_ref(token), over the tokens that the policy wrote.

With no reference model, the score is the mean log π of those tokens. `log_probs` gives the terms of the sum.
"""

from dataclasses import replace

import numpy as np

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import ModelName
from sidebranch.errors import ResponseError, RowError
from sidebranch.planning.request import Floats, Ints, Readout, Request, TopLogProbs, next_token_request
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call, cached_for_more_turns
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.rewards.results import Result, notices_of
from sidebranch.rewards.setup import Setup
from sidebranch.rows import Rows, all_good, each
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import ModelHandle, Role
from sidebranch.text.encoding import Encoded

# The fraction of the vocabulary that policy and reference must share. Fine-tuning may add or rename a few tokens.
_SHARED_VOCABULARY = 0.95


class ImplicitReward(Evaluator):
    class Keys(ModelKeys):
        reference: ModelName | None = None

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        reference = setup.options.reference
        if reference is None:
            raise recipe.error('an implicit reward needs a reference: a model, or "none"')
        models = [setup.model] if reference == "none" else [setup.model, setup.other_model(reference)]
        for other in models[1:]:
            _check_same_vocabulary(setup.model.checkpoint, other.checkpoint)
        self._encoder = replace(setup.chat_encoder(*models), finds_authors=True)
        parts = ["policy", "reference"][: len(models)]
        marker = self._encoder.template.reply_marker
        self.traits = replace(self.traits, reply_marker=marker, parts=parts, max_model_len=self._encoder.max_length)
        self.limits = Interval() if len(models) > 1 else Interval(high=0)
        self._models = setup.load_models([Role(model, {Readout.LOG_PROB}) for model in models])

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        encoder = self._encoder.reading(chunk.form)
        encoded = encoder.encode_rows(chunk.exchanges, fails_fast=chunk.fails_fast)

        def result(sequence: Encoded, log_probs: list[Floats]) -> Result:
            policy, *reference = (float(_at_most_zero(values).sum(dtype=np.float64)) for values in log_probs)
            parts = (
                {"policy": policy, "reference": -reference[0]} if reference else {"policy": policy / len(log_probs[0])}
            )
            notices = notices_of(sequence, encoder.max_length)
            return Result(sum(parts.values()), parts, chunk.token_details(sequence.ids), notices)

        return each(result, encoded, job.run(cached_for_more_turns(chunk, each(self._requests, encoded)), chunk.screen))

    def log_probs(self, call: LogProbCall, job: Job) -> list[LogProbs]:
        limit = self._encoder.max_length
        for index, sequence in enumerate(call.sequences):
            if len(sequence) > limit:
                raise ResponseError(index, f"has {len(sequence):,} tokens with its prompt, but max_length is {limit:,}")
        policy = TopLogProbs(int(call.top_k), float(call.temperature))
        readouts = [policy, replace(policy, k=0)] if call.with_reference else [policy]

        def request(sequence: Ints, start: int, model: ModelHandle, readout: TopLogProbs) -> Request:
            plain = next_token_request(sequence, start, start, model.number)
            return replace(plain, readout=readout, grows_from=len(sequence) if call.shares_rows else 0)

        groups = [
            [request(sequence, start, *pair) for pair in zip(self._models, readouts, strict=False)]
            for sequence, start in zip(call.sequences, call.starts, strict=True)
        ]
        found = all_good(job.run_once(groups, all_good))
        found.reverse()  # Popping frees each packed result as soon as it is copied.
        return [_unpack(group[0], policy.k, *found.pop()) for group in groups]

    def _requests(self, sequence: Encoded) -> list[Request]:
        start = sequence.prompt_length
        requests = [next_token_request(sequence.ids, start, start, model.number) for model in self._models]
        if sequence.is_environment is not None:
            tokens = np.flatnonzero(~sequence.is_environment[max(start, 1) :]) + max(start, 1)
            positions = (tokens - 1).astype(np.int32)
            targets = sequence.ids[tokens]
            requests = [replace(request, positions=positions, targets=targets) for request in requests]
        # An empty response has no mean log-probability, and a score of 0 would beat every real response.
        if len(requests) == 1 and not len(requests[0].positions):
            raise RowError("has no tokens, so it has no mean log-probability")
        return requests


def _unpack(request: Request, k: int, policy: Floats, reference: Floats | None = None) -> LogProbs:
    """Splits the results of the `TopLogProbs` read-out into arrays that the caller owns."""
    assert request.targets is not None
    policy = policy.reshape(len(request.targets), 1 + 2 * k)  # A result with no positions has no columns.
    values = _at_most_zero(policy[:, 0])
    top_values = policy[:, 1 : 1 + k].copy()
    top_ids = policy[:, 1 + k :].astype(np.int32)
    # The kernel sums a target's logit in another order, so the two values of one token could differ by rounding.
    rows, ranks = np.nonzero(top_ids == request.targets[:, None])
    values[rows] = top_values[rows, ranks]
    return LogProbs(values, top_ids, top_values, None if reference is None else _at_most_zero(reference.ravel()))


def _at_most_zero(log_probs: Floats) -> Floats:
    """Returns a clipped copy. A target's logit and its row's total round apart, so a sure token's can be above 0."""
    return np.minimum(log_probs, np.float32(0))


def _check_same_vocabulary(policy: Checkpoint, reference: Checkpoint) -> None:
    """Raises if the policy's and the reference's vocabularies differ, since both are given the policy's token ids."""
    if not reference.has_tokenizer:
        return
    first = policy.tokenizer.get_vocab().items()
    second = reference.tokenizer.get_vocab().items()
    if len(first & second) < _SHARED_VOCABULARY * min(len(first), len(second)):
        raise reference.error(f"has another vocabulary than {policy.name}, so it cannot be its reference")
