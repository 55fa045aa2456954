"""Registers the importer of .tflite files, as any plugin would."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from mcu_core.base.errors import warn
from mcu_core.ir import Graph
from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.importer import Importer, ImportRequest

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram


class TfliteImporter(Importer):
    name = "tflite"
    description = "A .tflite file: integer ones keep TFLite Micro's bytes"
    # Its four-byte identifier is surer than the signs of other formats.
    priority = 10

    def accepts(self, source: Any) -> bool:
        if not isinstance(source, Path):
            return False
        with source.open("rb") as file:
            return file.read(8)[4:] == b"TFL3" or source.suffix.lower() == ".tflite"

    def load(self, source: Any, request: ImportRequest) -> FloatProgram | Graph:
        from mcu_core.frontend.importers.tflite.integer.graph import integer_graph
        from mcu_core.frontend.importers.tflite.reading import read_model
        from mcu_core.frontend.importers.tflite.walking import NeedsFloatError

        model, in_float = read_model(source), ""
        if model.has_integer_activations:
            try:
                return integer_graph(model, request)
            except NeedsFloatError as error:
                if any(tensor.is_quantized for tensor in model.subgraphs[0].outputs):
                    raise
                in_float = error.operators
        from mcu_core.frontend.importers.tflite.floating.program import float_program

        program = float_program(model, request)
        if in_float:
            warn(
                f"{model.name} has integer tensors, but computes {in_float} in float. It is "
                "quantized again from the calibration data, like a float model, and so will not "
                "give TFLite Micro's bytes."
            )
        return program


@hookimpl
def mcu_importers() -> list[Importer]:
    return [TfliteImporter()]
