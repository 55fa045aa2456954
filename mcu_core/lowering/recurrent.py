"""LSTM and GRU layers."""

from collections.abc import Mapping

import numpy as np
from torch.fx import Node

from mcu_core import ir
from mcu_core.ir.grids import Grid
from mcu_core.lowering.call import Call, array_of, steps_and_scales
from mcu_core.lowering.emitter import grid_of, reach_of, safe_rescale
from mcu_core.lowering.views import View

# A cell grows by at most 1 a step, and this far out its tanh has long saturated.
_LARGEST_CELL = 64.0


def _magnitude(view: View) -> float:
    grid, data = grid_of(view.tensor), view.tensor.data
    return grid.range.magnitude if data is None else float(np.abs(grid.dequantize(data)).max())


def _projection(weight: Node, bias: Node, x: ir.Tensor) -> ir.Projection:
    steps, scales = steps_and_scales(weight)
    offsets = np.rint(array_of(bias) / (scales * x.scale))
    bound = np.abs(steps.astype(np.int64)).sum(1) * reach_of(x) + np.abs(offsets)
    rescale = safe_rescale(scales * x.scale * 2**12, bound)
    return ir.Projection(steps.copy(), offsets.astype(np.int32), rescale)


def recurrent(call: Call, grids: Mapping[int, Grid]) -> list[View]:
    """The sequence and the last states. `grids` has those of the results that are used."""
    out, (_, given, parameters) = call.out, call.args[:3]
    x = out.arrange(call.input, (0, 1, 2))
    initial = [call.view(state) for state in (given if call.name == "lstm" else [given])]
    steps, (_, batch, size) = x.shape[0], initial[0].shape

    state_grids = [Grid.wide(max(_magnitude(initial[0]), 1.0))]
    if call.name == "lstm":
        start, last = _magnitude(initial[1]), grids[2].range.magnitude if 2 in grids else 0
        state_grids.append(Grid.wide(min(start + steps, max(_LARGEST_CELL, start + 1, 2 * last))))
    states = [
        out.arrange(out.convert(view, grid), (0, 1, 2), (batch, size))
        for view, grid in zip(initial, state_grids, strict=True)
    ]
    hidden = state_grids[0]
    sequence = grids.get(0, Grid.covering(hidden.range))
    kind: type[ir.Recurrent] = ir.Gru
    fields = {"to_hidden": ir.Rescale.of(2.0**-15 / hidden.scale)}
    if call.name == "lstm":
        kind, cell = ir.Lstm, state_grids[1]
        fields = {
            "to_hidden": ir.Rescale.of(2.0**-30 / hidden.scale),
            "to_cell": ir.Rescale.of(2.0**-30 / cell.scale),
            "from_cell": safe_rescale(cell.scale * 2**12, 2**15),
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
            from_input=_projection(parameters[0], parameters[2], x),
            from_hidden=_projection(parameters[1], parameters[3], states[0]),
            rescale=safe_rescale(hidden.scale / sequence.scale, 2**15),
            **fields,  # type: ignore[arg-type]
        )
    )
    return [View.of(first, first.shape), *(View.of(t, (1, batch, size)) for t in finals)]
