"""The instructions of a recipe in a .pte file."""

from collections.abc import Sequence
from typing import Any

from mcu_core.codegen.pte.builder import Dtype, KernelCall, OptionalTensors, Value
from mcu_core.codegen.pte.writer import QUANTIZED, PteWriter
from mcu_ethos_u.foreign import upstream
from mcu_ethos_u.foreign.op import FloatCall
from mcu_ethos_u.foreign.recipe import Recipe, decoded


def emit_float_call(writer: PteWriter, op: FloatCall, inputs: Sequence[Value], out: Value) -> None:
    builder, recipe, values = writer.builder, Recipe.from_text(op.recipe), []
    for x, tensor, (shape, dtype) in zip(inputs, op.inputs, recipe.inputs, strict=True):
        if dtype == "float32" and x.dtype in QUANTIZED:
            values.append(writer.dequantize(x.reshape(shape), tensor.scale, tensor.zero_point))
        else:
            values.append(builder.cast(x.reshape(shape), builder.temporary(shape, dtype)))
    for name, arguments, types in recipe.steps:
        given = decoded(arguments, values, builder.constant, Dtype)
        items = map(_argument, given, upstream.takes_optional_tensors(name))
        results = tuple(builder.temporary(*each) for each in types)
        returned = results if len(results) > 1 else results[0]
        kernel = str(upstream.out_variant(name))
        builder.instructions.append(KernelCall(kernel, (*items, *results, returned)))
        values += results
    result = values[recipe.result]
    if result.dtype == "float32":
        writer.quantize(result, op.output.scale, op.output.zero_point, out)
    else:
        builder.cast(result, out.reshape(result.shape))


def _argument(item: Any, takes_optional_tensors: bool) -> Any:
    if takes_optional_tensors:
        return OptionalTensors(tuple(item))
    return tuple(item) if isinstance(item, list) else item
