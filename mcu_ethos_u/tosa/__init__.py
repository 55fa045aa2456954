"""From the integer graph to TOSA, with the reference's bytes.

An operator that has no exact form here runs on the host core. That includes every operator that
this package does not know.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mcu_core import ir
from mcu_core.base.arrays import Shape
from mcu_core.ir.ops import integers, wide
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.foreign.op import FloatCall
from mcu_ethos_u.tosa import elementwise, masks, movement, pooling, softmax, weighted
from mcu_ethos_u.tosa.builder import Builder, Value, as_image, stored_type

# Each takes the builder, the operator and its inputs. A value has the bytes of its tensor, in
# any shape.
_EMITTERS: dict[type[ir.Op], Callable[..., Value]] = {
    ir.Conv2d: weighted.convolution,
    ir.DepthwiseConv2d: weighted.convolution,
    ir.Linear: weighted.linear,
    ir.Matmul: weighted.matmul,
    wide.WideConv2d: weighted.convolution,
    wide.WideDepthwiseConv2d: weighted.convolution,
    wide.WideLinear: weighted.linear,
    wide.WideMatmul: weighted.matmul,
    ir.Add: elementwise.add,
    ir.Mul: elementwise.mul,
    ir.Minimum: elementwise.extremum,
    ir.Maximum: elementwise.extremum,
    ir.Requantize: elementwise.requantize,
    ir.Lookup: elementwise.lookup,
    integers.IntegerArithmetic: masks.compare,
    integers.Select: masks.select,
    ir.MaxPool: pooling.max_pool,
    ir.AvgPool: pooling.average_pool,
    wide.WideMaxPool: pooling.max_pool,
    wide.WideAvgPool: pooling.average_pool,
    ir.ReduceSum: pooling.reduce_sum,
    ir.ReduceMax: pooling.reduce_max,
    ir.Argmax: pooling.argmax,
    ir.Softmax: softmax.softmax,
    ir.Reshape: movement.reshape,
    ir.Transpose: movement.transpose,
    ir.Pad: movement.pad,
    ir.Slice: movement.slice_,
    ir.Concat: movement.concat,
}


@dataclass(frozen=True)
class Tosa:
    """A file, the shapes of its inputs and outputs, and the layer of each tensor in it."""

    data: bytes = field(repr=False)
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    layers: Mapping[str, str] = field(repr=False)

    def layer_of(self, tensor: str) -> str:
        """Vela names a tensor of its own by extending the name of one of ours."""
        return self.layers.get(tensor.partition("x")[0] + "x", "")


def why_not_on_npu(op: ir.Op, is_u85: bool) -> str | None:
    builder = Builder(is_u85)
    try:
        _emit(builder, op, [_source(builder, tensor) for tensor in op.inputs])
    except RefusalError as refusal:
        return str(refusal)
    return None


def to_tosa(
    ops: Sequence[ir.Op],
    inputs: Sequence[ir.Tensor],
    outputs: Sequence[ir.Tensor],
    is_u85: bool,
    shielded: Collection[ir.Op] = (),
) -> Tosa:
    """Copies keep Vela from merging each of `shielded` with the operators around it."""
    from mcu_ethos_u.tosa.file import tosa_file

    builder = Builder(is_u85)
    values = {tensor: _source(builder, tensor) for tensor in inputs}
    taken = list(values.values())
    for op in ops:
        builder.layer = op.name
        operands = [values.get(tensor) or _source(builder, tensor) for tensor in op.inputs]
        if op in shielded:
            values[op.output] = builder.copy(_emit(builder, op, list(map(builder.copy, operands))))
        else:
            values[op.output] = _emit(builder, op, operands)
    results: list[Value] = []
    for tensor in outputs:
        value = values[tensor]
        source = value.inputs[0] if value.operator == "RESHAPE" else value
        # Vela gives each input and output memory of its own.
        results.append(builder.copy(source) if source in (*taken, *results) else source)
    data, layers = tosa_file(builder.values, taken, results)
    return Tosa(data, tuple(x.shape for x in taken), tuple(x.shape for x in results), layers)


def _source(builder: Builder, tensor: ir.Tensor) -> Value:
    shape, dtype = as_image(tensor.shape), stored_type(tensor.dtype)
    if tensor.data is not None:
        return builder.constant(tensor.data.reshape(shape), dtype)
    return builder.op("INPUT", [], shape=shape, dtype=dtype)


def _emit(builder: Builder, op: ir.Op, operands: Sequence[Value]) -> Value:
    if isinstance(op, FloatCall):
        raise RefusalError("it has no integer form, so ExecuTorch's CPU kernels run it in float")
    if isinstance(op, ir.Gather | integers.CheckedIndex):
        raise RefusalError("the host core checks that each index is within the table")
    if isinstance(op, ir.Recurrent):
        raise RefusalError("the recurrent layers have more steps than the option unroll_steps")
    if type(op) not in _EMITTERS:
        raise RefusalError("the NPU has no exact form of it")
    return _EMITTERS[type(op)](builder, op, *operands)
