"""The importer of ONNX files. It imports neither onnx nor torch until it has accepted one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.importer import Importer, ImportRequest

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram

# Protobuf's tag for the first field of a model, which is its version.
_FIRST_BYTE = b"\x08"


class OnnxImporter(Importer):
    name = "onnx"
    description = "An .onnx file or onnx.ModelProto, in float or already quantized"

    def accepts(self, source: Any) -> bool:
        if not isinstance(source, Path):
            return type(source).__name__ == "ModelProto"
        with source.open("rb") as file:
            start = file.read(8)
        if start[4:] == b"TFL3" or source.suffix.lower() == ".tflite":
            return False
        return source.suffix.lower() == ".onnx" or start[:1] == _FIRST_BYTE

    def load(self, source: Any, request: ImportRequest) -> FloatProgram:
        from mcu_core.frontend.importers.onnx.program import load_program

        return load_program(source, request)


@hookimpl
def mcu_importers() -> list[Importer]:
    return [OnnxImporter()]
