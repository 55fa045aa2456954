"""The interface of importers, which read a model into one of the compiler's graphs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import ModelError
from mcu_core.ir import Graph

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram


@dataclass(frozen=True)
class ImportRequest:
    """What the user said about the model's inputs.

    For a file, `examples` may leave out the inputs that `state` and `constants` name.
    """

    examples: tuple[Any, ...] | None = None
    # An input, and the output that feeds it. The importer keeps both; the pipeline ties them.
    state: Mapping[str, str] = field(default_factory=dict)
    # Inputs that are fixed to a value, and that the importer leaves out.
    constants: Mapping[str, Any] = field(default_factory=dict)
    # Whether firmware supplies the file's NCHW images as NHWC, where there is no example to tell.
    channels_last: bool = False


class OpenShapesError(ModelError):
    """A file needs examples. `shapes` has the inputs to give them for, with None for open sizes."""

    def __init__(self, message: str, shapes: Mapping[str, Sequence[int | None] | None]) -> None:
        super().__init__(message)
        self.shapes = shapes


class Importer(ABC):
    """Reads one kind of model. A `source` is a `pathlib.Path`, or whatever object the user gave."""

    name: str
    description: str = ""
    # Importers are asked in order of falling priority.
    priority: int = 0

    @abstractmethod
    def accepts(self, source: Any) -> bool:
        """Whether this is its kind of model, even a damaged one. It must be quick."""

    @abstractmethod
    def load(self, source: Any, request: ImportRequest) -> FloatProgram | Graph:
        """A float graph to be quantized, or an integer graph. Raises ModelError if it cannot."""

    def check(self, source: Any, program: FloatProgram, samples: Calibration) -> None:  # noqa: B027
        """Raises ModelError unless the program gives the source's results, if that can be run."""
