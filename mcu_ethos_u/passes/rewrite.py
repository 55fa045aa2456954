"""What the backend's passes share: each replaces some operators by ones that the NPU has."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mcu_core import ir
from mcu_core.ir.editing import without_unused_ops
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass
from mcu_ethos_u.passes.layers import Layers

CHANGED_LAYERS = "Layers that round differently than on Cortex-M"


@dataclass(frozen=True)
class Rewrite(Pass):
    """A pass that is not exact lists each layer that it replaces."""

    def __init_subclass__(cls) -> None:
        cls.description = (cls.__doc__ or "").partition("\n")[0]

    @abstractmethod
    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | Sequence[ir.Tensor] | None:
        """Builds what replaces the operator, and returns its results. None keeps the operator."""

    def run(self, graph: ir.Graph, context: Context) -> ir.Graph:
        taken = {tensor.name for tensor in graph.tensors()} | {op.name for op in graph.ops}
        replaced: list[ir.Op] = []

        def rewritten(op: ir.Op) -> list[ir.Op]:
            new = Layers(op, taken)
            results = None if context.options.why_on_host(op) else self.replacement(op, new)
            if results is None:
                return [op]
            replaced.append(op)
            steps = new.finish([results] if isinstance(results, ir.Tensor) else results)
            return [part for step in steps for part in rewritten(step)]

        ops = [step for op in graph.ops for step in rewritten(op)]
        if not replaced:
            return graph
        if not self.exact:
            given = set(graph.ops)
            rows = [
                {"layer": op.name, "operator": op.kind, "pass": self.name}
                for op in replaced
                if op in given
            ]
            context.diagnostics.record(
                CHANGED_LAYERS, [*context.diagnostics.findings.get(CHANGED_LAYERS, ()), *rows]
            )
        return without_unused_ops(replace(graph, ops=tuple(ops)))
