"""From a float, hybrid or mixed file to a float program with the file's own inputs and outputs."""

from typing import Any

import numpy as np
import torch

from mcu_core.base.arrays import Array
from mcu_core.base.errors import ModelError
from mcu_core.base.origin import Origin
from mcu_core.frontend.eager import isolated
from mcu_core.frontend.importers.tflite.boundary import Port, is_resized, settle_boundary
from mcu_core.frontend.importers.tflite.call import UnsupportedError
from mcu_core.frontend.importers.tflite.floating import elementwise, layers
from mcu_core.frontend.importers.tflite.floating.builder import FloatBuilder, as_tensor
from mcu_core.frontend.importers.tflite.floating.detection import FloatDetector
from mcu_core.frontend.importers.tflite.model import DETECTION, FileModel
from mcu_core.frontend.importers.tflite.walking import Walker
from mcu_core.fx.builder import Operand, aten, dtype_of, set_source, shape_of
from mcu_core.fx.folding import fold_affine
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.signature import Signature
from mcu_core.stages.importer import ImportRequest
from mcu_core.stages.programs import FloatProgram

_RULES = elementwise.rules | layers.rules
_RULES[DETECTION] = lambda b, call: FloatDetector(b, call).outputs()


def float_program(model: FileModel, request: ImportRequest) -> FloatProgram:
    input_ports, output_ports = settle_boundary(model, request)
    with isolated():
        b = FloatBuilder(_RULES)
        walker = Walker(model, b, is_resized(input_ports))
        try:
            results = walker.run([_input(b, port) for port in input_ports])
            b.fx.origin = Origin()
            outputs = [
                as_tensor(port.tensor, x) if isinstance(x, np.ndarray) else x
                for port, x in zip(output_ports, results, strict=True)
            ]
            b.fx.set_outputs([*outputs, *(_next(b, *state) for state in walker.states)])
        except (UnsupportedError, ValueError, RuntimeError) as error:
            raise ModelError(f"{model.name} may be damaged: {error}. Convert it again.") from None
        fold_affine(b.fx)
        module = b.fx.finish()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "call_function"):
            set_source(node, node.name)
    signature = Signature.of_tensors(
        [_spec(port, port.shape) for port in input_ports if port.fixed is None],
        [_spec(port, shape_of(x)) for port, x in zip(output_ports, outputs, strict=True)],
    )
    return FloatProgram(module, signature, tuple(b.buffers))


def _input(b: FloatBuilder, port: Port) -> Any:
    if port.fixed is not None:
        return port.fixed
    x, declared = b.input(port.shape, getattr(torch, port.tensor.dtype)), port.tensor
    if not declared.is_quantized:
        return x
    centred = b.call(aten.sub.Tensor, b.fx.cast(x, torch.float32), declared.zero_point)
    return b.call(aten.mul.Tensor, centred, declared.scale)


def _next(b: FloatBuilder, read: Operand, value: Operand | Array) -> Any:
    held = torch.tensor(np.array(value)) if isinstance(value, np.ndarray) else value
    return b.reshape(b.fx.cast(held, dtype_of(read)), shape_of(read))


def _spec(port: Port, shape: tuple[int, ...]) -> TensorSpec:
    dtype = port.tensor.dtype
    return TensorSpec(port.name, shape, dtype, tuple(range(len(shape))), dtype)
