"""Compares what ships with the float model, on calibration samples."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import AccuracyError
from mcu_core.ir import Graph
from mcu_core.quantizer.stretched_ranges import stretching_samples
from mcu_core.results.distance import Distance, distance_of, paired_detections
from mcu_core.stages.backend import Program
from mcu_core.stages.context import Context

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram

TITLE = "Distance from float"

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64
# Budgets in estimated seconds. An estimate, unlike a clock, gives the same build on any machine.
_SECONDS, _SECONDS_WITH_STATE = 2.0, 30.0


def check_accuracy(
    prepared: FloatProgram, lowered: Program, samples: Calibration, context: Context
) -> None:
    """Records each output's distance from float, and warns of any that is too far."""
    if not samples:
        return
    problems = [
        problem
        for spec, column in zip(prepared.signature.inputs, zip(*samples, strict=True), strict=True)
        if np.dtype(spec.dtype).kind == "f"
        and (problem := stretching_samples(spec.name, [(x.min(), x.max()) for x in column]))
    ]
    indices = _chosen(len(samples), _estimated_seconds(lowered), bool(prepared.states))
    wanted, got = (_outputs(each, samples, indices, context) for each in (prepared, lowered))
    rows = []
    outputs = zip(prepared.signature.outputs, wanted, got, _detected_images(prepared), strict=True)
    for spec, floats, integers, images in outputs:
        ours, theirs = (np.stack([spec.to_logical(x) for x in each]) for each in (integers, floats))
        if images:
            ours, theirs = paired_detections(ours, theirs, images)
        distance = distance_of(ours, theirs)
        rows.append(
            {
                "output": spec.name,
                "distance": distance.mean,
                "worst": distance.worst,
                "worst sample": indices[distance.worst_sample],
                "samples": f"{len(indices)} of {len(samples)}",
            }
        )
        if distance.finding:
            problems.append(_warning(spec.name, distance))
    context.diagnostics.record(TITLE, rows)
    if problems and context.compile_options.strict:
        raise AccuracyError(" ".join(problems))
    for problem in problems:
        context.diagnostics.warn(problem)


def _detected_images(prepared: FloatProgram) -> list[int]:
    """For each output, the number of images whose detections it lists, or 0."""
    from mcu_core.fx.builder import arguments_of
    from mcu_core.fx.suppression import after_suppression

    graph = prepared.module.graph
    images, results = after_suppression(graph), arguments_of(graph.output_node())[0]
    return [images.get(x, 0) for x in results[: len(prepared.signature.outputs)]]


def _estimated_seconds(lowered: Program) -> float:
    """What one inference of the reference and the float model takes on a laptop, roughly."""
    if not isinstance(lowered, Graph):
        return 1e-3 * lowered.operator_counts().total()
    calls = lowered.streaming.calls if lowered.streaming else 1
    return calls * sum(1.5e-4 + 8e-8 * op.output.size + 1e-9 * op.macs for op in lowered.ops)


def _chosen(count: int, seconds_each: float, stateful: bool) -> list[int]:
    """A model with state runs its sequence in order. Others get samples from all over the data."""
    budget = _SECONDS_WITH_STATE if stateful else _SECONDS
    affordable = max(int(budget / max(seconds_each, 1e-6)), _FEWEST_SAMPLES)
    if stateful:
        return list(range(min(count, affordable)))
    spread = np.linspace(0, count - 1, min(count, affordable, _MOST_SAMPLES))
    return [round(index) for index in spread]


def _outputs(
    program: Program, samples: Calibration, indices: list[int], context: Context
) -> list[tuple[Array, ...]]:
    step, results = program.start(), []
    if isinstance(program, Graph) and program.streaming:
        step = program.streaming.on_windows(step, program.input_specs)
    for done, index in enumerate(indices):
        context.diagnostics.progress("Checking against float", done, len(indices))
        results.append([x.copy() for x in step(samples[index])])
    return list(zip(*results, strict=True))


def _warning(name: str, distance: Distance) -> str:
    return (
        f"After quantization, the output '{name}' {distance.finding} on calibration samples. "
        "Find the layer with `mcu debug`. Inputs on one scale, another calibration_method or "
        "quantization-aware training may help."
    )
