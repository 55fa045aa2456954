"""Walks an ONNX graph, and builds each node with its converter. Constants fold on the way."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto
from torch import Tensor
from torch.fx import Node

from mcu_core.base import limits
from mcu_core.base.errors import McuError, ModelError
from mcu_core.base.origin import Origin
from mcu_core.frontend.blame import first_line
from mcu_core.frontend.importers.onnx import schemas
from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converter,
    DynamicallyQuantized,
    NotConstantError,
    Quantized,
    UnsupportedNodeError,
    is_constant,
    require_small,
)
from mcu_core.frontend.importers.onnx.operators import CONVERTERS
from mcu_core.frontend.importers.onnx.ordering import live_nodes, names_read, subgraphs
from mcu_core.frontend.importers.onnx.reading import ModelFile, opsets_of
from mcu_core.fx.builder import is_float, shape_of

_DEEPEST_NESTING = 32
# Loops are written out, and most of what they repeat is shape arithmetic that folds away.
_MOST_CONVERSIONS = 5 * limits.MAX_GRAPH_NODES
# The result of a node that could not be converted, or that depends on one.
_UNKNOWN: Any = object()


@dataclass(frozen=True)
class _Scope:
    """Where a node stands. In a function, `caller` names the node that called it."""

    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    caller: str = ""
    depth: int = 0


class GraphConverter:
    def __init__(self, file: ModelFile, b: BoundedBuilder, input_names: Mapping[Node, str]) -> None:
        self._file, self._b, self._input_names = file, b, input_names
        self._functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self._stored_types: dict[str, int] = {}
        self._problems: list[str] = []
        self._conversions = self._constant_bytes = 0

    def convert(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The model's outputs. Raises one ModelError that lists every unsupported node."""
        scope = _Scope(ChainMap(), self._file.opsets)
        outputs = self._graph(self._file.model.graph, inputs, scope)
        if any(isinstance(value, DynamicallyQuantized) for value in outputs):
            self._problems.append("DynamicQuantizeLinear: its integers are an output")
        if self._problems:
            listed = "".join(f"\n  - {problem}" for problem in dict.fromkeys(self._problems))
            raise ModelError(
                f"{self._file.name} has unsupported operators:{listed}\n"
                "Replace them, or cut them off with onnx.utils.extract_model."
            )
        return [self._plain(value) for value in outputs]

    def _graph(self, graph: GraphProto, inputs: Mapping[str, Any], outer: _Scope) -> list[Any]:
        stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self._stored_types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        values = outer.values.new_child({**stored, **inputs})
        scope = replace(outer, values=values, depth=outer.depth + 1)
        return self._nodes(graph.node, [output.name for output in graph.output], scope)

    def _nodes(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Any]:
        self._count_conversion()
        if scope.depth > _DEEPEST_NESTING:
            raise self._file.damaged("its functions or subgraphs nest without end")
        try:
            ordered, used = live_nodes(nodes, outputs)
        except ValueError as error:
            raise self._file.damaged(str(error)) from None
        for node in ordered:
            self._count_conversion()
            results = self._checked_node(node, used, scope)
            scope.values.update(zip(node.output, results, strict=False))
        return [self._value(name, scope) for name in outputs]

    def _count_conversion(self) -> None:
        self._conversions += 1
        if (
            self._conversions > _MOST_CONVERSIONS
            or len(self._b.graph.nodes) > 2 * limits.MAX_GRAPH_NODES
        ):
            raise ModelError(
                f"{self._file.name} runs more operators than the limit of "
                f"{limits.MAX_GRAPH_NODES}. Loops are written out: use LSTM or GRU nodes, or "
                "export one step."
            )

    def _value(self, name: str, scope: _Scope) -> Any:
        """Stored tensors are read on their first use."""
        holder: Any = next((values for values in scope.values.maps if name in values), None)
        if holder is None:
            raise self._file.damaged(f"no node computes the tensor {name!r}")
        if isinstance(holder[name], TensorProto | onnx.SparseTensorProto):
            holder[name] = tensor = self._file.tensor(holder[name])
            if isinstance(tensor, Tensor) and tensor.isnan().any():
                raise ModelError(
                    f"The tensor {name!r} in {self._file.name} holds NaN. The file is corrupt, or "
                    "training diverged: export it again."
                )
        return holder[name]

    def _checked_node(self, node: NodeProto, used: set[str], scope: _Scope) -> Sequence[Any]:
        """Converts a node, and turns whatever goes wrong into a message that names it."""
        label = _label(node, scope)
        try:
            if any(self._value(name, scope) is _UNKNOWN for name in names_read(node)):
                self._note_unsupported(node, scope)
                return [_UNKNOWN] * len(node.output)
            results = self._node(node, scope)
            for index, name in enumerate(node.output):
                if index >= len(results) and name in used:
                    raise UnsupportedNodeError(f"its output number {index + 1} is used")
        except UnsupportedNodeError as error:
            self._note(node, scope, f"{error}{self._advice(error)}")
            return [_UNKNOWN] * len(node.output)
        except McuError:
            raise
        except Exception as error:
            if self._problems:  # perhaps only a result of those, as inside a loop
                return [_UNKNOWN] * len(node.output)
            given = [scope.values.get(name) for name in node.input]
            shapes = [list(shape_of(x)) for x in given if isinstance(x, Node | Tensor)]
            raise ModelError(
                f"The node {label!r} ({_printable(node.op_type)}) of {self._file.name} is not "
                f"valid for inputs of shapes {shapes} ({first_line(error)}). Check the shapes of "
                "the example. If they are right, the file is corrupt: export it again."
            ) from error
        return results

    def _note(self, node: NodeProto, scope: _Scope, reason: str = "") -> None:
        operator = _printable(schemas.operator_key(node))
        self._problems.append(
            f"{operator} in node {_label(node, scope)!r}" + (f": {reason}" if reason else "")
        )

    def _note_unsupported(self, node: NodeProto, scope: _Scope) -> None:
        """Checks what can be checked of a node whose inputs are not known."""
        converter = CONVERTERS.get(schemas.operator_key(node))
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function is not None and scope.depth <= _DEEPEST_NESTING:
            within = replace(scope, caller=_label(node, scope), depth=scope.depth + 1)
            for inner in function.node:
                self._count_conversion()
                self._note_unsupported(inner, within)
        elif converter is None and not schemas.is_expanded(node):
            self._note(node, scope)
        elif converter and converter.only_constants:
            self._note(node, scope, "it is supported only on constants")
        for graph in subgraphs(node):
            for inner in graph.node:
                self._note_unsupported(inner, scope)

    def _advice(self, error: UnsupportedNodeError) -> str:
        """Names the inputs to fix, if the value comes from integer inputs alone."""
        if not isinstance(error, NotConstantError):
            return ""
        sources = {error.value}
        for node in reversed(self._b.graph.nodes):
            if node in sources:
                sources.update(node.all_input_nodes)
        inputs = [node for node in self._input_names if node in sources]
        if not inputs or any(map(is_float, inputs)):
            return ""
        name = self._input_names[inputs[0]]
        return f". Fix the input with constants={{{name!r}: VALUE}} or --constant {name}=VALUE"

    def _node(self, node: NodeProto, scope: _Scope) -> Sequence[Any]:
        inputs = [self._value(name, scope) if name else None for name in node.input]
        given = schemas.given_attributes(node, scope.arguments)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._inline(function, inputs, defaults | given, _label(node, scope), scope)
        converter = CONVERTERS.get(schemas.operator_key(node))
        if converter is None and not schemas.is_expanded(node):
            raise UnsupportedNodeError
        schema = schemas.checked_schema(node, given, scope.opsets)
        attributes = schemas.default_attributes(schema) | given
        if converter is None:
            inputs = [self._plain(x) for x in inputs]
            function = schemas.definition(schema, node, attributes, inputs)
            return self._inline(function, inputs, attributes, _label(node, scope), scope)
        if converter.only_constants and not is_constant(inputs):
            raise UnsupportedNodeError("it is supported only on constants")
        if node.op_type == "Constant" and "value" in given:
            self._stored_types[node.output[0]] = given["value"].t.data_type

        origin = Origin("", (_label(node, scope),), node.op_type, node.op_type)

        def run(graph: GraphProto, arguments: Sequence[Any], replaced: Any = ()) -> list[Any]:
            named = dict(zip((value.name for value in graph.input), arguments, strict=True))
            results = self._graph(graph, dict(replaced) | named, scope)
            self._b.origin = origin
            if any(result is _UNKNOWN for result in results):
                raise ValueError("a subgraph has unsupported operators")
            return [self._plain(result) for result in results]

        call = Call(
            self._b,
            schema.since_version if schema else 1,
            {name: self._attribute(attribute) for name, attribute in attributes.items()},
            len(node.output),
            [self._stored_types.get(name, 0) for name in node.input],
            {name: self._value(name, scope) for name in names_read(node)},
            run,
        )
        self._b.origin = origin
        return self._apply(converter, call, inputs)

    def _apply(self, converter: Converter, call: Call, inputs: list[Any]) -> Sequence[Any]:
        moved = inputs[0] if converter.moves and isinstance(inputs[0], Quantized) else None
        if moved:
            inputs = [moved.real, *inputs[1:]]
        if not converter.reads_quantized:
            inputs = [self._plain(x) for x in inputs]
        result = converter.convert(call, *inputs)
        results = result if isinstance(result, tuple) else (result,)
        for value in results:
            if isinstance(value, Node | Tensor):
                require_small(shape_of(value))
            if isinstance(value, Tensor):
                self._constant_bytes += value.nbytes
        what, fix = f"What {self._file.name} computes from its constants", "Use a smaller model."
        limits.check_size(what, self._constant_bytes, limits.MAX_WEIGHT_BYTES, ModelError, fix)
        return [replace(moved, real=value) for value in results] if moved else results

    def _plain(self, value: Any) -> Any:
        return value.steps(self._b) if isinstance(value, Quantized) else value

    def _inline(
        self,
        function: FunctionProto,
        inputs: Sequence[Any],
        arguments: Mapping[str, AttributeProto],
        caller: str,
        outer: _Scope,
    ) -> list[Any]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        scope = _Scope(ChainMap(values), opsets, arguments, caller, outer.depth + 1)
        return self._nodes(function.node, function.output, scope)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return self._file.tensor(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode() if attribute.type == AttributeProto.STRING else value


def _printable(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not valid UTF-8."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else name
    return text if text.isprintable() else repr(text)[1:-1]


def _label(node: NodeProto, scope: _Scope) -> str:
    """The layer's name: that of the node, or else that of its first output."""
    own = _printable(node.name or next(filter(None, node.output), ""))
    if not scope.caller:
        return own
    return f"{scope.caller}/{own}" if node.name else scope.caller
