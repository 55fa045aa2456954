"""What every stage of one compile is told."""

from dataclasses import dataclass, field
from typing import Any

from mcu_core.base.errors import warn
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import KernelLibrary


@dataclass
class Diagnostics:
    """Collects the warnings of one compile, for the manifest."""

    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            warn(message)


@dataclass(frozen=True)
class Context:
    """`options` is an instance of the backend's `Options`; `name` prefixes every C symbol."""

    target: Target
    options: Any
    name: str = "model"
    kernel_libraries: tuple[KernelLibrary, ...] = ()  # those that support the target, best first
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
