"""Compares what ships with the float model, on calibration samples."""

from __future__ import annotations

from collections.abc import Collection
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
    stateful = bool(prepared.states)
    indices = _chosen(len(samples), _estimated_seconds(lowered), stateful)
    # The start of a sequence may be silence, so the float model runs on to show what is usual.
    is_cut_short = stateful and len(indices) < len(samples)
    typical = _spread(len(samples), _MOST_SAMPLES) if is_cut_short else indices
    floats = _outputs(prepared, samples, {*indices, *typical}, stateful, context)
    integers = _outputs(lowered, samples, set(indices), stateful, context)
    rows, detected = [], _detected_images(prepared)
    for position, spec in enumerate(prepared.signature.outputs):
        got, wanted, usual = (
            np.stack([spec.to_logical(results[index][position]) for index in chosen])
            for results, chosen in ((integers, indices), (floats, indices), (floats, typical))
        )
        if detected[position]:
            distance = distance_of(*paired_detections(got, wanted, detected[position]))
        else:
            distance = distance_of(got, wanted, usual)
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
    return _spread(count, min(affordable, _MOST_SAMPLES))


def _spread(count: int, most: int) -> list[int]:
    return [round(index) for index in np.linspace(0, count - 1, min(count, most))]


def _outputs(
    program: Program, samples: Calibration, kept: Collection[int], stateful: bool, context: Context
) -> dict[int, list[Array]]:
    """By the sample's index. With state, the samples between those that are kept run too."""
    step, results = program.start(), {}
    if isinstance(program, Graph) and program.streaming:
        step = program.streaming.on_windows(step, program.input_specs)
    indices = range(max(kept) + 1) if stateful else sorted(kept)
    for done, index in enumerate(indices):
        context.diagnostics.progress("Checking against float", done, len(indices))
        outputs = step(samples[index])
        if index in kept:
            results[index] = [x.copy() for x in outputs]
    return results


def _warning(name: str, distance: Distance) -> str:
    return (
        f"After quantization, the output '{name}' {distance.finding} on calibration samples. "
        "Find the layer with `mcu debug`. Inputs on one scale, another calibration_method or "
        "quantization-aware training may help."
    )
