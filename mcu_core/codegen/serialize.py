"""The Serialize stage of the integer graph, within the budgets of its options."""

from collections.abc import Iterator, Sequence

from mcu_core.base.errors import McuError
from mcu_core.codegen.budgets import Budgets
from mcu_core.codegen.bundle.files import write_bundle
from mcu_core.codegen.flash import Flash, flash_of, upper_estimate
from mcu_core.codegen.options import CodegenOptions
from mcu_core.codegen.plan.planner import Plan, Planner
from mcu_core.codegen.selection import Selector
from mcu_core.codegen.staging import StagingSelector
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.stages.context import Context
from mcu_core.stages.kernels import KernelContext

# A bundle's folder is on the include path, where its header would hide one of these.
_STANDARD_HEADERS = (
    "assert complex ctype errno features fenv float inttypes limits locale math memory newlib "
    "setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings "
    "tgmath threads time unistd wchar wctype"
)


def serialize_c(
    graph: Graph, context: Context, requires: Sequence[str] = (), header_text: str = ""
) -> Artifact:
    """The "c" artifact. `requires` names the libraries that the user must link with it.

    `header_text` is more C for the public header.
    """
    if context.name.lower() in _STANDARD_HEADERS.split():
        raise McuError(
            f"The name '{context.name}' would hide the C library's {context.name.lower()}.h. "
            "Choose another."
        )
    budgets = Budgets.of(context)
    over_ram: list[Plan] = []
    over_flash: list[tuple[Flash, Artifact]] = []
    for kernels, plan in _attempts(graph, context, budgets.ram):
        if budgets.ram is not None and plan.ram_bytes > budgets.ram:
            over_ram.append(plan)
            continue
        bundle = write_bundle(graph, plan, context, kernels, requires, header_text)
        if budgets.flash is None or upper_estimate(bundle).nbytes <= budgets.flash:
            return bundle
        flash = flash_of(bundle, context.target.toolchain)
        if flash.nbytes <= budgets.flash:
            return bundle
        over_flash.append((flash, bundle))
    if over_flash:
        raise budgets.flash_error(*min(over_flash, key=lambda pair: pair[0].nbytes), graph)
    raise budgets.ram_error(min(over_ram, key=lambda plan: plan.ram_bytes), graph)


def _attempts(
    graph: Graph, context: Context, ram: int | None
) -> Iterator[tuple[KernelContext, Plan]]:
    """What the options ask for, and then slower ways that may meet a budget."""
    options: CodegenOptions = context.options
    prefix, libraries = f"{context.name}_", context.kernel_libraries
    for optimize in dict.fromkeys((options.optimize, "size")):
        kernels = KernelContext(context.target, prefix, optimize)
        planner = Planner(
            graph, (StagingSelector if options.stage_weights else Selector)(libraries, kernels)
        )
        yield kernels, (plan := planner.plan(ram))
        if plan is not planner.unbanded:
            yield kernels, planner.unbanded
