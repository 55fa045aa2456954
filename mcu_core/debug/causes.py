"""Ranks a build's tensors and weights by what their rounding costs the outputs."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.base.origin import read_origin
from mcu_core.debug.rows import Cause
from mcu_core.debug.unrounding import Unrounded, WeightFormat, unrounded
from mcu_core.frontend.eager import isolated
from mcu_core.fx.builder import merged_origin
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import Grid, Range
from mcu_core.quantizer.batching import BatchedGraph, Inputs, Run
from mcu_core.quantizer.judging import Judge
from mcu_core.quantizer.layers import channel_axis, parameters_of
from mcu_core.quantizer.naming import Names
from mcu_core.quantizer.number_types import can_read_wide, can_write_wide
from mcu_core.quantizer.refining import without_mean
from mcu_core.quantizer.samples import STRETCH, Stretches, batch_size, calls_of
from mcu_core.quantizer.sensitivity import Sensitivity
from mcu_core.quantizer.simulation import on_grid
from mcu_core.runtime.build import Build
from mcu_core.storage.torch_graphs import load_program

_UNUSED_RANGE = 0.25
_VALUES_FOR_A_MEAN = 4
_LEAST_SHARE = 1e-4


class _Costs(Sensitivity):
    """Keys are a node with "clipping", "rounding" or "weights"."""

    def __init__(self, taken_apart: Unrounded, graph: BatchedGraph) -> None:
        structure = Structure(graph.graph)
        self.coarsest: dict[Node, Grid] = {}
        self.seen: dict[Node, Range] = {}
        self._rounded, self._corrected = taken_apart.rounded, taken_apart.corrected
        self._reads: dict[tuple[Node, Node], list[Grid]] = {}
        stored = {source: grids[0] for (_, source), grids in taken_apart.reads.items()}
        for source, readers in structure.readers.items():
            for reader in readers:
                consumer = structure.consumers(reader, source)[0]
                grids = taken_apart.reads.get((consumer, source), [])
                # A value that only moves is charged where it is used.
                if grids and not (structure.moves(reader) and grids == [stored.get(reader)]):
                    self._reads[reader if reader in structure.chains else consumer, source] = grids
        super().__init__(graph, {}, structure, stored)

    def reading(self, reader: Node, source: Node, value: Tensor) -> Tensor:
        if (reader, source) not in self._reads:
            return value
        exact = kept = rounded = value.detach()
        writer = self.structure.before_moves(source)
        for grid in self._reads[reader, source]:
            kept, rounded = kept.clamp(*grid.range), on_grid(rounded, grid)
            self.coarsest[writer] = max(
                self.coarsest.get(writer, grid), grid, key=lambda x: x.scale
            )
        values = Range(float(kept.min()), float(kept.max()))
        self.seen[writer] = values.hull(self.seen.get(writer, values))
        value = self.watch((writer, "clipping"), value, kept - exact)
        return self.watch((writer, "rounding"), value, rounded - kept)

    def compute(self, node: Node, inputs: Inputs) -> Any:
        exact = super().compute(node, inputs)
        if self._rounded.keys().isdisjoint(inputs) or node not in self.graph.varying:
            return exact
        rounded = super().compute(node, {x: self._rounded.get(x, inputs[x]) for x in inputs})
        if isinstance(exact, Tensor):
            error = (rounded - exact).detach()
            return self.watch((node, "weights"), exact, self._uncorrected(node, error))
        pairs = zip(exact, rounded, strict=True)
        return tuple(self.watch((node, "weights"), x, (y - x).detach()) for x, y in pairs)

    def _uncorrected(self, layer: Node, error: Tensor) -> Tensor:
        """A corrected bias takes away the mean error, and makes up for earlier layers' too."""
        enough = error.numel() >= _VALUES_FOR_A_MEAN * error.shape[channel_axis(layer)]
        return without_mean(layer, error) if enough and layer in self._corrected else error

    def write(self, node: Node, value: Any) -> Any:
        return super().write(node, value) if node in self.grids else value


def ranked_causes(build: Build, samples: Sequence[Sequence[Array]]) -> list[Cause]:
    """The largest first. `samples` are physical inputs, in order."""
    if "dequantize_per_tensor" in load_program(build, "float").operator_counts():
        return []  # the model came quantized, so its roundings are its own and no loss
    with isolated():
        taken_apart = unrounded(build, samples[0])
        program = taken_apart.program
        run = _Costs(taken_apart, BatchedGraph(program.module.graph))
        calls = list(calls_of(program, list(map(tuple, samples))))
        length = min(STRETCH, len(calls)) if program.states else 1
        runs = [calls[at : at + length] for at in range(0, len(calls) - length + 1, length)]
        stretches = Stretches.of(runs, len(program.states))
        costs = run.costs(Judge(Run(run.graph), stretches, batch_size(run.structure)))
    return _Describer(taken_apart, run, build.options).causes(costs)


class _Describer:
    def __init__(self, taken_apart: Unrounded, run: _Costs, options: Mapping[str, Any]) -> None:
        self._formats, self._run, self._options = taken_apart.formats, run, options
        self._structure = run.structure
        self._names = Names(taken_apart.program, run.structure)
        self._results = {run.structure.producer(x): x for x in reversed(run.structure.stored)}

    def causes(self, costs: Mapping[Hashable, float]) -> list[Cause]:
        total, found = sum(costs.values()), []
        for key, cost in sorted(costs.items(), key=lambda item: -item[1]):
            if cost <= _LEAST_SHARE * total:
                break
            assert isinstance(key, tuple)
            node, kind = key
            if kind == "weights":
                weights = self._formats[parameters_of(node)[0][0]]
                node = self._results[node]
                what, advice = self._of_weights(self._names[node], weights)
            else:
                what, advice = (self._of_clipping if kind == "clipping" else self._of_rounding)(
                    node
                )
            layer = self._structure.producer(node)
            origin = merged_origin(read_origin(layer.meta), read_origin(node.meta))
            place = (self._names[node], origin.modules, origin.line)
            found.append(Cause(*place, what, math.sqrt(cost), cost / total, advice))
        return found

    def _of_weights(self, name: str, weights: WeightFormat) -> tuple[str, str]:
        if weights.bits == 4:
            advice = f"Keep them at 8 bits with the option precision={name}=int8."
        elif weights.has_one_scale:
            advice = "They share one scale. Try the option weights=per-channel."
        else:
            advice = (
                "They already have 8 bits and a scale for each channel, so no option helps. Give "
                "the layer inputs of more even sizes, or use quantization-aware training."
            )
        return f"rounding its weights to {weights.bits} bits", advice

    def _of_clipping(self, node: Node) -> tuple[str, str]:
        advice = "Its range is too narrow: calibrate on more samples that are like these"
        if self._options.get("calibration_method", "minmax") != "minmax":
            advice += ", or use calibration_method=minmax"
        for name, output in self._names.outputs.items():
            if self._structure.before_moves(output) is node and "output_ranges" in self._options:
                advice += f", or give the range with output_ranges={name}=LOW:HIGH"
        return "clipping its values", f"{advice}."

    def _of_rounding(self, node: Node) -> tuple[str, str]:
        grid, options, remedies = self._run.coarsest[node], self._options, []
        used = self._run.seen[node].span / grid.range.span
        if grid.dtype == "int8" and used < _UNUSED_RANGE:
            remedy = (
                f"Its range is too wide, as its values span only {used:.1%} of it: remove outliers "
                "from the calibration data"
            )
            if options.get("calibration_method") == "minmax":
                remedy += ", or try the option calibration_method=percentile"
            remedies.append(f"{remedy}.")
        if "precision" not in options:
            remedies.append("Compile again with this version, which can widen it.")
        elif grid.dtype == "int8" and (readers := self._wide_readers(node)):
            layers = dict.fromkeys(
                self._names[x] for x in (node, *readers) if x in self._structure.stored
            )
            remedy = f"Widen it with the option precision={','.join(f'{x}=int16' for x in layers)}"
            if options.get("activations") == "int8":
                remedy += ", or let activations=auto choose"
            remedies.append(f"{remedy}.")
        elif grid.dtype == "int8":
            remedies.append("Its layers have no int16 form. Try quantization-aware training.")
        else:
            remedies.append(
                "It is already int16, so no option helps. Rewrite the model so that this tensor "
                "holds values of more even sizes."
            )
        return f"rounding its values to {grid.dtype}", " ".join(remedies)

    def _wide_readers(self, node: Node) -> list[Node]:
        """The layers that could take the tensor as int16, wherever it moves."""
        structure, pending, found = self._structure, [node], []
        while pending and can_write_wide(structure, node):
            source = pending.pop()
            for reader in structure.readers[source]:
                if reader in structure.stored and structure.before_moves(reader) is node:
                    pending += [] if reader in pending else [reader]
                elif can_read_wide(structure, reader, source):
                    found.append(reader)
        return found
