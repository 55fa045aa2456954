"""What every stage of one compile is told."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import BudgetError, warn
from mcu_core.base.options import option
from mcu_core.base.strict_json import json_ready
from mcu_core.model.chips import Chip
from mcu_core.model.stream import Stream
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import KernelLibrary

if TYPE_CHECKING:
    from mcu_core.stages.programs import QuantizedProgram


@dataclass(frozen=True)
class CompileOptions:
    """The options that every backend has."""

    strict: bool = option(False, "Fail, where a compile would warn that the build is inaccurate.")
    quantizer: str | None = option(None, "The quantizer. By default, the one that suits the model.")
    skip_passes: str = option("", "Shared passes to leave out, with commas between them.")
    dump_graphs: str | None = option(None, "A folder for the integer graph's text after each pass.")


@dataclass
class Diagnostics:
    """Collects the warnings and findings of one compile, for the manifest."""

    warnings: list[str] = field(default_factory=list)
    findings: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    on_progress: Callable[[str, int, int], None] | None = None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            warn(message)

    def record(self, title: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Keeps a table, which the compile's summary, the profile and the report show."""
        if table := json_ready(list(rows)):
            self.findings[title] = table

    def progress(self, task: str, done: int, total: int) -> None:
        if self.on_progress:
            self.on_progress(task, done, total)


@dataclass(frozen=True)
class Context:
    """`options` is an instance of the backend's `Options`; `name` prefixes every C symbol."""

    target: Target
    options: Any
    name: str = "model"
    kernel_libraries: tuple[KernelLibrary, ...] = ()  # those that support the target, best first
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    compile_options: CompileOptions = field(default_factory=CompileOptions)
    quantizer_options: Mapping[str, Any] = field(default_factory=dict)  # by the quantizer's name
    stream: Stream | None = None
    chip: Chip | None = None  # whose memories are the default budgets
    # Whether the model came in integers. Its bytes must then be kept, so only exact passes run.
    keep_bytes: bool = False
    # For Serialize: a few typical inputs of the lowered program, if there are any.
    samples: Calibration = ()
    # For Quantize, where RAM has a budget: the error that a result would get, if any.
    ram_error: Callable[["QuantizedProgram"], BudgetError | None] | None = None
