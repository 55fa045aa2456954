"""Errors that a user can cause. Each message names the cause and the fix."""

import difflib
import inspect
import traceback
import warnings
from collections.abc import Iterable
from itertools import takewhile

_INNER_PACKAGES = ("mcu_core", "contextlib", "functools")


class McuError(Exception):
    """Base of every error that a user can cause."""


class ModelError(McuError):
    """The model cannot be compiled as it is."""


class BudgetError(ModelError):
    """The model needs more `memory`, "RAM" or "flash", than its budget or its chip has."""

    def __init__(self, message: str, memory: str = "", needed: int = 0, shortfall: int = 0) -> None:
        super().__init__(message)
        self.memory, self.needed, self.shortfall = memory, needed, shortfall


class AccuracyError(McuError):
    """With the option `strict`, the build is too far from the float model."""


class DataError(McuError):
    """Input, calibration or result data is unreadable or does not fit the model."""


class BuildError(McuError):
    """A build cannot be saved or loaded."""


class MissingToolError(McuError):
    """A compiler, emulator or library is not installed."""


class SimulationError(McuError):
    """A simulator refused an artifact, or the code under simulation failed."""


class McuWarning(UserWarning):
    """Something that may make a result worse than the user expects."""


def warn(message: str) -> None:
    """Issues a McuWarning at the line of the user's code that led to it."""
    caller = inspect.currentframe()
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(caller))
    inner = takewhile(lambda name: name.partition(".")[0] in _INNER_PACKAGES, modules)
    warnings.warn(message, McuWarning, stacklevel=1 + len(list(inner)))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a misspelt name, with the nearest valid one."""
    choices = sorted(known)
    if not choices:
        return f"Unknown {kind} '{name}': there are none."
    typed = str(name).lower()

    def likeness(choice: str) -> tuple[float, bool]:
        return difflib.SequenceMatcher(None, typed, choice).ratio(), choice.startswith(typed)

    nearest = max(choices, key=likeness)
    return f"Unknown {kind} '{name}'. Did you mean '{nearest}'? Choices: {', '.join(choices)}."
