"""From an ONNX model to a float program with the file's own inputs and outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.errors import ModelError
from mcu_core.base.origin import Origin
from mcu_core.frontend.eager import isolated
from mcu_core.frontend.importers.onnx.call import BoundedBuilder
from mcu_core.frontend.importers.onnx.converter import GraphConverter
from mcu_core.frontend.importers.onnx.inputs import settle_inputs
from mcu_core.frontend.importers.onnx.layer_norms import fuse_layer_norms
from mcu_core.frontend.importers.onnx.one_versus_rest import fuse_shares
from mcu_core.frontend.importers.onnx.reading import ModelFile
from mcu_core.fx.builder import arguments_of, dtype_of, set_source, shape_of
from mcu_core.fx.folding import fold_affine
from mcu_core.model.memory_format import TensorSpec, channels_last, dim_order_of, inverse
from mcu_core.model.signature import Signature
from mcu_core.stages.importer import ImportRequest
from mcu_core.stages.programs import FloatProgram


def load_program(source: Path | onnx.ModelProto, request: ImportRequest) -> FloatProgram:
    file = ModelFile(source)
    inputs = settle_inputs(file, request)
    with isolated():
        b = BoundedBuilder()
        values: dict[str, Any] = dict(inputs.fixed)
        names, examples = {}, []
        for index, spec in enumerate(inputs.specs):
            examples.append(torch.zeros(spec.physical_shape, dtype=getattr(torch, spec.dtype)))
            # FX generates Python from a graph, so no name from the file goes into it.
            node = b.input(f"input{index}", examples[-1])
            names[node], values[spec.name] = spec.name, b.permute(node, inverse(spec.dim_order))
        results = GraphConverter(file, b, names).convert(values)
        output_names = [output.name for output in file.model.graph.output]
        _check_results(file, output_names, results)

        b.set_outputs(results)
        fuse_layer_norms(b)
        fuse_shares(b)
        b.remove_dead_code()
        fold_affine(b)
        orders = [tuple(range(len(shape_of(result)))) for result in results]
        if any(spec.dim_order != tuple(sorted(spec.dim_order)) for spec in inputs.specs):
            is_state = [name in request.state.values() for name in output_names]
            orders = _follow_memory_format(b, examples, is_state)
        module = b.finish()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "call_function"):
            set_source(node, node.name)
    outputs = []
    for name, result, order in zip(output_names, results, orders, strict=True):
        dtype = str(dtype_of(result)).removeprefix("torch.")
        outputs.append(TensorSpec(name, shape_of(result), dtype, order, dtype))
    plain = Signature.of_tensors(inputs.specs, outputs)
    return FloatProgram(
        module, Signature(plain.inputs, plain.outputs, inputs.arguments, plain.result)
    )


def _check_results(file: ModelFile, names: Sequence[str], results: Sequence[Any]) -> None:
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise file.damaged("the names of its outputs are unreadable, or repeat")
    for name, result in zip(names, results, strict=True):
        if not isinstance(result, Node | Tensor) or 0 in shape_of(result):
            raise ModelError(
                f"The output {name!r} of {file.name} is empty, or is not a tensor of numbers. "
                "Remove it with onnx.utils.extract_model."
            )


def _follow_memory_format(
    b: BoundedBuilder, examples: Sequence[Tensor], is_state: Sequence[bool]
) -> list[tuple[int, ...]]:
    """As in PyTorch, an image that is computed from a channels-last input is channels-last."""
    samples = b.finish()(*examples)
    output = b.graph.output_node()
    results, orders = arguments_of(output)[0], []
    b.graph.erase_node(output)
    for sample, tied in zip(samples, is_state, strict=True):
        is_last = dim_order_of(sample.shape, sample.stride()) == channels_last(4) and not tied
        orders.append(channels_last(4) if is_last else tuple(range(sample.dim())))
    b.origin = Origin()
    b.set_outputs(list(map(b.permute, results, orders)))
    return orders
