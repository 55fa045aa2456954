"""Every private name of torch and ExecuTorch that the interpreter uses."""

import importlib
import importlib.resources
from collections.abc import Callable
from functools import cache
from typing import Any

import yaml

from mcu_core.base.upstream_logs import upstream_logs_hidden

_KERNEL_LISTS = (
    "kernels/portable/functions.yaml",
    "kernels/quantized/quantized.yaml",
    "backends/cortex_m/ops/operators.yaml",
)
# The runtime registers this one itself.
_VIEW = "executorch_prim::et_view.default(Tensor self, int[] size) -> Tensor"


def read_file(data: bytes) -> Any:
    """ExecuTorch's own dataclasses: `.program` and `.mutable_data`."""
    with upstream_logs_hidden():
        from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(data)


@cache
def _declarations() -> dict[str, str]:
    texts = [_VIEW]
    for path in _KERNEL_LISTS:
        text = importlib.resources.files("executorch").joinpath(path).read_text(encoding="utf-8")
        texts += [entry.get("func") or entry["op"] for entry in yaml.safe_load(text)]
    qualified = [text if "::" in text else f"aten::{text}" for text in texts]
    return {text.partition("(")[0]: text for text in qualified}


@cache
def kernel_schema(name: str) -> Any | None:
    """The schema of a kernel such as "aten::add.out"; None if the runtime has no such kernel."""
    import torch

    declaration = _declarations().get(name)
    if declaration is None:
        return None
    if "(" in declaration:
        return torch._C.parse_schema(declaration.replace(".default(", "("))
    return torch_operator(name)._schema  # type: ignore[attr-defined]


def torch_operator(name: str) -> Callable[..., Any]:
    import torch

    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    if namespace == "quantized_decomposed":
        with upstream_logs_hidden():
            importlib.import_module("torch.ao.quantization.fx._decomposed")
    packet = getattr(getattr(torch.ops, namespace), base)
    operator: Callable[..., Any] = getattr(packet, overload or "default")
    return operator


def cmsis_buffer_bytes(function: str, instruction_set: str, **arguments: Any) -> int:
    """Asks CMSIS-NN's own size function. `instruction_set` is "MVE", "DSP" or "SCALAR"."""
    from executorch.backends.cortex_m.library import cmsis_nn

    size = getattr(cmsis_nn, f"{function}_buffer_size")
    backend = getattr(cmsis_nn.Backend, instruction_set)
    return int(size(backend, cmsis_nn.DataType.A8W8, **arguments))
