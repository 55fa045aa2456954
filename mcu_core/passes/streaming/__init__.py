"""Turns a model on whole windows into one that takes only the new frames of each.

`sweeps` knows how rows pass through each operator, `timelines` finds the rows that an earlier call
has already computed, and `rewrite` builds the graph that keeps those in ring buffers. `subtotals`
shrinks the history of a mean over time.
"""

from dataclasses import dataclass, replace

import numpy as np

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.model.stream import Stream, Streaming
from mcu_core.passes.streaming.rewrite import StreamWriter
from mcu_core.passes.streaming.subtotals import with_subtotals
from mcu_core.passes.streaming.sweeps import with_entry
from mcu_core.passes.streaming.timelines import Timelines
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass


@dataclass(frozen=True)
class StreamWindow(Pass):
    """Each call gives the bytes that the graph would give on the latest window."""

    name = "stream"
    description = "With `stream`, keeps what overlapping windows share in ring buffers"
    # Other shared passes see whole windows.
    priority = -100

    def supports(self, context: Context) -> bool:
        return context.stream is not None

    def run(self, graph: ir.Graph, context: Context) -> ir.Graph:
        assert context.stream is not None
        streaming = _streaming(graph, context.stream)
        specs, inputs = list(graph.input_specs), list(graph.inputs)
        axes = {inputs[i]: specs[i].dim_order.index(streaming.axis) for i in streaming.inputs}
        graph = with_subtotals(graph, Timelines(graph, axes, streaming.hop))
        timelines = Timelines(graph, axes, streaming.hop)
        zeros = [np.full(x.shape, x.zero_point, x.dtype) for x in graph.inputs]
        writer = StreamWriter(timelines, ir.Interpreter(graph).trace(zeros))
        for index in streaming.inputs:
            inputs[index] = writer.add_input(inputs[index], streaming.hop)
            shape = with_entry(specs[index].shape, streaming.axis, streaming.hop)
            specs[index] = replace(specs[index], shape=shape)
        for op in graph.ops:
            writer.add_op(op)
        outputs = tuple(map(writer.whole, graph.outputs))
        streamed = replace(
            graph,
            ops=tuple(writer.ops),
            inputs=tuple(inputs),
            outputs=outputs,
            input_specs=tuple(specs),
            states=tuple(writer.states),
            streaming=streaming,
        )
        _record(graph, streamed, timelines, context)
        return streamed


def _streaming(graph: ir.Graph, stream: Stream) -> Streaming:
    """The first input streams, and so does any other with as many frames on that axis."""
    first = graph.input_specs[0]
    if graph.states:
        raise ModelError(
            "A model with state already takes its frames in turn, so it cannot be streamed. "
            "Leave out stream."
        )
    if not -len(first.shape) <= stream.axis < len(first.shape):
        raise ModelError(
            f"The input '{first.name}' has the shape {list(first.shape)}, and so no axis "
            f"{stream.axis} to stream. Give its axis of time."
        )
    axis = stream.axis % len(first.shape)
    window = first.shape[axis]
    if stream.hop > window:
        raise ModelError(
            f"A hop of {stream.hop} is more than the {window} frame(s) that '{first.name}' has on "
            f"axis {axis}. Give its axis of time, and a hop within the window."
        )
    shapes = enumerate(spec.shape for spec in graph.input_specs)
    inputs = tuple(index for index, shape in shapes if shape[axis : axis + 1] == (window,))
    return Streaming(axis, stream.hop, window, inputs)


def _record(windowed: ir.Graph, streamed: ir.Graph, timelines: Timelines, context: Context) -> None:
    streaming = streamed.streaming
    assert streaming is not None
    totals = {
        "window": streaming.window,
        "hop": streaming.hop,
        "calls to fill it": streaming.calls,
        "MACs a window": sum(op.macs for op in windowed.ops),
        "MACs a call": sum(op.macs for op in streamed.ops),
        "history bytes": sum(state.read.nbytes for state in streamed.states),
    }
    context.diagnostics.record("Streaming", [totals])
    rows = []
    for op in windowed.ops:
        line, work = timelines.of.get(op.output), timelines.work.get(op.output)
        if line and work:
            again = len(work.head) + max(len(work.fresh) - max(int(line.shift), 1), 0)
            macs = op.macs * again // op.output.shape[line.axis]
            reason = "padding in time" if line.steady else "its old rows change"
        else:
            reads_window = op not in timelines.sweeps and any(x in timelines.of for x in op.inputs)
            macs, reason = op.macs * reads_window, "it reads the whole window"
        if macs:
            rows.append({"layer": op.name, "MACs a call": macs, "because": reason})
    context.diagnostics.record("Computed again in each call", rows)
