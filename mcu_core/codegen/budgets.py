"""The RAM and flash that a bundle may take, and what to say when it takes more."""

from collections.abc import Sequence
from dataclasses import dataclass

from mcu_core.base.errors import BudgetError, McuError
from mcu_core.base.origin import module_descriptions
from mcu_core.codegen.flash import Flash
from mcu_core.codegen.layout import BundleLayout
from mcu_core.codegen.options import CodegenOptions
from mcu_core.codegen.plan.planner import Plan
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.model.chips import STACK_BYTES, Chip
from mcu_core.stages.context import Context


@dataclass(frozen=True)
class Budgets:
    """Those of the options, or else those of the target's chip."""

    options: CodegenOptions
    chip: Chip | None

    @staticmethod
    def of(context: Context) -> "Budgets":
        options: CodegenOptions = context.options
        for name, budget in (("ram", options.ram), ("flash", options.flash)):
            if budget is not None and budget <= 0:
                raise McuError(
                    f"The option {name} must be a positive number of bytes, not {budget}."
                )
        return Budgets(options, context.chip)

    @property
    def ram(self) -> int | None:
        return self.options.ram or (self.chip.ram_budget if self.chip else None)

    @property
    def flash(self) -> int | None:
        return self.options.flash or (self.chip.flash.nbytes if self.chip else None)

    def ram_error(self, plan: Plan, graph: Graph) -> BudgetError:
        schedule, where = plan.schedule, ""
        if schedule.steps:
            need, step = max(zip(schedule.needs, schedule.steps, strict=True), key=lambda p: p[0])
            ops = {call.op.name: call.op for call in step.calls if call.op}
            names = ", ".join(f"'{name}'" for name in ops or [step.calls[0].name])
            modules = _modules(graph, [m for op in ops.values() for m in op.origin.modules])
            where = (
                f" The peak is at {'layers' if len(ops) > 1 else 'layer'} {names}"
                f"{modules}, with {need:,} bytes in use."
            )
        assert self.ram is not None
        needed, shortfall = plan.ram_bytes, plan.ram_bytes - self.ram
        limit, stack = f"ram={self.ram}", "the stack is not counted"
        advice = "Raise the budget, or shrink the tensors there."
        if self.chip and self.options.ram is None:
            memory, needed = self.chip.rams[0], needed + STACK_BYTES
            limit = f"the {memory.nbytes:,} bytes of {memory.name} in {self.chip.name}"
            stack = f"{STACK_BYTES:,} more are kept for the stack"
            advice = (
                "Shrink the input or the tensors there, stream the model if it slides over a "
                "signal, or find a larger chip with `mcu fit`."
            )
        return BudgetError(
            f"The model does not fit {limit}: the smallest plan found takes {needed:,} bytes "
            f"(arena {plan.arena_bytes:,} and state {plan.state_bytes:,}; {stack}), which is "
            f"{shortfall:,} too many.{where} {advice}",
            "RAM",
            needed,
            shortfall,
        )

    def flash_error(self, flash: Flash, bundle: Artifact, graph: Graph) -> BudgetError:
        layout, where = BundleLayout.of(bundle), ""
        if layout.layers:
            layer = max(layout.layers, key=lambda layer: layer.constant_bytes)
            modules = _modules(graph, layer.modules[:1])
            where = (
                f" The largest layer is '{layer.name}'{modules}, with {layer.constant_bytes:,} "
                "bytes of constants."
            )
        assert self.flash is not None
        limit, advice = f"flash={self.flash}", "Raise the budget, or use fewer weights."
        if self.chip and self.options.flash is None:
            limit = f"the {self.flash:,} bytes of {self.chip.flash.name} in {self.chip.name}"
            advice = "Use fewer weights, or find a larger chip with `mcu fit`."
        within = "" if self.options.ram is None else f" within ram={self.ram}"
        shortfall = flash.nbytes - self.flash
        return BudgetError(
            f"The model does not fit {limit}: its smallest bundle{within} takes {flash.nbytes:,} "
            f"bytes of code and constants, {flash.method}, which is {shortfall:,} too many."
            f"{where} {advice}",
            "flash",
            flash.nbytes,
            shortfall,
        )


def _modules(graph: Graph, paths: Sequence[str]) -> str:
    """As in " (stem: Conv2d 1x48x48x16)", with each shape as it is stored."""
    known = module_descriptions((op.origin, op.outputs[0].shape) for op in graph.ops)
    texts = [f"{path}: {known[path]}" if path in known else path for path in dict.fromkeys(paths)]
    return f" ({', '.join(texts)})" if texts else ""
