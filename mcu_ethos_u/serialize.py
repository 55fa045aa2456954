"""The Serialize stage: the C bundle and the .pte file, around the same NPU jobs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mcu_core import ir
from mcu_core.base.errors import BudgetError, ModelError
from mcu_core.codegen.budgets import Budgets
from mcu_core.codegen.layout import BundleLayout
from mcu_core.codegen.plan.schedule import CACHE_LINE
from mcu_core.codegen.serialize import serialize_c
from mcu_core.ir.analysis.branches import guards
from mcu_core.ir.storage import graph_artifact
from mcu_core.model.artifacts import Artifact, Fallback
from mcu_core.model.chips import STACK_BYTES, Chip
from mcu_core.stages.context import Context
from mcu_core.stages.registry import registry
from mcu_ethos_u.artifacts import job_artifacts
from mcu_ethos_u.driver import header_text
from mcu_ethos_u.foreign.op import FloatCall
from mcu_ethos_u.job import NpuJob
from mcu_ethos_u.placement import Placement, place
from mcu_ethos_u.pte import lacks_kernel, serialize_pte
from mcu_ethos_u.targets import host_core
from mcu_ethos_u.vela import Vela, VelaResult


def serialize(graph: ir.Graph, context: Context) -> list[Artifact]:
    in_float = [op for op in graph.ops if isinstance(op, FloatCall)]
    if in_float:
        vela = Vela.configure(context.target, context.options)
        placement = place(graph, vela, context)
        shipped = [_only_pte(placement, in_float, vela, context)]
    else:
        vela, placement, bundle = _within_budgets(graph, context)
        shipped = [*_pte_if_possible(placement, vela, context), bundle]
    jobs, tosa = job_artifacts(placement.jobs, vela)
    system = {
        "npu": jobs.details["npu"]
        | {"host_core": context.options.host_core, "has_branches": bool(guards(graph))}
    }
    shipped = [replace(each, details={**each.details, **system}) for each in shipped]
    fallbacks = (
        Fallback(shipped[0].kind, _name(op), reason, op.origin.line)
        for op, reason in placement.on_host.items()
    )
    shipped[0] = replace(shipped[0], fallbacks=tuple(dict.fromkeys(fallbacks)))
    in_order = [
        x for op in placement.graph.ops for x in (op.ops if isinstance(op, NpuJob) else [op])
    ]
    return [*shipped, tosa, jobs, graph_artifact(replace(graph, ops=tuple(in_order)))]


def _name(op: ir.Op) -> str:
    return op.operator if isinstance(op, FloatCall) else op.kind


def _listed(ops: Iterable[ir.Op]) -> str:
    return ", ".join(dict.fromkeys(map(_name, ops)))


def _pte_if_possible(placement: Placement, vela: Vela, context: Context) -> list[Artifact]:
    missing = list(filter(lacks_kernel, placement.graph.ops))
    if not missing:
        return [serialize_pte(placement.graph, vela, context.options.io == "float")]
    cause = f"ExecuTorch has no kernel with the same bytes for {_listed(missing)}"
    context.diagnostics.record("Left out", [{"artifact": "model.pte", "cause": cause}])
    return []


def _only_pte(
    placement: Placement, in_float: list[FloatCall], vela: Vela, context: Context
) -> Artifact:
    cause = f"only ExecuTorch's CPU kernels have {_listed(in_float)}"
    if missing := list(filter(lacks_kernel, placement.graph.ops)):
        raise ModelError(
            f"No artifact can hold this model: {cause}, and only the C bundle has "
            f"{_listed(missing)}. Replace one of the two, or move it out of the model."
        )
    if context.options.ram is not None or context.options.flash is not None:
        raise ModelError(
            f"The budgets ram and flash are for the C bundle, and there is none: {cause}. "
            "Replace that, or leave out the budgets."
        )
    context.diagnostics.warn(f"This build has a .pte file but no C bundle, because {cause}.")
    pte = serialize_pte(placement.graph, vela, context.options.io == "float")
    return replace(pte, details={**pte.details, "why_no_c": cause})


def _within_budgets(graph: ir.Graph, context: Context) -> tuple[Vela, Placement, Artifact]:
    for vela in _schedules(graph, context):
        placement = place(graph, vela, context)
        try:
            return vela, placement, _bundle(placement, vela, context)
        except BudgetError as error:
            failure = error
    raise failure


def _schedules(graph: ir.Graph, context: Context) -> Iterator[Vela]:
    """What the options ask for, and then slower schedules that may meet a budget for RAM."""
    vela, ram = Vela.configure(context.target, context.options), Budgets.of(context).ram
    yield vela
    if ram is None or vela.optimize == "Size":
        return
    scratch = ram - sum(state.read.nbytes for state in graph.states) - 2 * CACHE_LINE
    _, arena, cache = vela.areas
    if scratch > 0 and arena == cache:
        yield replace(vela, scratch_limit=scratch)
    yield replace(vela, optimize="Size")


def _bundle(placement: Placement, vela: Vela, context: Context) -> Artifact:
    core = host_core(context.options.host_core)
    jobs = [job.compiled for job in placement.jobs]
    libraries = registry().kernel_libraries_for(core)
    on_core = replace(context, target=core, kernel_libraries=libraries)
    text = header_text(jobs, vela, context.name) if jobs else ""
    bundle = serialize_c(placement.graph, on_core, header_text=text)
    if context.chip and context.options.ram is None:
        _check_chip(context.chip, BundleLayout.of(bundle), jobs, vela)
    return bundle


def _check_chip(chip: Chip, layout: BundleLayout, jobs: list[VelaResult], vela: Vela) -> None:
    """Some memory modes need RAM beside the arena and the state."""
    beside = max((job.fast_scratch_bytes for job in jobs), default=0)
    if vela.has_constants_in_sram:
        beside += sum(len(job.commands) + len(job.weights) for job in jobs)
    needed = layout.arena_bytes + layout.state_bytes + beside + STACK_BYTES
    if (shortfall := needed - chip.rams[0].nbytes) > 0:
        raise BudgetError(
            f"The model takes {needed:,} bytes of {chip.rams[0].name} in {chip.name}, which is "
            f"{shortfall:,} too many. Of those, {vela.memory_mode} needs {beside:,} beside the "
            "arena. Use memory_mode=Shared_Sram.",
            "RAM",
            needed,
            shortfall,
        )
