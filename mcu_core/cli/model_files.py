"""The MODEL argument: a .pt2 file, or file.py:function."""

import importlib.util
import sys
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from mcu_core.base import limits
from mcu_core.base.errors import ModelError, unknown_name

_FIX = "Give a .pt2 from torch.export.save, or file.py:function that returns the module."


def load_model(argument: str) -> tuple[Any, Any]:
    """The model and its example inputs, which may be None. This runs code from the file."""
    file, _, function = argument.rpartition(":")
    if not file.lower().endswith(".py") or Path(argument).exists():
        file, function = argument, ""
    path = Path(file)
    if not path.is_file():
        raise ModelError(f"The model file {path} does not exist. {_FIX}")
    fix = "No microcontroller holds that: use a smaller model."
    limits.check_size(path, path.stat().st_size, limits.MAX_MODEL_FILE_BYTES, ModelError, fix)
    if path.suffix.lower() == ".py":
        return _from_python(path, function)
    if kind := _other_kind(path):
        raise ModelError(f"{path} is {kind}. {_FIX}")
    return _from_export(path)


def _other_kind(path: Path) -> str | None:
    """What the file is, if it is no exported program. Nothing in it is loaded."""
    with path.open("rb") as file:
        start = file.read(16)
    weights_only = "a state dict or pickled checkpoint, which lacks the model's code"
    if start[4:8] == b"TFL3" or path.suffix.lower() == ".tflite":
        return "a TFLite model, and mcuflow compiles PyTorch"
    if start[:1] == b"\x08" or path.suffix.lower() == ".onnx":
        return "an ONNX model, and mcuflow compiles PyTorch"
    if start[:1] == b"\x80" or path.suffix.lower() == ".safetensors":
        return weights_only
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return "truncated, or is not an exported PyTorch program"
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return None
    if "constants.pkl" in names:
        return "a TorchScript model, which torch.export cannot trace"
    return weights_only if "data.pkl" in names else "not an exported PyTorch program"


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
    if isinstance(model, torch.export.ExportedProgram) and example is None:
        return model, _saved_example(model)
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise ModelError(
            f"{path}:{function} returned {type(model).__name__}. "
            "Return a module, or (module, example_inputs)."
        )
    return model, example


def _from_export(path: Path) -> tuple[Any, Any]:
    import torch

    with _users_code(path), path.open("rb") as file:
        program = torch.export.load(file)
    return program, _saved_example(program)


def _saved_example(program: Any) -> Any:
    if not program.example_inputs:
        return None
    arguments, keywords = program.example_inputs
    return (*arguments, *keywords.values())
