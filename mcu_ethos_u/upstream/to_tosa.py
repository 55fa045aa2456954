"""ExecuTorch's passes from a partition to TOSA, with ours added and idle ones left out."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from executorch.backends.arm import _passes
from executorch.backends.arm._passes.arm_pass_manager import _ExportedProgramGraphPassAdapter
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.operators.node_visitor import get_node_visitors
from executorch.backends.arm.process_node import (
    process_call_function,
    process_output,
    process_placeholder,
)
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.exir.dialects._ops import ops
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from mcu_core.base.origin import Origin, read_origin
from mcu_ethos_u.tosa_graph import native_output_hidden, new_graph
from mcu_ethos_u.upstream.exporting import edge
from mcu_ethos_u.upstream.layout import settle_layout
from mcu_ethos_u.upstream.partitioning import operator_name
from mcu_ethos_u.upstream.vela_faults import shield_reshaped_operators

_NHWC = [0, 2, 3, 1]
_MAX_PADDING = 127
_PARAMETERS_IN_META = (
    *("input_qparams", "output_qparams"),
    *("float_alpha", "float_scale", "float_input_scale"),
)


def _fold_padding(module: GraphModule) -> Any:
    """Moves a `pad` of zeros into the attribute of the TOSA convolution that reads it."""
    changed = False
    for conv in module.graph.nodes:
        if conv.target not in (
            ops.backend.tosa.CONV2D.default,
            ops.backend.tosa.DEPTHWISE_CONV2D.default,
        ):
            continue
        permute, weight, bias, stride, padding, dilation = conv.args
        if permute.target != edge.permute_copy.default or list(permute.args[1]) != _NHWC:
            continue
        pad = permute.args[0]
        if pad.target != edge.constant_pad_nd.default or len(permute.users) > 1:
            continue
        source, amounts, value = list[Any]([*pad.args, 0])[:3]
        sides: list[int] = [*amounts, 0, 0]
        (left, right, top, bottom), others = sides[:4], sides[4:]
        total = [a + b for a, b in zip(padding, (top, bottom, left, right), strict=True)]
        sizes = weight.meta["val"].shape
        kernel = sizes[1:3] if conv.target == ops.backend.tosa.CONV2D.default else sizes[:2]
        reaches = [(kernel[side // 2] - 1) * dilation[side // 2] for side in range(4)]
        fits = all(
            0 <= n <= min(reach, _MAX_PADDING) for n, reach in zip(total, reaches, strict=True)
        )
        same_zero = pad.meta["input_qparams"][0].zp == conv.meta["input_qparams"][0].zp
        if value == 0 and not any(others) and fits and same_zero:
            permute.update_arg(0, source)
            permute.meta["val"] = edge.permute_copy.default(source.meta["val"], _NHWC)
            conv.args = (permute, weight, bias, stride, total, dilation)
            if not pad.users:
                module.graph.erase_node(pad)
            changed = True
    return PassResult(module, changed)


def _copy_untouched_outputs(module: GraphModule) -> Any:
    """Vela wants some operator to write each output."""
    output = module.graph.output_node()
    untouched = [node for node in output.all_input_nodes if node.op == "placeholder"]
    for node in untouched:
        with module.graph.inserting_before(output):
            identity = module.graph.call_function(ops.backend.tosa.IDENTITY.default, (node,))
        identity.meta["val"] = node.meta["val"]
        output.replace_input_with(node, identity)
    return PassResult(module, bool(untouched))


def _dtypes(node: Node) -> list[Any]:
    return [getattr(x.meta.get("val"), "dtype", None) for x in (node, *node.all_input_nodes)]


def _is_float(node: Node) -> bool:
    return torch.float32 in _dtypes(node)


def _is_grouped(node: Node) -> bool:
    if operator_name(node) != "convolution":
        return False
    transposed, _, groups = list[Any](node.args[6:])
    depthwise = not transposed and len(_input_shape(node)) < 5 and _input_shape(node)[1] == groups
    return bool(groups > 1 and not depthwise)


def _is_large_permute(node: Node) -> bool:
    too_large = _passes.DecomposePermuteForU55Pass._violates_u55_worst_case_constraint
    return operator_name(node) == "permute_copy" and too_large(_input_shape(node))


_LEFT_OUT = (
    # Shapes are static.
    "InsertDynamicPaddingPass",
    "SymbolicToTosaShapesPass",
    # `settle_layout` does their work.
    "CanonicalizeViewCopyPermutePass",
    "FuseIdenticalInputTransformsPass",
    "FuseViewCopyTransformPass",
    "PropagateViewCopyPermuteDownPass",
    "PropagateViewCopyPermuteUpPass",
)
# These passes trace the whole graph again whether or not they change it. Each can change only
# a graph in which some node passes its test.
_NEEDED_FOR: dict[str, Callable[[Node], bool]] = {
    "DecomposeTOSAUnsupportedClampPass": lambda node: (
        operator_name(node) == "clamp"
        and (node.target == edge.clamp.Tensor or torch.int32 in _dtypes(node))
    ),
    "PromoteBoolOperandsPass": lambda node: torch.bool in _dtypes(node),
    "DecomposeGroupedConvPass": _is_grouped,
    "InsertDataLayoutCastsPass": _is_float,
    "RewriteHighRankSingletonPermutePass": lambda node: (
        operator_name(node) == "permute_copy" and len(_input_shape(node)) > 4
    ),
    "DecomposePermuteForU55Pass": _is_large_permute,
}


def _input_shape(node: Node) -> tuple[int, ...]:
    return tuple(node.all_input_nodes[0].meta["val"].shape)


class _Shapes:
    """Remembers the result shape of each call, which every pass would work out again."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def attach(self, step: Any) -> None:
        trace = step._fx

        def traced(*call: Any) -> Any:
            step.interpreter = self
            return trace(*call)

        step._fx = traced

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        key = (target, _summary(args), _summary(list(kwargs.items())))
        if key not in self._known:
            self._known[key] = target(*args, **kwargs)
        return self._known[key]

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        return args[0]


def _summary(value: Any) -> Any:
    if isinstance(value, FakeTensor) and value.constant is None:
        return (value.shape, value.stride(), value.dtype, value.fake_mode)
    return tuple(map(_summary, value)) if isinstance(value, list | tuple) else (type(value), value)


def _tell_apart(step: Any) -> None:
    """Upstream merges calls with equal arguments, though their scales or an ELU's alpha differ."""
    signature = step._build_user_signature

    def with_meta(node: Node) -> Any:
        found = signature(node)
        if found is None or operator_name(node).isupper():  # TOSA's arguments say it all
            return found
        return (*found, repr([node.meta.get(key) for key in _PARAMETERS_IN_META]))

    step._build_user_signature = with_meta


class _PassManager(_passes.ArmPassManager):  # type: ignore[misc]
    def _transform(self, program: Any, module: GraphModule) -> GraphModule:
        shapes = _Shapes()
        for step in self.passes:
            shapes.attach(step)
            name = type(step).__name__
            if isinstance(step, _passes.FuseDuplicateUsersPass):
                _tell_apart(step)
            if isinstance(step, _passes.PropagateViewCopyPermuteDownPass):
                _run(_fold_padding, program)
                _run(settle_layout, program)
                _run(shield_reshaped_operators, program)
                _run(_passes.FuseConstantArgsPass(program), program)
            calls = (node for node in program.graph.nodes if node.op == "call_function")
            if name not in _LEFT_OUT and any(map(_NEEDED_FOR.get(name, bool), calls)):
                # This one asks Vela, in this process, which transposes it can do.
                with (
                    native_output_hidden()
                    if name == "DecomposePermuteForU55Pass"
                    else nullcontext()
                ):
                    _run(step, program)
        _run(_copy_untouched_outputs, program)
        result: GraphModule = program.graph_module
        return result


def _run(step: Any, program: Any) -> None:
    if _ExportedProgramGraphPassAdapter(step).call(program).modified:
        _forget_history(program.graph_module)


def _forget_history(module: GraphModule) -> None:
    """Drops provenance that grows with each pass and is copied by the next."""
    for node in module.graph.nodes:
        for key in ("from_node", "stack_trace", "nn_module_stack"):
            node.meta.pop(key, None)


def to_tosa(partition: Any, accelerator: str) -> tuple[bytes, dict[str, Origin]]:
    """The TOSA flatbuffer of a partition's program, and the origin of each tensor in it."""
    spec = TOSABackend.filter_tosa_compile_specs(EthosUCompileSpec(accelerator))
    _forget_history(partition.graph_module)
    program, tosa_spec = copy.deepcopy(partition), spec.tosa_spec
    module = _PassManager(spec).transform_to_backend_pipeline(program, program.graph_module)
    graph = new_graph()
    visitors = get_node_visitors(tosa_spec, None)
    for node in module.graph.nodes:
        if node.op == "call_function":
            process_call_function(node, graph, visitors, tosa_spec)
        elif node.op == "placeholder" and node.users:
            process_placeholder(node, graph, program, None, tosa_spec)
        elif node.op == "output":
            process_output(node, graph, tosa_spec)
    origins: dict[str, Origin] = {}
    for node in module.graph.nodes:  # a table has no origin of its own
        inherited = [origins[source.name] for source in node.all_input_nodes[:1]]
        origins[node.name] = max([read_origin(node.meta), *inherited], key=lambda x: x != Origin())
    return bytes(graph.serialize()), origins
