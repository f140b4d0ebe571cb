"""The pydantic types of options and recipe keys, and the translation of pydantic's errors into one-line messages."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    SkipValidation,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from sidebranch.config.option_files import locate_messages, locate_template, locate_tools
from sidebranch.config.options import DtypeName
from sidebranch.errors import InputError
from sidebranch.text.variables import check_variables

_LARGEST_NUMBER = 1e30
# ByteSize ignores trailing text, and would read "4,5GB" as 4 bytes, so only these forms reach it.
_SIZE = re.compile(r"\d[\d_]{0,30}((\.\d+)? *[kmgt]i?b| *b?)", re.IGNORECASE | re.ASCII)
# The wording after "must be" in an error message, for each of pydantic's type errors.
_EXPECTED = {
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a table",
}
_Value = TypeVar("_Value")


class Table(BaseModel):
    """The base model for a recipe's TOML table. Validation is strict: "3" is not a number, and 1 is not a boolean."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)


def check_table(table: Mapping[str, Any], schema: type[Table], folder: Path) -> dict[str, Any]:
    """Returns the table's validated values, without those that are None. Paths are resolved against `folder`."""
    try:
        checked = schema.model_validate(table, context=folder)
    except ValidationError as error:
        # An unknown key is reported first, since a misspelling is the likeliest cause of any other error.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise InputError(_describe(first, table, list(schema.model_fields))) from None
    return {key: getattr(checked, key) for key, value in table.items() if value is not None}


def _describe(error: ErrorDetails, table: Mapping[str, Any], known: list[str]) -> str:
    key = str(error["loc"][0])
    match error["type"]:
        case "extra_forbidden":
            likely = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {likely[0]}?" if likely else f"the keys here are {', '.join(known)}"
            return f"unknown key {key!r}; {hint}"
        case "value_error":  # One of our own validators raised an InputError, which names its key.
            return str(error["ctx"]["error"])
        case "literal_error":
            expected = "one of " + ", ".join(re.findall(r"'(\w+)'", error["ctx"]["expected"]))
        case "expected":
            expected = error["msg"]
        case name if name in _EXPECTED:
            expected = _EXPECTED[name]
        case _:
            return f"{key} cannot be {table[key]!r}"
    return f"{key} must be {expected}, not {table[key]!r}"


def _must_be(description: str) -> WrapValidator:
    """Reports any failure of the preceding constraints as "KEY must be `description`"."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("expected", description) from None

    return WrapValidator(validate)


def _folder(info: ValidationInfo) -> Path:
    assert isinstance(info.context, Path)
    return info.context


def _locate_path(name: Any, info: ValidationInfo) -> Path:
    if not isinstance(name, str) or not name.strip():
        raise PydanticCustomError("expected", "a path in quotes")
    return _folder(info) / os.path.expanduser(name)


def _locate_model(name: str, info: ValidationInfo) -> str:
    """Resolves a model's name to a path relative to the recipe's folder, or else leaves it as a hub id.

    The name is never resolved against the working directory.
    """
    if info.field_name == "reference" and name.lower() == "none":
        return "none"
    beside = _folder(info) / os.path.expanduser(name)
    is_hub_id = name.count("/") <= 1 and not name.startswith((".", "/", "~")) and not os.path.exists(name)
    return name if is_hub_id and not os.path.exists(beside) else str(beside)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _torch_name(value: Any) -> Any:
    """Returns the name of a `torch.device` or `torch.dtype`, without importing torch."""
    is_name = isinstance(value, str) or type(value).__module__ == "torch"
    return str(value).removeprefix("torch.") if is_name else value


def _size_in_bytes(value: Any) -> Any:
    if isinstance(value, str) and _SIZE.fullmatch(value.strip()):
        return int(TypeAdapter(ByteSize).validate_python(value.replace("_", "")))
    return value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise PydanticCustomError("blank", "is blank")
    return text


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError
    return text


def _sorted_variables(value: Any) -> dict[str, Any]:
    """Reads a dict or JSON text. The names are sorted, since their order must not change the fingerprint."""
    return dict(sorted(check_variables(value).items()))


# The types of recipe keys. `Text` rejects blank text, which a plain `str` allows.
Text = Annotated[str, AfterValidator(_not_blank)]
Number = Annotated[float, Field(allow_inf_nan=False, ge=-_LARGEST_NUMBER, le=_LARGEST_NUMBER)]
RelativePath = Annotated[Path, PlainValidator(_locate_path)]
ModelName = Annotated[Text, AfterValidator(_locate_model)]

# The types of `load`'s options.
CheckedLater = SkipValidation[_Value]  # Not validated here; the code that uses the value checks it.
Reference = Annotated[Text, BeforeValidator(_path_as_text)]
Device = Annotated[Text, BeforeValidator(_torch_name)]
Dtype = Annotated[DtypeName, BeforeValidator(_torch_name)]
Count = Annotated[int, Field(gt=0), _must_be("a whole number above 0")]
Size = Annotated[
    int, Field(gt=0), BeforeValidator(_size_in_bytes), _must_be("a number of bytes, or a size such as 4GB or 4GiB")
]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), _must_be("a number of seconds above 0")]
Score = Annotated[Number, _must_be("a finite number")]
Name = Annotated[Text, AfterValidator(_printable), _must_be("some printable text")]
Variables = Annotated[Mapping[str, Any], PlainValidator(_sorted_variables)]
# An option that names a file validates to its `Path`, which `with_files_read` then replaces by the file's content.
Template = Annotated[str, PlainValidator(lambda value, info: locate_template(value, _folder(info)))]
Tools = Annotated[Sequence[Any], PlainValidator(lambda value, info: locate_tools(value, _folder(info)))]
Messages = Annotated[Sequence[Any], PlainValidator(lambda value, info: locate_messages(value, _folder(info)))]

_NUMBER = TypeAdapter[float](Number, config=ConfigDict(strict=True, defer_build=True))


def check_number(name: str, value: object) -> float:
    try:
        return _NUMBER.validate_python(value)
    except ValidationError:
        raise InputError(f"{name} must be a number, not {value!r:.80}") from None
