"""LSTM and GRU as a row of steps in int16, since a command stream has no loops.

U55 holds one int16 table at a time, so tanh serves every gate: sigmoid(x) = (1 + tanh(x / 2)) / 2.
"""

from dataclasses import dataclass, replace

import numpy as np

from mcu_core import ir
from mcu_core.ir.grids import Grid
from mcu_core.lowering.emitter import grid_of
from mcu_core.stages.context import Context
from mcu_ethos_u.passes.layers import Layers
from mcu_ethos_u.passes.rewrite import Rewrite

# The reference's gates saturate at 8.
_GATE_LIMIT = 8.0
_GATES = Grid(_GATE_LIMIT / 2**15, 0, "int16")
_UNIT = Grid(2.0**-15, 0, "int16")
_WIDEST_PROJECTION = 128.0


@dataclass(frozen=True)
class UnrollRecurrentLayers(Rewrite):
    """Unrolls LSTM and GRU layers, the shortest first, up to the option unroll_steps.

    That limit is for all layers together, since Vela's time and memory grow with its square.
    """

    name = "unroll-recurrent-layers"
    exact = False
    longest: int = 0

    def run(self, graph: ir.Graph, context: Context) -> ir.Graph:
        lengths = [op.input.shape[0] for op in graph.ops if isinstance(op, ir.Recurrent)]
        limit = context.options.unroll_steps
        fitting = [n for n in set(lengths) if sum(x for x in lengths if x <= n) <= limit]
        return Rewrite.run(replace(self, longest=max(fitting, default=0)), graph, context)

    def replacement(self, op: ir.Op, new: Layers) -> list[ir.Tensor] | None:
        if not isinstance(op, ir.Lstm | ir.Gru) or op.input.shape[0] > self.longest:
            return None
        steps, batch, _ = op.input.shape
        size = op.output.shape[2]
        states = [
            new.reshape(x, *x.shape, grid=grid)
            for x, grid in zip(op.inputs[1:], _state_grids(op), strict=True)
        ]
        # Beyond this, one projection saturates a gate whatever the other adds.
        weights, bias = np.abs(op.from_hidden.weights.astype(float)), np.abs(op.from_hidden.bias)
        largest = (weights.sum(1) * 2**15 + bias) * op.from_hidden.rescale.factor / 2**12
        parts = Grid.wide(min(_GATE_LIMIT + float(largest.max()), _WIDEST_PROJECTION))

        # Every gate but the third is a sigmoid.
        gains = np.where(np.arange(len(weights)) // size == 2, 1, 0.5)

        def project(x: ir.Tensor, projection: ir.Projection) -> ir.Tensor:
            units = projection.rescale.factor / 2**12 / x.scale * gains
            return new.linear(x, projection.weights, units, parts, projection.bias)

        from_inputs = project(new.reshape(op.input, steps * batch, -1), op.from_input)
        sequence = {}
        for time in range(steps)[:: -1 if op.reverse else 1]:
            given = new.slice(from_inputs, 0, time * batch, batch)
            recalled = project(states[0], op.from_hidden)
            step = _lstm_step if isinstance(op, ir.Lstm) else _gru_step
            states = step(new, given, recalled, size, *states)
            sequence[time] = states[0]
        hidden = new.concat([sequence[time] for time in range(steps)], 0)
        return [new.variant(hidden, hidden.shape, ir.Requantize), *states]


def _state_grids(op: ir.Lstm | ir.Gru) -> list[Grid]:
    """As the reference's own rescales have them."""
    if isinstance(op, ir.Gru):
        return [Grid(2.0**-15 / float(op.to_hidden.factor[0]), 0, "int16")]
    return [Grid(2.0**-30 / float(x.factor[0]), 0, "int16") for x in (op.to_hidden, op.to_cell)]


def _tanh(new: Layers, x: ir.Tensor) -> ir.Tensor:
    return new.function(x, np.tanh, _UNIT)


def _sigmoid(new: Layers, tanh_of_half: ir.Tensor) -> ir.Tensor:
    one = new.constant([[2**14]], Grid(2.0**-14, 0, "int16"))
    return new.add(tanh_of_half, one, _UNIT, (0.5, 0.5))


def _lstm_step(
    new: Layers, given: ir.Tensor, recalled: ir.Tensor, size: int, *states: ir.Tensor
) -> list[ir.Tensor]:
    hidden, cell = map(grid_of, states)
    gates = _tanh(new, new.add(given, recalled, _GATES))
    shares = _sigmoid(new, gates)
    admit, forget, emit = (new.slice(shares, 1, index * size, size) for index in (0, 1, 3))
    candidate = new.slice(gates, 1, 2 * size, size)
    kept = new.add(new.mul(forget, states[1], cell), new.mul(admit, candidate, cell), cell)
    assert isinstance(new.original, ir.Lstm)
    level = new.emit(ir.Requantize, [kept], kept.shape, _GATES, rescale=new.original.from_cell)
    return [new.mul(emit, _tanh(new, level), hidden), kept]


def _gru_step(
    new: Layers, given: ir.Tensor, recalled: ir.Tensor, size: int, *states: ir.Tensor
) -> list[ir.Tensor]:
    hidden = grid_of(states[0])
    shares = _sigmoid(new, _tanh(new, new.add(given, recalled, _GATES)))
    reset, update = (new.slice(shares, 1, index * size, size) for index in (0, 1))
    remembered = new.mul(reset, new.slice(recalled, 1, 2 * size, size), grid_of(recalled))
    fresh = _tanh(new, new.add(new.slice(given, 1, 2 * size, size), remembered, _GATES))
    if hidden.scale < _UNIT.scale:  # the state cannot hold all of it
        fresh = new.requantize(fresh, hidden)
    change = new.add(states[0], fresh, Grid(2 * hidden.scale, 0, "int16"), (1, -1))
    return [new.add(fresh, new.mul(update, change, grid_of(change)), hidden)]
