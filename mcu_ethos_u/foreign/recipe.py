"""Calls of ExecuTorch's portable kernels as plain data, which both torch and a .pte can run."""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcu_core.base.arrays import Array
from mcu_core.base.errors import BuildError, DataError
from mcu_core.fx.upstream import tree_leaves
from mcu_ethos_u.foreign import upstream

TORCH_OPERATOR = "mcuflow::float_call"

Type = tuple[list[int], str]  # a tensor's shape and dtype


@dataclass(frozen=True)
class Recipe:
    """Each step is an operator, all its arguments, and the types of its results.

    In the arguments, {"value": n} is an input or, counting on, a result of a step. `result` counts
    in the same way.
    """

    inputs: list[Type]
    steps: list[tuple[str, list[Any], list[Type]]]
    result: int

    @staticmethod
    @lru_cache(maxsize=64)
    def from_text(text: str) -> "Recipe":
        return Recipe(**json.loads(text))

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        values = list(inputs)
        for name, arguments, _ in self.steps:
            if upstream.out_variant(name) is None:
                raise BuildError(f"{name} is no kernel of ExecuTorch. Compile the model again.")
            given = decoded(arguments, values, torch.from_numpy, lambda x: getattr(torch, x))
            try:
                values += tree_leaves(upstream.call(name, given))
            except IndexError as error:
                raise DataError(f"{name} got an index that is out of range.") from error
        return values[self.result].contiguous()


def encoded_array(tensor: Tensor) -> dict[str, Any]:
    array = tensor.detach().contiguous().numpy()
    text = base64.b64encode(array.tobytes()).decode()
    return {"data": text, "shape": list(tensor.shape), "dtype": array.dtype.name}


def decoded(
    item: Any, values: Sequence[Any], constant: Callable[[Array], Any], dtype: Callable[[str], Any]
) -> Any:
    if isinstance(item, list):
        return [decoded(each, values, constant, dtype) for each in item]
    if not isinstance(item, dict):
        return item
    if "value" in item:
        return values[item["value"]]
    if "data" not in item:
        return dtype(item["dtype"])
    array = np.frombuffer(base64.b64decode(item["data"]), item["dtype"])
    return constant(array.reshape(item["shape"]).copy())


_LIBRARY = torch.library.Library("mcuflow", "FRAGMENT")
_LIBRARY.define("float_call(Tensor[] inputs, str operator, str recipe) -> Tensor")
# As a composite operator it would go through vmap, which prints warnings for rare operators.
for _key in ("CPU", "Autograd"):
    _LIBRARY.impl(
        "float_call", lambda inputs, _, recipe: Recipe.from_text(recipe).run(inputs), _key
    )
