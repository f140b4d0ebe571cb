"""The DPO implicit reward: Σ log π(token) - log π_ref(token) over the response, or with no reference, mean log π."""

import numpy as np

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.config.keys import MODEL_KEYS, ModelName
from sidebranch.config.recipe import Recipe
from sidebranch.errors import ResponseError
from sidebranch.planning.request import Readout, next_token_request
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Evaluation
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.text.encoding import find_notices, find_truncation

_SHARED_VOCABULARY = 0.95  # Fine-tuning may add or rename a few tokens.
_LONGEST_HEADER = 8  # A generation prompt may end in a few extra tokens, such as an opening <think>.
_PROMPT_SCORED = (
    "the chat template renders a prompt differently once a response follows it, so part of the prompt is scored as "
    "response; Mistral's does this with a system message, which you can move into the user's turn"
)
_TEXT_MERGES = (
    "a templated prompt ends in other tokens once its response follows it, so part of the prompt is scored as "
    "response; end each prompt where generation starts"
)


class ImplicitReward(Reward):
    keys = {**MODEL_KEYS, "reference": ModelName}

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        reference = setup.options.reference
        if reference is None:
            raise recipe.error('an implicit reward needs a reference: a model, or "none"')
        models = [setup.model] if reference == "none" else [setup.model, setup.other_model(reference)]
        for other in models[1:]:
            _check_same_vocabulary(setup.model.checkpoint, other.checkpoint)
        self._encoder = setup.chat_encoder(*models)
        self.traits = Traits(reply_marker=self._encoder.template.reply_marker)
        self._models = setup.add_decoders([Role(model, {Readout.LOG_PROB}) for model in models])

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        encoder = self._encoder.reading(chunk.form)
        encoded = encoder.encode(chunk.exchanges)
        groups = [
            [next_token_request(seq.ids, seq.prompt_length, seq.prompt_length, model) for model in self._models]
            for seq in encoded
        ]
        lengths = np.array([len(requests[0].positions) for requests in groups])
        if len(self._models) == 1 and not lengths.all():  # A score of 0 would beat every real response.
            raise ResponseError(int(lengths.argmin()), "has no tokens, so it has no mean log-probability")

        sums = [[log_probs.sum(dtype=np.float64) for log_probs in results] for results in job.run(groups)]
        policy, *reference = np.array(sums).reshape(len(encoded), len(self._models)).T
        parts = {"policy": policy, "reference": -reference[0]} if reference else {"policy": policy / lengths}
        slack, warning = (1, _TEXT_MERGES) if encoder.template.is_templated else (_LONGEST_HEADER, _PROMPT_SCORED)
        return Evaluation(
            np.sum(list(parts.values()), axis=0).astype(np.float32),
            parts={name: values.astype(np.float32) for name, values in parts.items()},
            details=chunk.sequences_read(sequence.ids for sequence in encoded),
            truncations=[find_truncation(encoded, encoder.max_length)],
            notices=[*find_notices(encoded), *[warning] * any(sequence.prompt_rest > slack for sequence in encoded)],
        )


def _check_same_vocabulary(policy: Checkpoint, reference: Checkpoint) -> None:
    """Both models read the policy's ids, which mean nothing to a model of another vocabulary."""
    if not reference.has_tokenizer:
        return
    first, second = policy.tokenizer.get_vocab().items(), reference.tokenizer.get_vocab().items()
    if len(first & second) < _SHARED_VOCABULARY * min(len(first), len(second)):
        raise reference.error(f"has another vocabulary than {policy.name}, so it cannot be its reference")
