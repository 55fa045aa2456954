"""Tells a failure of the user's model from a fault in mcuflow, and finds the user's line."""

import os
import re
import traceback
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import torch

from mcu_core.base.memory import is_out_of_memory

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n(?!\s*File ") *([^\n]*))?')
# An exported program may name the torch of another machine.
_NOT_THE_USERS = re.compile(r"-packages[/\\]torch[/\\]|^<eval_with_key>")
_TORCH = str(Path(torch.__file__).parent) + os.sep
_CORE = str(Path(__file__).parents[1]) + os.sep
_EXAMPLE_MODELS = f"{_CORE}testing{os.sep}"


def hand_over(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the user's code, or torch on that code's behalf. Only this may fail by their fault."""
    return function(*args, **kwargs)


def is_models_fault(error: BaseException) -> bool:
    """Whether mcuflow's last step before the error was to hand over."""
    if is_out_of_memory(error):
        return False
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [code for code in codes if _is_ours(code.co_filename)][-1:] == [hand_over.__code__]


def _is_ours(path: str) -> bool:
    return path.startswith(_CORE) and not path.startswith(_EXAMPLE_MODELS)


def user_line(stack: str) -> str:
    """The innermost frame of a printed stack that is the user's own code."""
    for path, number, code in reversed(_FRAME.findall(stack)):
        if not (_NOT_THE_USERS.search(path) or path.startswith(_TORCH) or _is_ours(path)):
            return f"{PurePath(path).name}:{number}: {code.strip()}".rstrip(": ")
    return ""


def at_current_line() -> str:
    """The words " at <line>" for the user's code that is running, if any is."""
    line = user_line("".join(traceback.format_stack()))
    return f" at {line}" if line else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__
