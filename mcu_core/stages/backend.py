"""The stage interfaces, and the backend that joins them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

from mcu_core.base.arrays import Calibration, Step
from mcu_core.base.options import NoOptions
from mcu_core.model.artifacts import Artifact
from mcu_core.model.targets import Target
from mcu_core.stages.context import Context

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


class Program(Protocol):
    """The result of any stage before Serialize: it can be inspected and run on the host."""

    def start(self) -> Step:
        """Returns a function that runs one inference, starting from the initial state."""

    def operator_counts(self) -> Counter[str]: ...


Lowered = TypeVar("Lowered", bound=Program)

Quantize: TypeAlias = Callable[["FloatProgram", Calibration, Context], "QuantizedProgram"]
Passes: TypeAlias = Callable[["QuantizedProgram", Context], Lowered]
Serialize: TypeAlias = Callable[[Lowered, Context], Sequence[Artifact]]


class Backend(ABC, Generic[Lowered]):
    """Three stateless stages for a family of targets. No stage changes its argument."""

    name: str
    description: str = ""
    Options: type[Any] = NoOptions
    # The simulators to try, in order, when the user names none.
    simulators: tuple[str, ...] = ()
    # Conformance cases that must fail, with reasons. A key is a pattern for a case name,
    # optionally followed by "@" and patterns for "target/simulator".
    expected_failures: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def supports(self, target: Target) -> bool: ...

    @abstractmethod
    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram: ...

    @abstractmethod
    def passes(self, program: QuantizedProgram, context: Context) -> Lowered: ...

    @abstractmethod
    def serialize(self, lowered: Lowered, context: Context) -> Sequence[Artifact]:
        """The first artifact's inputs and outputs become the build's."""
