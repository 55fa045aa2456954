"""Runs the calibration samples through the decomposed graph, and records each stored tensor."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import DataError
from mcu_core.fx.builder import constant_of, rank_of
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import Range
from mcu_core.quantizer.batching import Inputs, Run
from mcu_core.quantizer.factors import FactorRecorder, factors_of
from mcu_core.quantizer.ranges import softmax_axes
from mcu_core.quantizer.samples import Picker, batch_size, calls_of, stacked
from mcu_core.quantizer.statistics import Recorder, Statistics
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, TorchProgram

ENOUGH_SAMPLES = 16
# Stands in for the values within a learned range: most lie near its middle.
_BELL = 0.5 + 0.5 * np.arctanh(np.linspace(-0.999, 0.999, 1000)) / np.arctanh(0.999)


class _Recording(Run):
    recorders: Mapping[Node, Recorder]
    factors: Mapping[Node, Mapping[Node, FactorRecorder]]  # by product, and then by operand

    def compute(self, node: Node, inputs: Inputs) -> Any:
        for factor, recorder in self.factors.get(node, {}).items():
            (other,) = inputs.keys() - {factor}
            rank = rank_of(node)
            recorder.add(*(self._aligned(x, inputs[x], rank) for x in (factor, other)))
        return super().compute(node, inputs)

    def _aligned(self, node: Node, value: Tensor, rank: int) -> Tensor:
        """With a batch axis, and then `rank` others."""
        batch = self.graph.for_each(node, value, 1)
        return batch.reshape(len(batch), *(1,) * (rank - rank_of(node)), *batch.shape[1:])

    def write(self, node: Node, value: Any) -> Any:
        if node in self.recorders:
            self.recorders[node].add(self.graph.for_each(node, value, 1))
        return value


def measure_ranges(
    program: FloatProgram,
    structure: Structure,
    run: Run,
    calibration: Calibration,
    context: Context,
    picker: Picker | None = None,
) -> dict[Node, Statistics]:
    """Statistics over all the samples, with `run`'s constants. `picker` is offered each sample."""
    method, total = context.options.calibration_method, len(calibration)
    recording = _Recording(run.graph, run.constants)
    recording.recorders = {
        node: Recorder(total, softmax_axes(node), method)
        for node in structure.stored
        if node.op != "get_attr"
    }
    recording.factors = {
        node: {x: FactorRecorder() for x in factors_of(structure, node)}
        for node in structure.graph.nodes
    }
    calls, size = enumerate(calls_of(program, calibration)), batch_size(structure)
    while batch := dict(islice(calls, size)):
        recording(stacked(list(batch.values())))
        for index, arguments in batch.items() if picker else ():
            assert picker
            picker.offer(index, arguments)
        context.diagnostics.progress("Calibrating", max(batch) + 1, total)
    measured = {node: recorder.statistics() for node, recorder in recording.recorders.items()}
    for product, factors in recording.factors.items():
        for factor, recorder in factors.items():
            measured[factor].factor_limits[product] = recorder.limit()
    return measured | _of_constants(structure.stored)


def learned_ranges(program: FloatProgram, structure: Structure) -> dict[Node, Statistics]:
    """Statistics in place of measured ones, after quantization-aware training."""
    found = _of_constants(structure.stored)
    for node in structure.stored.keys() - found.keys():
        learned = Range(*program.learned_ranges[node.name])
        found[node] = Statistics(learned, np.interp(_BELL, (0, 1), learned).astype(np.float32))
    return found


def _of_constants(stored: Iterable[Node]) -> dict[Node, Statistics]:
    found = {}
    for node in stored:
        if node.op == "get_attr":
            recorder = Recorder(1, softmax_axes(node), None)
            recorder.add(constant_of(node)[None])
            found[node] = recorder.statistics()
    return found


def check_calibration(program: FloatProgram, calibration: Calibration, context: Context) -> None:
    """Refuses empty calibration data, and warns of thin data."""
    if not calibration:
        raise DataError(
            "The calibration data is empty. Pass about 100 real samples, from which the range "
            "of each layer is measured."
        )
    distinct = set()
    for sample in calibration:
        distinct.add(hashlib.sha256(b"".join(x.tobytes() for x in sample)).digest())
        if len(distinct) >= ENOUGH_SAMPLES:
            return
    # The rows of a batch are samples too.
    rows = min(spec.shape[0] if len(spec.shape) > 1 else 1 for spec in program.signature.inputs)
    if len(distinct) == 1 or len(distinct) * rows < ENOUGH_SAMPLES:
        context.diagnostics.warn(
            f"The calibration data has only {len(distinct)} distinct sample(s), too few to trust: "
            "values outside their range will be clipped. Pass about 100 real samples."
        )


def run_calibration(
    observed: GraphModule, program: FloatProgram, calibration: Calibration, context: Context
) -> None:
    """Feeds a graph that holds PT2E's observers."""
    check_calibration(program, calibration, context)
    watched = TorchProgram(observed, program.signature, program.states)
    with torch.no_grad():
        for arguments in calls_of(watched, calibration):
            if not program.states and all(x.is_floating_point() for x in arguments):
                observed(*arguments)
