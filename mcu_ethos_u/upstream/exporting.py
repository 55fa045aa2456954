"""From a quantized graph to ExecuTorch's edge dialect."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge
from executorch.exir.dialects._ops import ops
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only, tree_structure

from mcu_core.fx.builder import arguments_of, aten, constant_of, name_of
from mcu_core.fx.upstream import fake_tensor
from mcu_ethos_u.rewrites.elementwise import TABLES

edge: Any = ops.edge.aten
# The NPU has these whole, and ExecuTorch's CPU kernels do not.
_PRESERVED = (
    aten.linear.default,
    aten.hardsigmoid.default,
    aten.hardswish.default,
    aten.silu.default,
)
# As the rewrites call them, these are edge operators already or have a twin below.
_READY = TABLES | frozenset(
    """abs add amax amin bmm cat clamp constant_pad_nd conv2d expand_copy linear max_pool2d maximum
    minimum mul permute_copy pow slice_copy sub upsample_nearest2d view_copy""".split()  # noqa: SIM905
)


def is_preserved(node: Node) -> bool:
    return getattr(node.target, "_op", None) in _PRESERVED


def export_to_edge(module: GraphModule, inputs: Sequence[Tensor]) -> Any:
    """An `EdgeProgramManager`. Tracing is most of a compile, so it is for graphs that need it."""
    # The list is a copy, because upstream extends it.
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=list(_PRESERVED))
    if all(map(_is_ready, module.graph.nodes)):
        return EdgeProgramManager(_translate(module, inputs, config), compile_config=config)
    return to_edge(torch.export.export(module, tuple(inputs), strict=False), compile_config=config)


def _is_ready(node: Node) -> bool:
    if node.op != "call_function" or name_of(node).startswith("quantized_decomposed::"):
        return True
    if name_of(node) in ("add", "sub", "mul") and not all(isinstance(x, Node) for x in node.args):
        return False
    values = [x.meta["val"] for x in (node, *node.all_input_nodes) if "val" in x.meta]
    return name_of(node) in _READY and all(value.dtype == torch.float32 for value in values)


def _translate(module: GraphModule, inputs: Sequence[Tensor], config: Any) -> ExportedProgram:
    graph, mode = Graph(), FakeTensorMode(allow_non_fake_inputs=True)
    values: dict[Node, Node] = {}
    constants: dict[str, Tensor] = {}
    specs = []

    def fake(tensor: Tensor) -> Tensor:
        return fake_tensor(mode, tensor.shape, tensor.dtype)

    def placeholder(name: str, tensor: Tensor, kind: InputKind) -> Node:
        node = graph.placeholder(name)
        node.target, node.meta["val"] = node.name, fake(tensor)
        stored = kind == InputKind.BUFFER
        if stored:
            constants[node.name] = tensor
        specs.append(
            InputSpec(
                kind, TensorArgument(node.name), node.name if stored else None, stored or None
            )
        )
        return node

    def call(source: Node, target: Any, args: Any, kwargs: Any) -> Node:
        node = graph.call_function(
            target, *map_arg((tuple(args), kwargs), lambda x: values.get(x, x))
        )
        real = map_arg(
            (node.args, node.kwargs), lambda x: tree_map_only(Tensor, _zeros, x.meta["val"])
        )
        node.meta["val"] = tree_map_only(Tensor, fake, target(*real[0], **real[1]))
        node.meta["custom"] = dict(source.meta.get("custom", {}))
        node.meta["debug_handle"] = len(graph.nodes)
        return node

    for node in module.graph.nodes:
        if node.op == "get_attr" and node.users:
            values[node] = placeholder(f"b_{node.name}", constant_of(node), InputKind.BUFFER)
    for node, example in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        values[node] = placeholder(node.name, example, InputKind.USER_INPUT)
    for node in module.graph.nodes:
        if name_of(node) == "conv2d":
            *arguments, groups = arguments_of(node)
            values[node] = call(
                node, edge.convolution.default, [*arguments, False, [0, 0], groups], {}
            )
        elif name_of(node) == "max_pool2d":
            both = call(node, edge.max_pool2d_with_indices.default, arguments_of(node), {})
            values[node] = call(node, operator.getitem, (both, 0), {})
        elif node.op == "call_function":
            target: Any = node.target
            twin = operator.attrgetter(f"{target.namespace}.{target.__name__}")(ops.edge)
            values[node] = call(node, twin, node.args, node.kwargs)
    results: Any = map_arg(module.graph.output_node().args[0], values.__getitem__)
    graph.output(tuple(results)).meta["val"] = tuple(node.meta["val"] for node in results)

    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(x.name), None) for x in results]
    call_signature = ModuleCallSignature(
        [], [], tree_structure((tuple(inputs), {})), tree_structure(tuple(results))
    )
    root = GraphModule(torch.nn.Module(), graph)
    return ExportedProgram(
        root,
        graph,
        ExportGraphSignature(specs, outputs),
        constants,
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", call_signature)],
        verifiers=[EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)],
    )


def _zeros(example: Tensor) -> Tensor:
    return torch.zeros(example.shape, dtype=example.dtype)
