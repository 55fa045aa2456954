"""Runs passes on the integer graph, and verifies it after each."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.ir import Graph, GraphError
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass
from mcu_core.stages.registry import registry


def shared_passes(context: Context) -> list[Pass]:
    """Those of the hook `mcu_passes`, in order, less any that the user skips."""
    known = registry().passes
    skipped = {name.strip() for name in context.compile_options.skip_passes.split(",")} - {""}
    for name in skipped - known.keys():
        raise McuError(unknown_name("shared pass", name, known))
    return [each for each in known.by_priority() if each.name not in skipped]


def after_each(
    graph: Graph, passes: Sequence[Pass], context: Context
) -> Iterator[tuple[Pass, Graph]]:
    """Runs the passes that support this compile, and yields each with its verified result."""
    for each in passes:
        if not each.supports(context) or (context.keep_bytes and not each.exact):
            continue
        before, graph = graph, each.run(graph, context)
        try:
            if graph is not before:
                graph.verify()
        except GraphError as error:
            raise GraphError(f"After the pass '{each.name}': {error}") from error
        yield each, graph


def run_passes(graph: Graph, passes: Sequence[Pass], context: Context) -> Graph:
    graph.verify()
    _dump(graph, 0, "start", context)
    for index, (each, result) in enumerate(after_each(graph, passes, context), 1):
        graph = result
        _dump(graph, index, each.name, context)
    return graph


def _dump(graph: Graph, index: int, name: str, context: Context) -> None:
    if folder := context.compile_options.dump_graphs:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{index:02}-{name}.txt").write_text(f"{graph}\n", "utf-8")
