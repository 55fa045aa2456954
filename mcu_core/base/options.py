"""Options of backends, simulators and evaluators, declared as dataclasses."""

import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from mcu_core.base.errors import McuError, unknown_name

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The options of a plugin that has none."""


def option(default: T, help: str) -> T:
    """Declares a dataclass field whose help shows in `mcu list`."""
    return dataclasses.field(default=default, metadata={"help": help})


def option_names(options_class: type[Any]) -> list[str]:
    return [field.name for field in dataclasses.fields(options_class)]


def parse_options(options_class: type[T], given: Mapping[str, Any] | None, owner: str) -> T:
    """Validates values, or their command-line spellings, against an options dataclass."""
    from pydantic import TypeAdapter, ValidationError

    if given is not None and not isinstance(given, Mapping):
        raise McuError(f"The options of {owner} must be a dict, not {type(given).__name__}.")
    hints = typing.get_type_hints(options_class)
    names = option_names(options_class)
    values = {}
    for key, value in (given or {}).items():
        name = str(key).replace("-", "_")
        if name not in names:
            raise McuError(unknown_name(f"{owner} option", key, names))
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(plain, str) and plain.lower() == "none" and _may_be_none(hints[name]):
            plain = None
        try:
            values[name] = TypeAdapter(hints[name]).validate_python(plain)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise McuError(f"The {owner} option {name} cannot be {value!r}. {reason}.") from None
    return options_class(**values)


def share_options(
    owners: Mapping[str, type[Any]],
    given: Mapping[str, Any] | None,
    others: Sequence[type[Any]] = (),
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Gives each option to every owner that declares it, and the rest to `others`."""
    values = {str(key).replace("-", "_"): value for key, value in (given or {}).items()}
    owned = {name for declared in owners.values() for name in option_names(declared)}
    known = owned | {name for declared in others for name in option_names(declared)}
    for key in values.keys() - known:
        raise McuError(unknown_name("option", key, known))
    shares = {
        owner: {key: value for key, value in values.items() if key in option_names(declared)}
        for owner, declared in owners.items()
    }
    return shares, {key: value for key, value in values.items() if key not in owned}


def _may_be_none(hint: Any) -> bool:
    return type(None) in typing.get_args(hint)


def describe_options(options_class: type[Any]) -> list[dict[str, Any]]:
    """Name, choices, default and help of each option."""
    hints = typing.get_type_hints(options_class)
    return [
        {
            "name": field.name,
            "choices": list(typing.get_args(hints[field.name]))
            if typing.get_origin(hints[field.name]) is typing.Literal
            else None,
            "default": None if field.default is dataclasses.MISSING else field.default,
            "help": field.metadata.get("help", ""),
        }
        for field in dataclasses.fields(options_class)
    ]
