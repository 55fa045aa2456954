"""A stream's ring buffers, through ExecuTorch's portable kernels."""

from collections.abc import Sequence

import numpy as np

from mcu_core.codegen.pte.builder import Builder, OptionalTensors, Value
from mcu_core.ir.ops.ring import RingOp, RingPush, RingRead


def _places(builder: Builder, op: RingOp, cursor: Value, first: int, count: int) -> Value:
    """`RingOp.places`, for a cursor that is within the ring."""
    ahead = builder.binary("add", cursor.flatten(), first + np.arange(count))
    return builder.take(builder.constant(np.arange(2 * op.depth + 1) % op.depth, "int32"), 0, ahead)


def emit_ring(
    builder: Builder, op: RingOp, inputs: Sequence[Value], outputs: Sequence[Value]
) -> None:
    ring, cursor = inputs[:2]
    if isinstance(op, RingRead):
        places = _places(builder, op, cursor, op.first, op.output.shape[op.axis])
        builder.take(ring, op.axis, places, outputs[0])
        return
    assert isinstance(op, RingPush)
    count = inputs[2].shape[op.axis]
    places = _places(builder, op, cursor, 0, count + 1)
    indices = OptionalTensors((*[None] * op.axis, places.rows(0, count)))
    builder.call("aten::index_put.out", ring, indices, inputs[2], False, out=outputs[0])
    builder.copy(places.rows(count), outputs[1])
