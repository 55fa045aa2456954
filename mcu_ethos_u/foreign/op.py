"""The integer graph's stand-in for such an operator. It dequantizes, calls it, and quantizes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.model.memory_format import dequantize, quantize
from mcu_core.stages.operator import Lowering, Operator


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatCall(ir.Op):
    """An ATen operator in float, for a .pte file. `recipe` is the text of a `Recipe`."""

    operator: str
    recipe: str = field(repr=False)

    def check(self) -> None:
        self.require_tensors(max(len(self.inputs), 1))

    def compute(self, *inputs: Array) -> Array:
        import torch

        from mcu_ethos_u.foreign.recipe import Recipe

        recipe, values = Recipe.from_text(self.recipe), []
        for x, tensor, (shape, dtype) in zip(inputs, self.inputs, recipe.inputs, strict=True):
            real = dequantize(x, tensor.scale, tensor.zero_point) if dtype == "float32" else x
            values.append(torch.from_numpy(np.array(real, dtype).reshape(shape)))
        result = recipe.run(values).numpy()
        if result.dtype.kind != "f":
            return np.asarray(result, np.int64)
        return quantize(result, self.output.scale, self.output.zero_point, self.output.dtype)


def _lower(call: Any) -> Any:
    from mcu_core.fx.builder import dtype_of, is_float
    from mcu_core.lowering.chains import integer_grid
    from mcu_core.lowering.views import View

    nodes, operator, recipe = call.args
    views = map(call.view, nodes)
    inputs = [call.out.arrange(view, range(len(view.shape))) for view in views]
    grid = call.grid if is_float(call.node) else integer_grid(dtype_of(call.node))
    result = call.out.emit(FloatCall, inputs, call.shape, grid, operator=operator, recipe=recipe)
    return View.of(result, call.shape)


def _lowerings() -> list[Lowering]:
    from mcu_ethos_u.foreign.recipe import TORCH_OPERATOR

    return [Lowering(TORCH_OPERATOR, _lower, reads_int16=True, writes_int16=True)]


OPERATOR = Operator(FloatCall, lowerings=_lowerings)
