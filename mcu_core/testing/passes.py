"""Holds every exact pass to the bytes of the graph that it was given."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.compiler.graph_passes import after_each
from mcu_core.ir import Graph, Interpreter
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass

_RANDOM_SAMPLES = 4


def check_exact_passes(
    graph: Graph, passes: Sequence[Pass], context: Context, samples: Sequence[Sequence[Array]]
) -> None:
    """Raises AssertionError if one changes a byte, on these physical inputs or on random ones."""
    stored = [[s.encode(x) for s, x in zip(graph.input_specs, row, strict=True)] for row in samples]
    random = np.random.default_rng(0)
    for row in stored[:_RANDOM_SAMPLES]:
        # Indices stay as they are, since random ones would be out of range.
        stored.append(
            [
                x
                if spec.scale is None
                else np.asarray(random.integers(*t.limits, x.shape, x.dtype, True))
                for x, t, spec in zip(row, graph.inputs, graph.input_specs, strict=True)
            ]
        )
    for each, result in after_each(graph, passes, context):
        if each.exact and result is not graph:
            pairs = zip(_outputs(graph, stored), _outputs(result, stored), strict=True)
            for index, (before, after) in enumerate(pairs):
                for spec, expected, found in zip(graph.output_specs, before, after, strict=True):
                    if not np.array_equal(expected, found):
                        raise AssertionError(
                            f"The pass '{each.name}' says that it is exact, but changes the "
                            f"output '{spec.name}' on input {index}."
                        )
        graph = result


def _outputs(graph: Graph, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
    step = Interpreter(graph).run
    run = graph.streaming.on_windows(step, graph.input_specs) if graph.streaming else step
    return [run(sample) for sample in samples]
