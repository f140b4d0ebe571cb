"""The options of `load`, each declared once.

`load`'s signature, the commands' flags, the keys of recipes, the checks and the fingerprint all follow from these.
An option's annotation is its pydantic type, which `keys.check_options` applies. `--help` imports this module, so the
module itself must not import pydantic, which takes about 0.1 s.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from sidebranch.config import values

DtypeName = Literal["auto", "float32", "bfloat16", "float16", "float8"]
BackendName = Literal["auto", "triton", "torch", "transformers"]


class Scope(Enum):
    """What an option applies to."""

    PROCESS = auto()  # every model that a command loads, such as a teacher or a judge in training
    REWARD = auto()  # a reward, including every part if it is a weighted sum of rewards
    MODEL = auto()  # one model, so a weighted sum of rewards cannot take the option
    WHOLE = auto()  # the top-level reward only, and not the parts of a sum


@dataclass(frozen=True)
class Declaration:
    flag_type: type  # the value's type on the command line
    help: str
    scope: Scope = Scope.PROCESS
    affects_scores: bool = True


def _option(default: Any, flag_type: type, help: str, scope: Scope = Scope.PROCESS, affects_scores: bool = True) -> Any:
    return field(default=default, metadata={"declaration": Declaration(flag_type, help, scope, affects_scores)})


@dataclass(frozen=True)
class Options:
    """The options of a reward that runs in this process."""

    reference: values.Reference | None = _option(
        None, str, "Makes the model a DPO policy, and names its reference model; 'none' uses none.", Scope.MODEL
    )
    device: values.Device = _option(
        "auto", str, "cpu, cuda or cuda:N; by default, a GPU if there is one.", affects_scores=False
    )
    dtype: values.Dtype = _option(
        "auto",
        str,
        "float32, bfloat16, float16 or float8; by default, bfloat16 on a GPU and float32 on a CPU.",
        affects_scores=False,  # The fingerprint holds the resolved dtype instead, since this may be "auto".
    )
    tensor_parallel: values.Count = _option(
        1,
        int,
        "How many GPUs share each decoder, counting up from the device. On a CPU they are processes.",
        affects_scores=False,
    )
    backend: BackendName = _option(
        "auto",
        str,
        "triton, torch or transformers; by default, triton on a GPU and torch on a CPU, if they run the model.",
        affects_scores=False,
    )
    max_length: values.Count | None = _option(
        None, int, "The most tokens in a sequence; by default, the model's limit.", Scope.REWARD
    )
    overflow: Literal["error", "truncate"] | None = _option(
        None, str, "error or truncate, for a longer sequence. By default, embedders read it in windows."
    )
    memory_limit: values.Size | None = _option(
        None,
        str,
        "The most memory for the KV pool and activations: bytes, or a size such as 4GB or 4GiB.",
        affects_scores=False,
    )
    streams: bool = _option(True, bool, "Overlap work on several CUDA streams (the default).", affects_scores=False)
    graphs: bool = _option(True, bool, "Replay steps as CUDA graphs (the default).", affects_scores=False)
    revision: values.Text | None = _option(None, str, "The model's hub branch, tag or commit.", Scope.MODEL)
    chat_template: values.Template | None = _option(
        None, str, "Jinja text, or its file's path, to use in place of the model's template.", Scope.REWARD
    )
    chat_template_kwargs: values.Variables | None = _option(
        None, str, "Variables for the chat template, such as enable_thinking.", Scope.REWARD
    )
    tools: values.Tools | None = _option(
        None, str, "The tools' schemas, or a JSON file of them, for rows that have no tools column.", Scope.REWARD
    )
    reasoning: Literal["keep", "drop"] = _option(
        "keep", str, "keep (the default) or drop: whether a model reads a response's reasoning.", Scope.REWARD
    )
    templated: bool = _option(False, bool, "The text is already rendered; read it joined.", Scope.REWARD)
    label: values.CheckedLater[str | int | Mapping[str | int, float] | Sequence[float]] | None = _option(
        None, str, "For a head with several outputs: one's name or number, or a weight for each.", Scope.MODEL
    )
    trust_remote_code: bool = _option(
        False, bool, "Run the code in the model's folder, and let that name files outside it."
    )
    name: values.Name | None = _option(
        None,
        str,
        "The reward's name in logs; by default, its recipe's or its model's.",
        Scope.WHOLE,
        affects_scores=False,
    )
    floor: values.Score | None = _option(
        None,
        float,
        "What a trainer gets for a response that cannot be scored; by default, less than any real score.",
        Scope.REWARD,
        affects_scores=False,
    )

    def __post_init__(self) -> None:
        for name in ("chat_template_kwargs", "tools"):  # An empty value must have the same fingerprint as None.
            object.__setattr__(self, name, getattr(self, name) or None)


@dataclass(frozen=True)
class ClientOptions:
    """The options of a reward that a server runs."""

    # `read_api_key` checks the key, with a message that does not show it.
    api_key: values.CheckedLater[str] | None = _option(None, str, "A server's key; by default, SIDEBRANCH_API_KEY.")
    timeout: values.Seconds = _option(600, float, "Seconds to wait for each of a server's replies.")


def _declarations(options: Any) -> dict[str, Declaration]:
    return {option.name: option.metadata["declaration"] for option in fields(options)}


LOCAL_OPTIONS = _declarations(Options)
CLIENT_OPTIONS = _declarations(ClientOptions)
ALL_OPTIONS = LOCAL_OPTIONS | CLIENT_OPTIONS
EVERY_KINDS_OPTIONS = ("name", "floor", "tools")  # Rule-based rewards and clients of a server take these options too.


def options_in(*scopes: Scope) -> list[str]:
    return [name for name, declared in LOCAL_OPTIONS.items() if declared.scope in scopes]
