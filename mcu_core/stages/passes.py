"""The interface of passes, which rewrite the integer graph."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from mcu_core.ir import Graph
from mcu_core.stages.context import Context


@dataclass(frozen=True)
class Pass(ABC):
    """A valid graph in, a valid graph out. A subclass is a frozen dataclass of its options."""

    name: ClassVar[str]
    description: ClassVar[str] = ""
    # Whether the outputs keep their bytes for all inputs. Conformance holds the pass to that.
    exact: ClassVar[bool] = True
    # Passes from the hook `mcu_passes` run in order of falling priority.
    priority: ClassVar[int] = 0

    def supports(self, context: Context) -> bool:
        """Whether the pass runs in this compile."""
        return True

    @abstractmethod
    def run(self, graph: Graph, context: Context) -> Graph:
        """Returns a new graph, or the same one if there is nothing to do."""
