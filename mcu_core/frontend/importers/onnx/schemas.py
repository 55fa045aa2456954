"""What the ONNX standard says of a node: its attributes, their defaults, and its definition."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from mcu_core.fx.builder import dtype_of, shape_of

# These have no converter, since the standard's definition by simpler operators serves as well.
_EXPANDED = {
    *("BlackmanWindow", "CenterCropPad", "HammingWindow", "HannWindow"),
    *("MeanVarianceNormalization", "RotaryEmbedding"),
}


def _domain(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def operator_key(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node) else node.op_type


def is_expanded(node: NodeProto) -> bool:
    return operator_key(node) in _EXPANDED


def given_attributes(
    node: NodeProto, arguments: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    """A node in a function may refer to `arguments`, the attributes of the function's caller."""
    return {
        attribute.name: arguments[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        for attribute in node.attribute
        if not attribute.ref_attr_name or attribute.ref_attr_name in arguments
    }


def checked_schema(
    node: NodeProto, attributes: Mapping[str, AttributeProto], opsets: Mapping[str, int]
) -> OpSchema | None:
    """None outside the standard. Raises ValueError for a node that breaks its schema.

    An attribute that no converter reads would otherwise be ignored, and the result be wrong.
    """
    domain = _domain(node)
    if domain not in ("", "ai.onnx.ml"):
        return None
    if domain not in opsets or not onnx.defs.has(node.op_type, opsets[domain], domain):
        raise ValueError("the file's opset has no such operator")
    schema = onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    declared: Mapping[str, Any] = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared or declared[name].type.value != attribute.type:
            raise ValueError(f"the attribute {name!r} is unknown, or has the wrong type")
    for name, entry in declared.items():
        if entry.required and name not in attributes:
            raise ValueError(f"the attribute {name!r} is missing")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"it has {len(node.input)} inputs")
    return schema


def default_attributes(schema: OpSchema | None) -> dict[str, AttributeProto]:
    declared = schema.attributes.items() if schema else ()
    return {name: entry.default_value for name, entry in declared if entry.default_value.type}


def definition(
    schema: Any,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Any],
) -> FunctionProto:
    """The operator in terms of others. That may depend on its attributes and input types."""
    if schema.has_function:
        function: FunctionProto = schema.function_body
        return function
    resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    types = [_type_of(value).SerializeToString() for value in inputs]
    function = FunctionProto()
    function.ParseFromString(
        schema.get_context_dependent_function(resolved.SerializeToString(), types)
    )
    return function


def _type_of(value: Any) -> TypeProto:
    if value is None:
        return TypeProto()
    name = str(dtype_of(value)).removeprefix("torch.").replace("float32", "float").upper()
    return onnx.helper.make_tensor_type_proto(
        onnx.TensorProto.DataType.Value(name), shape_of(value)
    )
