"""The MODEL argument: a model file, or file.py:function."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from mcu_core.base.errors import ModelError, unknown_name
from mcu_core.frontend.model_files import checked_path, open_model


def load_model(argument: str) -> tuple[Any, Any]:
    """The model and its example inputs, which may be None. This runs code from the file."""
    file, _, function = argument.rpartition(":")
    if not file.lower().endswith(".py") or Path(argument).exists():
        file, function = argument, ""
    path = checked_path(Path(file))
    return open_model(
        *(_from_python(path, function) if path.suffix.lower() == ".py" else (path, None))
    )


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise ModelError(f"Loading {where} failed: {type(error).__name__}: {error}") from None


def _from_python(path: Path, function: str) -> tuple[Any, Any]:
    if not function:
        raise ModelError(f"Name the function that returns the model, as in {path}:make_model.")
    name = f"mcu_user_model_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` does
    with _users_code(path):
        spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", 0) == name
        ]
        raise ModelError(f"{path}: {unknown_name('function', function, own)}")
    import torch

    made = getattr(module, function)
    if not isinstance(made, torch.nn.Module):
        with _users_code(path):
            made = made()
    model, example = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise ModelError(
            f"{path}:{function} returned {type(model).__name__}. "
            "Return a module, or (module, example_inputs)."
        )
    return model, example
