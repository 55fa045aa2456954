"""Rows that need no integer graph: the quantized graph's layers, and partition outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from mcu_core.base.arrays import Array
from mcu_core.debug.graph_values import GraphValues, QuantizedPoint, laid_out
from mcu_core.debug.rows import LayerRow, Probe


class QuantizedLayers:
    """Float against quantized, wherever the quantized graph rounds."""

    def __init__(self, points: Sequence[QuantizedPoint]) -> None:
        self.probes = []
        for point in points:
            origin = point.origin
            row = LayerRow(
                point.operator, point.name, origin.modules, origin.line, origin.node, point.dtype
            )
            row.reason = "the quantized graph's values: the target does not show this layer"
            self.probes.append(Probe(row, point.scale, point.zero_point))

    def add(self, values: GraphValues) -> None:
        for probe in self.probes:
            source = probe.row.source
            expected, actual = values.floating.get(source), values.quantized.get(source)
            if expected is None or actual is None or actual.shape != expected.shape:
                probe.row.reason = "a rewrite left no value of this shape in the quantized graph"
            else:
                probe.add_float(actual, expected, values.isolated[source])


class PartitionOutputs:
    """The tensors that an accelerator returns, as its artifact's details list them."""

    def __init__(self, observed: Sequence[Mapping[str, Any]], layers: QuantizedLayers) -> None:
        by_source = {probe.row.source: probe.row for probe in layers.probes}
        self._observed = observed
        self.probes = []
        for entry in observed:
            inner = by_source.get(entry["source"], LayerRow("", ""))
            row = LayerRow(
                entry["operator"], entry["name"], inner.modules, inner.line, entry["source"]
            )
            self.probes.append(Probe(row, entry["scale"], entry["zero_point"] or 0))

    def add(
        self, values: GraphValues, seen: Mapping[str, Array], oracle: Mapping[str, Array] | None
    ) -> None:
        for entry, probe in zip(self._observed, self.probes, strict=True):
            actual = seen.get(entry["name"])
            if actual is None:
                probe.row.reason = "the simulator does not show it"
                continue
            expected, quantized = (
                laid_out(side, entry["source"], entry["source_order"], actual.shape)
                for side in (values.floating, values.quantized)
            )
            probe.row.dtype = actual.dtype.name
            probe.add_float(actual, expected, None)
            if oracle is not None:
                probe.add_kernel(actual, oracle[entry["name"]])
            if quantized is not None:
                probe.add_lowering((oracle or seen)[entry["name"]], quantized, expected)
