"""LSTM and GRU layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch.fx import Node

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.fx.builder import name_of
from mcu_core.ir.grids import Grid
from mcu_core.lowering.call import Call, array_of, steps_and_scales
from mcu_core.lowering.emitter import grid_of, reach_of, safe_rescale
from mcu_core.lowering.views import View

# A cell grows by at most 1 a step, and this far out its tanh has long saturated.
_LARGEST_CELL = 64.0
# Up to here tanh is within 4% of a line, and bounds for the worst case are seldom half reached.
_NEARLY_LINEAR = 0.35
_HEADROOM = 4.0


def _magnitude(view: View) -> float:
    grid, data = grid_of(view.tensor), view.tensor.data
    return grid.range.magnitude if data is None else float(np.abs(grid.dequantize(data)).max())


def _projection(weight: Node, bias: Node, x: ir.Tensor, candidate_gain: float) -> ir.Projection:
    steps, scales = steps_and_scales(weight)
    offsets = np.rint(array_of(bias) / (scales * x.scale))
    bound = np.abs(steps.astype(np.int16)).sum(1, np.int64) * reach_of(x) + np.abs(offsets)
    factors = scales * x.scale * 2**12
    factors[_candidates(weight, bias)] *= candidate_gain
    # Both projections together must fit int32.
    factors = np.minimum(factors, (2**30 - 2**10) / np.maximum(bound, 1))
    return ir.Projection(steps.copy(), offsets.astype(np.int32), safe_rescale(factors, bound))


def _candidates(weight: Node, bias: Node) -> slice:
    """The rows of the third gate, which proposes the new state in both kinds of layer."""
    (layer,) = weight.users
    size = len(array_of(bias)) // (4 if name_of(layer) == "lstm" else 3)
    return slice(2 * size, 3 * size)


def _largest_gates(parameters: Sequence[Node], x: float, hidden: float) -> Array:
    """Bounds on the gates before their functions, given bounds on the input and the state."""
    total = np.zeros(1)
    for weight, bias, reach in zip(parameters[:2], parameters[2:], (x, hidden), strict=True):
        steps, scales = steps_and_scales(weight)
        sums = np.abs(steps.astype(np.int16)).sum(1, np.int64)
        total = total + sums * scales * reach + np.abs(array_of(bias))
    return total


@dataclass(frozen=True)
class _Sizes:
    """What the states can reach, and gains that lift a faint signal above the gates' rounding.

    Near zero, tanh(k * x) is k * tanh(x). So its argument is scaled up, and its result back down.
    """

    hidden: float
    cell: float
    candidate_gain: float = 1.0
    cell_gain: float = 1.0


def _sizes(call: Call, initial: Sequence[View], grids: Mapping[int, Grid], steps: int) -> _Sizes:
    parameters, first_hidden = call.args[2], _magnitude(initial[0])
    start, last = _magnitude(initial[-1]), grids[2].range.magnitude if 2 in grids else 0
    usual = _Sizes(
        max(first_hidden, 1.0), min(start + steps, max(_LARGEST_CELL, start + 1, 2 * last))
    )

    hidden = max(first_hidden, _HEADROOM * max(x.range.magnitude for x in grids.values()))
    gates = _largest_gates(parameters, _magnitude(call.input), hidden)
    candidate = float(gates[_candidates(parameters[0], parameters[2])].max())
    if not 0 < candidate < _NEARLY_LINEAR / 2:
        return usual
    # The bias of the hidden state's projection must still fit int32 on the finer grid.
    bias_steps = np.abs(array_of(parameters[3])) / steps_and_scales(parameters[1])[1]
    hidden = min(max(hidden, float(bias_steps.max()) * 32767 / 2**29), usual.hidden)
    forgetting = float(gates.reshape(-1, initial[0].shape[-1])[1].max())
    remembered = min(steps, 1 + math.exp(min(forgetting, 30)))
    cell = max(start, candidate * remembered) if remembered < steps else start + candidate * steps
    return _Sizes(hidden, cell, _NEARLY_LINEAR / candidate, max(_NEARLY_LINEAR / cell, 1))


def recurrent(call: Call, grids: Mapping[int, Grid]) -> list[View]:
    """The sequence and the last states. `grids` has those of the results that are used."""
    out, (_, given, parameters) = call.out, call.args[:3]
    x = out.arrange(call.input, (0, 1, 2))
    initial = [call.view(state) for state in (given if call.name == "lstm" else [given])]
    steps, (_, batch, size) = x.shape[0], initial[0].shape

    sizes = _sizes(call, initial, grids, steps)
    state_grids = [Grid.wide(sizes.hidden), Grid.wide(sizes.cell)][: len(initial)]
    states = [
        out.arrange(out.convert(view, grid), (0, 1, 2), (batch, size))
        for view, grid in zip(initial, state_grids, strict=True)
    ]
    hidden = state_grids[0]
    sequence = grids.get(0, Grid.covering(hidden.range))
    kind: type[ir.Recurrent] = ir.Gru
    fields = {"to_hidden": ir.Rescale.of(2.0**-15 / hidden.scale / sizes.candidate_gain)}
    if call.name == "lstm":
        kind, cell = ir.Lstm, state_grids[1]
        fields = {
            "to_hidden": ir.Rescale.of(2.0**-30 / hidden.scale / sizes.cell_gain),
            "to_cell": ir.Rescale.of(2.0**-30 / cell.scale / sizes.candidate_gain),
            "from_cell": safe_rescale(cell.scale * 2**12 * sizes.cell_gain, 2**15),
        }
    first = out.tensor(out.op_name(kind.kind), (steps, batch, size), sequence)
    names = (f"{first.name}.hidden", f"{first.name}.cell")
    finals = [out.tensor(n, (batch, size), g) for n, g in zip(names, state_grids, strict=False)]
    out.ops.append(
        kind(
            name=first.name,
            inputs=(x, *states),
            outputs=(first, *finals),
            origin=out.origin,
            from_input=_projection(parameters[0], parameters[2], x, sizes.candidate_gain),
            from_hidden=_projection(parameters[1], parameters[3], states[0], sizes.candidate_gain),
            rescale=safe_rescale(hidden.scale / sequence.scale, 2**15),
            **fields,  # type: ignore[arg-type]
        )
    )
    return [View.of(first, first.shape), *(View.of(t, (1, batch, size)) for t in finals)]
