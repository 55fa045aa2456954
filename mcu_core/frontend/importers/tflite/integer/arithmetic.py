"""Elementwise operators with two inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.frontend.importers.tflite.call import Call, Rules
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import (
    activation,
    aligned,
    all_values,
    checked_grid,
    fused_clamp,
)
from mcu_core.ir.ops.tflite_elementwise import Difference, Divide, IntegerPrelu

rules = Rules()


def _binary(b: IntegerBuilder, call: Call, kind: type[ir.Op], **fields: Any) -> ir.Tensor:
    inputs, shape = aligned(b, [activation(b, call, index) for index in (0, 1)])
    return b.emit(kind, inputs, shape, grid_of(call.output), clamp=fused_clamp(call), **fields)


def _scales(call: Call) -> tuple[float, float, float]:
    tensors = (call.tensor(0), call.tensor(1), call.output)
    left, right, output = (checked_grid(tensor).scale for tensor in tensors)
    return left, right, output


def _sum_fields(call: Call, left: float, right: float, output: float) -> dict[str, Any]:
    shift, common = 20 if call.output.dtype == "int8" else 15, 2 * max(left, right)
    return {
        "input_rescales": (ir.Rescale.of(left / common), ir.Rescale.of(right / common)),
        "left_shift": shift,
        "rescale": ir.Rescale.of(common / (2**shift * output)),
    }


@rules.on("ADD")
def _add(b: IntegerBuilder, call: Call) -> ir.Tensor:
    return _binary(b, call, ir.Add, **_sum_fields(call, *_scales(call)))


@rules.on("SUB")
def _sub(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """An `Add`, which has tuned kernels, unless some pair of inputs would round otherwise."""
    fields = _sum_fields(call, *_scales(call))
    result = _binary(b, call, Difference, **fields)
    exact, (first, second) = b.ops[-1], fields["input_rescales"]
    negated = replace(second, multiplier=-second.multiplier)
    wiring = {
        name: getattr(exact, name) for name in ("name", "inputs", "outputs", "origin", "clamp")
    }
    add = replace(ir.Add(**wiring, **fields), input_rescales=(first, negated))
    if result.dtype == "int8":
        pairs = np.ix_(*(all_values(x) + x.zero_point for x in add.inputs))
        same = np.array_equal(add.compute(*pairs), exact.compute(*pairs))
    else:
        shifted = all_values(add.inputs[1]) << add.left_shift
        same = np.array_equal(negated.apply(shifted), -second.apply(shifted))
    if same:
        b.ops[-1] = add
    return result


@rules.on("SQUARED_DIFFERENCE")
def _squared_difference(b: IntegerBuilder, call: Call) -> ir.Tensor:
    left, right, output = _scales(call)
    shift, common = 7 if call.output.dtype == "int8" else 0, 2 * max(left, right)
    fields = {"left_shift": shift, "rescale": ir.Rescale.of(common**2 / (4**shift * output))}
    return _binary(b, call, Difference, squared=True, **_sum_fields(call, left, right, 1) | fields)


@rules.on("MUL")
def _mul(b: IntegerBuilder, call: Call) -> ir.Tensor:
    left, right, output = _scales(call)
    return _binary(b, call, ir.Mul, rescale=ir.Rescale.of(left * right / output))


@rules.on("DIV")
def _div(b: IntegerBuilder, call: Call) -> ir.Tensor:
    checked_grid(call.output, "int8")
    left, right, output = _scales(call)
    return _binary(b, call, Divide, rescale=ir.Rescale.of(left / (right * output)))


@rules.on("MINIMUM", "MAXIMUM")
def _extremum(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """It compares the stored values, whatever their scales."""
    grid = grid_of(call.output)
    inputs, shape = aligned(b, [b.operand(call, index) for index in (0, 1)])
    kind = ir.Minimum if call.kind == "MINIMUM" else ir.Maximum
    return b.emit(kind, [b.view(x, x.shape, grid) for x in inputs], shape, grid)


@rules.on("PRELU")
def _prelu(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, grid = activation(b, call, 0), grid_of(call.output)
    checked_grid(call.tensor(1), "int8")
    (x, slopes), shape = aligned(b, [x, b.operand(call, 1)])
    return b.emit(
        IntegerPrelu,
        [b.broadcast(x, shape), slopes],
        shape,
        grid,
        rescale=ir.Rescale.of(x.scale / grid.scale),
        negative=ir.Rescale.of(x.scale * slopes.scale / grid.scale),
        clamp=grid.limits,
    )
