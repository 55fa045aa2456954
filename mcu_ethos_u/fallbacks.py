"""Says what stays on the CPU, and why."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from mcu_core.base.errors import ModelError
from mcu_core.base.origin import read_origin
from mcu_core.frontend.exporting import describe
from mcu_core.model.artifacts import Fallback
from mcu_ethos_u.marks import read_user_operator
from mcu_ethos_u.upstream.emitting import has_cpu_kernel
from mcu_ethos_u.upstream.exporting import is_preserved
from mcu_ethos_u.upstream.partitioning import CALL_DELEGATE, operator_name

# The partitioner's wording, and ours.
_PLAINER = {
    "Not included in BaseTOSASupportList": "ExecuTorch has no NPU form of it",
    "Node was not marked as quantized": "ExecuTorch has no integer form of it",
    "Op is not supported on U55": "Ethos-U55 and U65 have no such operation",
    "Had torch.bool": "Ethos-U55 and U65 have no booleans",
    "Input dtype": "the NPU has no such conversion or type",
    "Output dtype": "the NPU has no such conversion or type",
    "Partition contained only": "it only copies, which makes no partition",
    "<EdgeOpOverload": "ExecuTorch has no NPU form of it for these types",
    "None (from slice": "ExecuTorch has no NPU form of this kind of indexing",
    "Indices dtype": "its indices are int64, which the NPU does not have",
    "Non-constant node with int64": "it gives int64, which the NPU does not have",
    "Non-constant int64": "it reads int64, which the NPU does not have",
    "TOSA ARGMAX produces": "it gives int64, which the NPU does not have",
    "Was first node in partition": "its input is float, from an operator on the CPU",
    "One or more inputs were not quantized": "its input is float, from an operator on the CPU",
    "One or more outputs were not": "its result is float, for an operator on the CPU",
}


def is_conversion(node: Node) -> bool:
    """Whether a call only unpacks, quantizes or dequantizes."""
    name = operator_name(node)
    return name == "getitem" or name.startswith(("quantize_per_", "dequantize_per_"))


def list_fallbacks(graph: Graph, reasons: Mapping[str, str]) -> tuple[Fallback, ...]:
    """One for each of the user's operators with a part on the CPU. `reasons` is by node name."""
    fallbacks: dict[str, Fallback] = {}
    impossible: dict[str, None] = {}
    for node in graph.nodes:
        if node.op != "call_function" or node.target == CALL_DELEGATE or is_conversion(node):
            continue
        name, line = operator_name(node), read_origin(node.meta).line
        operator, user_node = read_user_operator(node.meta)
        if not (has_cpu_kernel(node) or is_preserved(node) or name.startswith("_assert")):
            where = describe(read_origin(node.meta))
            impossible[(operator or name) + (f" at {where}" if where else "")] = None
        if (
            name == "view_copy"
            or name.startswith("_assert")
            or (name.endswith("clone_dim_order") and not operator)
        ):
            continue  # no arithmetic: the runtime aliases or copies
        reason = reasons.get(node.name, "no partition can take it")
        reason = next((new for old, new in _PLAINER.items() if reason.startswith(old)), reason)
        fallback = Fallback("pte", operator or name, reason.rstrip("."), line)
        fallbacks.setdefault(user_node or node.name, fallback)
    if impossible:
        listing = "".join(f"\n  {entry}" for entry in impossible)
        raise ModelError(
            "Neither the NPU nor ExecuTorch's CPU kernels can run these operators. Replace them, "
            f"or apply them outside the model:{listing}"
        )
    return tuple(fallbacks.values())
