"""The Serialize stage of the integer graph, within the budgets of its options."""

from collections.abc import Iterator, Sequence

from mcu_core.base.errors import McuError, ModelError
from mcu_core.codegen.bundle.files import write_bundle
from mcu_core.codegen.flash import Flash, flash_of
from mcu_core.codegen.layout import BundleLayout
from mcu_core.codegen.options import CodegenOptions
from mcu_core.codegen.plan.planner import Plan, Planner
from mcu_core.codegen.selection import Selector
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
    options: CodegenOptions = context.options
    for name, budget in (("ram", options.ram), ("flash", options.flash)):
        if budget is not None and budget <= 0:
            raise McuError(f"The option {name} must be a positive number of bytes, not {budget}.")
    over_ram: list[Plan] = []
    over_flash: list[tuple[Flash, Artifact]] = []
    for kernels, plan in _attempts(graph, context):
        if options.ram is not None and plan.ram_bytes > options.ram:
            over_ram.append(plan)
            continue
        bundle = write_bundle(graph, plan, context.name, kernels, requires, header_text)
        if options.flash is None:
            return bundle
        flash = flash_of(bundle, context.target.toolchain)
        if flash.nbytes <= options.flash:
            return bundle
        over_flash.append((flash, bundle))
    if over_flash:
        raise _flash_error(*min(over_flash, key=lambda pair: pair[0].nbytes), options)
    raise _ram_error(min(over_ram, key=lambda plan: plan.ram_bytes), options)


def _attempts(graph: Graph, context: Context) -> Iterator[tuple[KernelContext, Plan]]:
    """What the options ask for, and then slower ways that may meet a budget."""
    options: CodegenOptions = context.options
    prefix, libraries = f"{context.name}_", context.kernel_libraries
    for optimize in dict.fromkeys((options.optimize, "size")):
        kernels = KernelContext(context.target, prefix, optimize)
        planner = Planner(graph, Selector(libraries, kernels))
        yield kernels, (plan := planner.plan(options.ram))
        if plan is not planner.unbanded:
            yield kernels, planner.unbanded


def _ram_error(plan: Plan, options: CodegenOptions) -> ModelError:
    schedule, where = plan.schedule, ""
    if schedule.steps:
        need, step = max(zip(schedule.needs, schedule.steps, strict=True), key=lambda p: p[0])
        ops = {call.op.name: call.op for call in step.calls if call.op}
        names = ", ".join(f"'{name}'" for name in ops or [step.calls[0].name])
        modules = ", ".join(dict.fromkeys(m for op in ops.values() for m in op.origin.modules))
        where = (
            f" The peak is at {'layers' if len(ops) > 1 else 'layer'} {names}"
            f"{f' ({modules})' if modules else ''}, with {need:,} bytes in use."
        )
    return ModelError(
        f"The model does not fit ram={options.ram}: the smallest plan found takes "
        f"{plan.ram_bytes:,} bytes (arena {plan.arena_bytes:,} and state {plan.state_bytes:,}; "
        f"the stack is not counted).{where} Raise the budget, or shrink the tensors there."
    )


def _flash_error(flash: Flash, bundle: Artifact, options: CodegenOptions) -> ModelError:
    layout, where = BundleLayout.of(bundle), ""
    if layout.layers:
        layer = max(layout.layers, key=lambda layer: layer.constant_bytes)
        modules = f" ({', '.join(layer.modules)})" if layer.modules else ""
        where = (
            f" The largest layer is '{layer.name}'{modules}, with {layer.constant_bytes:,} "
            "bytes of constants."
        )
    within = "" if options.ram is None else f" within ram={options.ram}"
    return ModelError(
        f"The model does not fit flash={options.flash}: its smallest bundle{within} takes "
        f"{flash.nbytes:,} bytes of code and constants, {flash.method}.{where} Raise the budget, "
        "or use fewer weights."
    )
