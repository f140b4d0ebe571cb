"""The requests for log-probabilities (ours, vLLM's and SGLang's), and the call that each one makes.

Token ids skip pydantic's validation, which would list every error in a large body and stall the server meanwhile.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from sidebranch.errors import InputError, blaming
from sidebranch.rewards.log_prob_wire import count_values
from sidebranch.rewards.log_probs import MOST_TOP_K, LogProbCall, make_log_prob_call, read_ids

_Ids = SkipValidation[list[int] | list[list[int]] | None]
_TopK = Annotated[int | None, Field(ge=0, le=MOST_TOP_K)]
_MaxTokens = Annotated[int | None, Field(description="It must be 0 or 1. No token is generated.")]

# These fields of vLLM and SGLang act only on generated tokens, or on scheduling and logs.
_IGNORED = frozenset(
    """
    top_p top_k min_p seed sampling_seed presence_penalty frequency_penalty repetition_penalty length_penalty
    logit_bias allowed_token_ids bad_words stop stop_token_ids stop_regex ignore_eos min_tokens min_new_tokens
    include_stop_str_in_output no_stop_trim skip_special_tokens spaces_between_special_tokens add_special_tokens
    detokenize model user priority request_id rid session_id routing_key cache_salt extra_key log_metrics
    """.split()  # noqa: SIM905
)
# Any other unknown field is refused, unless it has one of these values, or one in `_HARMLESS`.
_UNSET: tuple[Any, ...] = (None, False, "", [], {})
_HARMLESS = {"n": 1, "best_of": 1, "truncate_prompt_tokens": -1, "output_mode": "tokens"}


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    ignored: ClassVar[frozenset[str]] = _IGNORED

    def check_unknown(self) -> None:
        """Refuses the fields that could ask for other values than the reply would hold."""
        for name, value in (self.model_extra or {}).items():
            harmless = (*_UNSET, _HARMLESS.get(name))
            if name not in self.ignored and not any(type(value) is type(each) and value == each for each in harmless):
                raise InputError(
                    f"{name!r:.80} is not supported; this route gives only the given ids' log-probabilities"
                )


class IdsRequest(_Fields):
    """A request for log-probabilities. It is measured before its ids are read, so that a large one fails quickly."""

    @abstractmethod
    def count(self) -> int:
        """Returns the number of sequences."""

    @abstractmethod
    def values(self) -> int:
        """Returns the size that the server limits."""

    @abstractmethod
    def make_call(self) -> LogProbCall: ...


class LogProbsRequest(IdsRequest):
    """The arguments of `log_probs`."""

    ignored = frozenset(["model"])

    prompt_ids: _Ids = Field(description="One list for all responses, or one for each.")
    response_ids: SkipValidation[list[list[int]]]
    top_k: _TopK = 0
    temperature: float = 1.0
    with_reference: bool = Field(True, description="Private to sidebranch's client.")
    shares_rows: bool = Field(False, description="Private to sidebranch's client.")

    def count(self) -> int:
        return _length(self.response_ids)

    def values(self) -> int:
        prompts = _tokens(self.prompt_ids) * (1 if _is_batch(self.prompt_ids) else self.count())
        responses = _tokens(self.response_ids)
        return count_values(prompts + responses, responses, self.top_k or 0)

    def make_call(self) -> LogProbCall:
        self.check_unknown()
        prompts: Any = self.prompt_ids
        call = make_log_prob_call(prompts, self.response_ids, self.top_k or 0, self.temperature)
        return replace(call, with_reference=self.with_reference, shares_rows=self.shares_rows)


class _Sampling(_Fields):
    temperature: float | None = Field(default=None, description="As in vLLM and SGLang, it does not apply to the ids.")


class TeacherRequest(IdsRequest):
    """Another server's request, which has whole sequences, and does not say where their prompts end."""

    ids_field: ClassVar[str]

    @property
    @abstractmethod
    def sampling(self) -> _Sampling: ...

    @property
    @abstractmethod
    def k(self) -> int: ...

    @abstractmethod
    def first_row(self) -> int:
        """Checks the protocol's own fields, and returns the first position whose log-probability is wanted."""

    @property
    def is_batch(self) -> bool:
        return _is_batch(getattr(self, self.ids_field))

    def count(self) -> int:
        return len(getattr(self, self.ids_field)) if self.is_batch else 1

    def values(self) -> int:
        tokens = _tokens(getattr(self, self.ids_field))
        return count_values(tokens, tokens, self.k)

    def make_call(self) -> LogProbCall:
        start = self.first_row()
        if (given := getattr(self, self.ids_field)) is None:
            raise InputError(f"{self.ids_field} is required, since this route takes only token ids")
        self.check_unknown()
        self.sampling.check_unknown()
        sequences = []
        for index, ids in enumerate(given if self.is_batch else [given]):
            with blaming(index):
                sequences.append(read_ids(ids, self.ids_field))
                if len(sequences[-1]) < start:
                    raise InputError(
                        f"logprob_start_len is past the end of its {len(ids):,} tokens" if ids else "is empty"
                    )
        return LogProbCall(sequences, [start] * len(sequences), self.k, with_reference=False, shares_rows=True)


class VllmSampling(_Sampling):
    max_tokens: _MaxTokens = None
    prompt_logprobs: _TopK = None


class _VllmRequest(TeacherRequest):
    @property
    @abstractmethod
    def sampling(self) -> VllmSampling: ...

    @property
    def k(self) -> int:
        return self.sampling.prompt_logprobs or 0

    def first_row(self) -> int:
        _check_generates_nothing("max_tokens", self.sampling.max_tokens)
        if self.sampling.prompt_logprobs is None:
            raise InputError("prompt_logprobs is required, since this server generates nothing")
        return 1


class CompletionRequest(_VllmRequest, VllmSampling):
    """vLLM's completion request, as TRL sends it."""

    ids_field = "prompt"

    prompt: _Ids = None

    @property
    def sampling(self) -> VllmSampling:
        return self


class TokensRequest(_VllmRequest):
    """vLLM's request of tokens in and tokens out, as prime-rl sends it."""

    ids_field = "token_ids"

    token_ids: SkipValidation[list[int] | None] = None
    sampling_params: VllmSampling = VllmSampling()

    @property
    def sampling(self) -> VllmSampling:
        return self.sampling_params

    @property
    def is_batch(self) -> bool:
        return False


class SglangSampling(_Sampling):
    max_new_tokens: _MaxTokens = None


class SglangRequest(TeacherRequest):
    """SGLang's native request, as slime sends it."""

    ids_field = "input_ids"

    input_ids: _Ids = None
    sampling_params: SglangSampling = SglangSampling()
    return_logprob: bool | None = Field(None, description="It must be true.")
    logprob_start_len: int | None = Field(None, description="The position of the first entry, whose value is null.")
    top_logprobs_num: _TopK = None

    @property
    def sampling(self) -> SglangSampling:
        return self.sampling_params

    @property
    def k(self) -> int:
        return self.top_logprobs_num or 0

    def first_row(self) -> int:
        _check_generates_nothing("max_new_tokens", self.sampling.max_new_tokens)
        if not self.return_logprob or self.logprob_start_len is None or self.logprob_start_len < 0:
            raise InputError("send return_logprob: true and logprob_start_len: 0 or more, since nothing is generated")
        return self.logprob_start_len + 1


def _check_generates_nothing(name: str, max_tokens: int | None) -> None:
    if max_tokens not in (0, 1):  # An absent limit asks the other servers for many tokens.
        raise InputError(f"{name} must be given as 0 or 1, since this server generates nothing")


def _is_batch(ids: object) -> bool:
    return isinstance(ids, list) and bool(ids) and isinstance(ids[0], list)


def _length(value: object) -> int:
    return len(value) if isinstance(value, list) else 0


def _tokens(ids: Any) -> int:
    return sum(map(_length, ids)) if _is_batch(ids) else _length(ids)
