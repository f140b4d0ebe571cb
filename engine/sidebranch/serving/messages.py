"""The bodies of requests and replies, as the OpenAPI document shows them.

Texts and chats skip pydantic's validation. They go through the same checks as in the Python API, whose errors name the
response at fault. pydantic would also list every error in a large body, and stall the server meanwhile.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from sidebranch.errors import InputError
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.traits import RewardInfo
from sidebranch.runtime.stats import Stats

_PAIRS = (("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2"))


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Function(BaseModel):
    name: str
    arguments: dict[str, Any] | str | None = Field(None, description="An object, or its JSON text.")


class ToolCall(BaseModel):
    id: str | None = None
    type: str | None = None
    function: Function


class Typed(BaseModel):
    """A block of Anthropic's API, such as tool_use, or an item of the Responses API, such as function_call."""

    model_config = ConfigDict(extra="allow")
    type: str


class Message(BaseModel):
    """One turn of a chat. Any other field reaches the chat template as it is."""

    role: str
    content: str | list[TextPart | Typed] | None = None
    reasoning_content: str | None = Field(None, description="It may also be named reasoning or thinking.")
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Document(BaseModel):
    text: str


class Parts(BaseModel):
    """vLLM's form for a text in parts. It may have a message's other fields, apart from the role."""

    content: str | list[TextPart | Typed] | None


_Chat = list[Message | Typed]
_Turns = str | Message | _Chat
_Text = str | Document | Parts
_Texts = SkipValidation[_Text | list[_Text] | None]


class _Request(BaseModel):
    """Other servers' clients send fields that we have no use for, such as `model`."""

    model_config = ConfigDict(strict=True, extra="allow")


class ChatRequest(_Request):
    tools: SkipValidation[list[dict[str, Any]] | str | None] = Field(
        None, description="The schemas of the tools that every chat may call, or their JSON text."
    )
    chat_template_kwargs: SkipValidation[dict[str, Any] | str | None] = Field(
        None, description="Variables for the chat template, such as enable_thinking. They cannot replace it."
    )


class VllmRequest(ChatRequest):
    use_activation: bool | None = Field(None, description="As in vLLM, only false gives the raw score.")
    activation: bool | None = Field(None, description="An older name of use_activation.")
    softmax: bool | None = Field(None, description="An older name of use_activation.")
    normalize: bool | None = Field(None, description="An older name of use_activation.")

    def wants_sigmoid(self, default: bool) -> bool:
        names = ("use_activation", "activation", "softmax", "normalize")
        given = (getattr(self, name) for name in names if name in self.model_fields_set)
        return next((value for value in given if value is not None), default)


class RankingRequest(VllmRequest):
    instruction: str | None = Field(None, description="As in vLLM, this is the template's variable of that name.")


class PairsRequest(RankingRequest):
    """vLLM's score request, with one query for all documents, or one for each, under any of four pairs of names."""

    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = Field(None, description="Another name of documents.")
    text_1: _Texts = Field(None, description="Another name of queries.")
    text_2: _Texts = Field(None, description="The documents of text_1.")
    data_1: _Texts = Field(None, description="Another name of queries.")
    data_2: _Texts = Field(None, description="The documents of data_1.")

    @property
    def has_texts(self) -> bool:
        return any(getattr(self, name) is not None for pair in _PAIRS for name in pair)

    def find_texts(self) -> tuple[object, object]:
        """Returns the queries and the documents, under the first pair of names that vLLM would take."""
        for first, second in _PAIRS:
            if None not in (texts := (getattr(self, first), getattr(self, second))):
                return texts
        raise InputError(f"give {', or '.join(map(' and '.join, _PAIRS))}")


class ResponsesRequest(ChatRequest):
    model: str | None = Field(None, description="Picks one of several rewards, if the path does not.")
    prompts: SkipValidation[_Turns | list[_Turns] | None] = Field(
        None, description="One for all responses, or one for each."
    )
    responses: SkipValidation[list[_Turns] | None] = None
    columns: SkipValidation[dict[str, list[Any]] | None] = Field(
        None, description="One value for each response. Those named tools and chat_template_kwargs reach the template."
    )
    explain: bool | None = False
    turns: bool | None = Field(False, description="Also score each response as it is after each assistant turn.")
    top: int | None = Field(None, description="Score only this many of each prompt's responses, the best.")
    allow_gaps: bool | None = Field(
        False, description="For a trainer: a row that cannot be scored gets the floor, or null if its data is at fault."
    )
    rows: SkipValidation[dict[str, Any] | None] = Field(None, description="Private to sidebranch's client.")


class ScoreRequest(ResponsesRequest, PairsRequest):
    """With `responses`, it has `prompts` and none of vLLM's fields. Without them, it is a request of /score."""


@dataclass(frozen=True)
class Explained(Explanation):
    """An explanation, in which a missing value is null."""

    score: float | None  # type: ignore[assignment]
    parts: dict[str, float | None] = field(default_factory=dict)  # type: ignore[assignment]


class ScoreReply(BaseModel):
    scores: list[float | None] = Field(description="One is null only with allow_gaps or top.")
    turn_scores: list[list[float | None]] | None = Field(None, description="With turns: one for each assistant turn.")
    parts: dict[str, list[float | None]]
    explanations: list[Explained] | None = None
    truncated: list[int] = Field(description="The indices of the responses that were cut, or whose prompts were.")
    unscored: list[int] = Field(description="The indices of the responses that got null or the floor, or a part did.")
    warnings: list[str] = Field(description="Any other warnings that the library would give.")
    usage: Stats = Field(description="This request's tokens. A shared one is computed by the first that needs it.")
    fingerprint: str = Field(description="Changes with the reward's files and settings.")


class OpenRlhfRequest(_Request):
    query: SkipValidation[list[str]] = Field(description="Templated text: each prompt with its response.")
    prompts: SkipValidation[list[str] | None] = None
    labels: SkipValidation[list[Any] | None] = Field(
        None, description="For each query: the reward's one column, which may be a list, or an object of its columns."
    )


class OpenRlhfReply(BaseModel):
    rewards: list[float]
    scores: list[float]
    extra_logs: dict[str, float]


class PoolingRequest(VllmRequest):
    input: SkipValidation[str | list[str] | None] = Field(None, description="Templated text.")
    messages: SkipValidation[_Chat | None] = Field(None, description="A chat that ends with the response.")
    task: Literal["classify"] | None = None
    encoding_format: Literal["float"] | None = "float"


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0


class _VllmReply(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    usage: Usage


class Classified(BaseModel):
    index: int
    label: str | None = None
    probs: list[float]
    num_classes: int = 1


class ClassifyReply(_VllmReply):
    data: list[Classified]


class Pooled(BaseModel):
    index: int
    object: Literal["pooling"] = "pooling"
    data: list[float]


class PoolingReply(_VllmReply):
    data: list[Pooled]


class Scored(BaseModel):
    index: int
    object: Literal["score"] = "score"
    score: float


class PairsReply(_VllmReply):
    data: list[Scored]


class RerankRequest(RankingRequest):
    query: SkipValidation[_Text | Message | _Chat] = Field(description="A text, or the chat that the documents answer.")
    documents: SkipValidation[_Text | list[_Text]]
    top_n: int | None = Field(None, ge=0, description="0 is all.")
    return_documents: bool | None = True
    use_activation: bool | None = Field(False, description="Give the sigmoid of each score.")


class Reranked(BaseModel):
    index: int
    relevance_score: float
    document: SkipValidation[Document | None] = None


class RerankReply(_VllmReply):
    results: list[Reranked]


class ServedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "sidebranch"
    reward: RewardInfo = Field(description="For sidebranch's client.")
    path: str = Field("", description="What to add to this URL to reach the reward's routes.")
    max_body: int
    max_queue: int
    max_model_len: int | None = Field(description="A teacher's longest sequence.")


class ModelsReply(BaseModel):
    object: Literal["list"] = "list"
    data: list[ServedModel]


class Cause(BaseModel):
    message: str
    code: int
    index: int | None = Field(None, description="The response at fault.")


class ErrorReply(BaseModel):
    error: Cause
