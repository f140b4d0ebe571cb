"""The options of `load`. Each is declared once, here.

`load`'s signature, the commands' flags, the keys of recipes, the checks and the fingerprint all follow from these.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from numbers import Real
from typing import Any

from sidebranch.errors import InputError, check_choice


class Scope(Enum):
    """What an option applies to."""

    PROCESS = auto()  # It holds for every model that a command loads, such as a teacher or a judge in training.
    REWARD = auto()  # It holds for a reward, and for all parts of a sum.
    MODEL = auto()  # It describes one model, so a sum cannot take it.
    WHOLE = auto()  # It describes the reward that is loaded, and does not pass to a sum's parts.


@dataclass(frozen=True)
class Declaration:
    type: type  # of its value in a recipe and on the command line; `object` leaves that to parsing.py and `check`
    help: str
    scope: Scope = Scope.PROCESS
    affects_scores: bool = True
    check: Callable[[str, Any], None] | None = None  # It is given the name, and a value that is not None.


def _option(default: Any, value_type: type, help: str, scope: Scope = Scope.PROCESS, **details: Any) -> Any:
    return field(default=default, metadata={"declaration": Declaration(value_type, help, scope, **details)})


def _one_of(*choices: str) -> Callable[[str, Any], None]:
    return lambda name, value: check_choice(name, str(value).removeprefix("torch."), list(choices))


def _positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a positive whole number, not {value!r}")


def _boolean(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")


def _switch(name: str, value: Any) -> None:
    """Any text would count as true. 0 and 1 pass, as the first release took them."""
    if value not in (False, True):
        raise InputError(f"{name} must be True or False, not {value!r}")


def _seconds(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise InputError(f"{name} must be a number of seconds above 0, not {value!r}")


def _number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= 1e30:
        raise InputError(f"{name} must be a finite number, not {value!r}")


def _text(name: str, value: Any) -> None:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise InputError(f"{name} must be some printable text, not {value!r}")


class _Checked:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_option(name, value)


@dataclass(frozen=True)
class Options(_Checked):
    """The options of a reward that runs in this process."""

    reference: str | os.PathLike[str] | None = _option(
        None, str, "Makes the model a DPO policy, and names its reference model; 'none' uses none.", Scope.MODEL
    )
    device: str = _option("auto", str, "cpu, cuda or cuda:N; by default, a GPU if there is one.", affects_scores=False)
    dtype: str = _option(
        "auto",
        str,
        "float32, bfloat16 or float16; by default, bfloat16 on a GPU and float32 on a CPU.",
        affects_scores=False,  # The fingerprint has the dtype that was chosen instead.
        check=_one_of("auto", "float32", "bfloat16", "float16"),
    )
    backend: str = _option(
        "auto",
        str,
        "triton, torch or transformers; by default, triton on a GPU and torch on a CPU, if they run the model.",
        affects_scores=False,
        check=_one_of("auto", "triton", "torch", "transformers"),
    )
    max_length: int | None = _option(
        None, int, "The most tokens in a sequence; by default, the model's limit.", Scope.REWARD, check=_positive
    )
    overflow: str | None = _option(
        None,
        str,
        "error or truncate, for a longer sequence. By default, embedders read it in windows.",
        check=_one_of("error", "truncate"),
    )
    memory_limit: int | None = _option(
        None,
        object,
        "The most memory for the KV pool and activations: bytes, or a size such as 4GB or 4GiB.",
        affects_scores=False,
        check=_positive,
    )
    streams: bool = _option(
        True, bool, "Overlap work on several CUDA streams (the default).", affects_scores=False, check=_switch
    )
    graphs: bool = _option(
        True, bool, "Replay steps as CUDA graphs (the default).", affects_scores=False, check=_switch
    )
    revision: str | None = _option(None, str, "The model's hub branch, tag or commit.", Scope.MODEL)
    chat_template: str | None = _option(
        None, str, "Jinja text, or its file's path, to use in place of the model's template.", Scope.REWARD
    )
    chat_template_kwargs: Mapping[str, Any] | None = _option(
        None,
        object,
        "Variables for the chat template, such as enable_thinking.",
        Scope.REWARD,
    )
    tools: Sequence[Any] | None = _option(
        None, object, "The tools' schemas, or a JSON file of them, for rows that have no tools column.", Scope.REWARD
    )
    reasoning: str = _option(
        "keep",
        str,
        "keep (the default) or drop: whether a model reads a response's reasoning.",
        Scope.REWARD,
        check=_one_of("keep", "drop"),
    )
    templated: bool = _option(False, bool, "The text is already rendered; read it joined.", Scope.REWARD, check=_switch)
    label: str | int | Mapping[str | int, float] | Sequence[float] | None = _option(
        None, object, "For a head with several outputs: one's name or number, or a weight for each.", Scope.MODEL
    )
    trust_remote_code: bool = _option(
        False, bool, "Run the code in the model's folder, and let that name files outside it.", check=_boolean
    )
    name: str | None = _option(
        None,
        str,
        "The reward's name in logs; by default, its recipe's or its model's.",
        Scope.WHOLE,
        affects_scores=False,
        check=_text,
    )
    floor: float | None = _option(
        None,
        float,
        "What a trainer gets for a response that cannot be scored; by default, less than any real score.",
        Scope.REWARD,
        affects_scores=False,
        check=_number,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("chat_template_kwargs", "tools"):  # The fingerprint needs one form that means none.
            object.__setattr__(self, name, getattr(self, name) or None)


@dataclass(frozen=True)
class ClientOptions(_Checked):
    """The options of a reward that a server runs."""

    api_key: str | None = _option(None, str, "A server's key; by default, SIDEBRANCH_API_KEY.")
    timeout: float = _option(600, float, "Seconds to wait for each of a server's replies.", check=_seconds)


def _declarations(options: Any) -> dict[str, Declaration]:
    return {option.name: option.metadata["declaration"] for option in fields(options)}


LOCAL_OPTIONS, CLIENT_OPTIONS = _declarations(Options), _declarations(ClientOptions)
EVERY_KINDS_OPTIONS = ("name", "floor", "tools")  # A rule and a server's URL take these too.
ALL_OPTIONS = LOCAL_OPTIONS | CLIENT_OPTIONS


def check_option(name: str, value: Any) -> None:
    if value is not None and (check := ALL_OPTIONS[name].check):
        check(name, value)


def options_in(*scopes: Scope) -> list[str]:
    return [name for name, declared in LOCAL_OPTIONS.items() if declared.scope in scopes]
