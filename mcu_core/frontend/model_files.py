"""Opens a model that is given by its path, and finds the importer for it."""

import os
import zipfile
from pathlib import Path
from typing import Any

from mcu_core.base import limits
from mcu_core.base.errors import ModelError
from mcu_core.base.paths import given_path
from mcu_core.stages.importer import Importer
from mcu_core.stages.registry import registry

FIX = (
    "Give a .tflite or .onnx file, a .pt2 from torch.export.save, or file.py:function that "
    "returns the module."
)


def open_model(model: Any, examples: Any) -> tuple[Any, Any]:
    """A source for an importer, and its example inputs, which may be None.

    A file stays a path, except a .pt2, which holds examples of its own.
    """
    if isinstance(model, str | os.PathLike):
        model = checked_path(Path(model))
        if any(importer.accepts(model) for importer in registry().importers.values()):
            return model, examples
        if kind := _other_kind(model):
            raise ModelError(f"{model} is {kind}. {FIX}")
        model = _load_export(model)
    return model, _saved_example(model) if examples is None else examples


def importer_for(source: Any) -> Importer:
    return next(each for each in registry().importers.by_priority() if each.accepts(source))


def checked_path(path: Path) -> Path:
    if not given_path(path, ModelError).is_file():
        raise ModelError(f"The model file {path} does not exist. {FIX}")
    fix = "No microcontroller holds that: use a smaller model."
    limits.check_size(path, path.stat().st_size, limits.MAX_MODEL_FILE_BYTES, ModelError, fix)
    return path


def _other_kind(path: Path) -> str | None:
    """What the file is, if it is no exported program. Nothing in it is loaded."""
    with path.open("rb") as file:
        start = file.read(16)
    weights_only = "a state dict or pickled checkpoint, which lacks the model's code"
    if start[:1] == b"\x80" or path.suffix.lower() == ".safetensors":
        return weights_only
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return "truncated, or is not a model file that mcuflow reads"
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return None
    if "constants.pkl" in names:
        return "a TorchScript model, which torch.export cannot trace"
    return weights_only if "data.pkl" in names else "not an exported PyTorch program"


def _load_export(path: Path) -> Any:
    import torch

    from mcu_core.base.upstream_logs import upstream_logs_hidden

    registry().lowerings()  # This defines the custom operators that the file may hold.
    try:
        with upstream_logs_hidden(), path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # A damaged file can raise anything.
        raise ModelError(f"Loading {path} failed: {type(error).__name__}: {error}") from None


def _saved_example(model: Any) -> Any:
    if type(model).__name__ != "ExportedProgram" or not model.example_inputs:
        return None
    arguments, keywords = model.example_inputs
    return (*arguments, *keywords.values())
