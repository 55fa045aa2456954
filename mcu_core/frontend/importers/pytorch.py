"""The importer of PyTorch modules and exported programs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import ModelError
from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.importer import Importer, ImportRequest

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram


class PyTorchImporter(Importer):
    name = "pytorch"
    description = "An nn.Module, or a program from torch.export"
    # It takes any object that no other importer wants, so that it can say what is wrong with it.
    priority = -100

    def accepts(self, source: Any) -> bool:
        return not isinstance(source, Path)

    def load(self, source: Any, request: ImportRequest) -> FloatProgram:
        from mcu_core.frontend.preparation import prepare

        if request.examples is None:
            raise ModelError("A PyTorch model needs example inputs. Pass a tuple such as (x,).")
        if request.constants:
            raise ModelError(
                "constants is for model files. For a PyTorch model, put the plain number among "
                "the example inputs."
            )
        return prepare(source, request.examples)

    def check(self, source: Any, program: FloatProgram, samples: Calibration) -> None:
        from mcu_core.frontend.checking import check_prepared

        check_prepared(source, program, samples)


@hookimpl
def mcu_importers() -> list[Importer]:
    return [PyTorchImporter()]
