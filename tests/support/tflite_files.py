"""Writes .tflite files, and runs them on TFLite Micro."""

import flatbuffers
import numpy as np
import pytest

from mcu_core.frontend.importers.tflite.plugin import TfliteImporter
from mcu_core.stages.importer import ImportRequest

_MISSING = "tflite-micro is not installed: it is in the dev extra"
schema = pytest.importorskip(
    "tflite_micro.tensorflow.lite.micro.python.schema_py_generated", reason=_MISSING
)
runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime", reason=_MISSING)

SAME, VALID = 0, 1
_TYPE_NAMES = {
    value: name.lower() for name, value in vars(schema.TensorType).items() if name.isupper()
}


class File:
    """A model under construction. Its activations are `dtype`, and tensors are indices.

    A tensor's `reach` is about the largest value that it must hold.
    """

    def __init__(self, seed=0, dtype="int8", prefix="t"):
        self.prefix = prefix  # of the tensors' names
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.operatorCodes, self.model.subgraphs = [], []
        self.main = self.subgraph()

    def subgraph(self):
        """Starts another subgraph, which takes what is added from now on."""
        self.graph = graph = schema.SubGraphT()
        graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], [], []
        self.model.subgraphs.append(graph)
        return graph

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def sizes(self, rank, most=6):
        return [self.between(1, most) for _ in range(rank)]

    def shape(self, tensor):
        return list(self.graph.tensors[tensor].shape)

    def scale(self, tensor):
        grid = self.graph.tensors[tensor].quantization
        return grid.scale[0] if grid else 1.0

    def tensor(self, shape, dtype, scale=None, zero_point=0, data=None, axis=0, **fields):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = (
            f"{self.prefix}{len(self.graph.tensors)}",
            [int(size) for size in shape],
        )
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if scale is not None and dtype not in ("float32", "bool"):
            tensor.quantization = grid = schema.QuantizationParametersT()
            grid.scale = np.atleast_1d(np.float32(scale)).tolist()
            grid.zeroPoint, grid.quantizedDimension = [int(zero_point)] * len(grid.scale), axis
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data).tobytes(), np.uint8)
        vars(tensor).update(fields)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def activation(self, shape, reach=4.0, dtype=None, **fields):
        dtype = dtype or self.dtype
        steps = 32768 if dtype == "int16" else 128
        zero_point = 0
        if dtype in ("int8", "uint8"):
            zero_point = self.pick(0, -128, self.between(-40, 40), self.between(-128, 127))
            zero_point += 128 * (dtype == "uint8")
        scale = reach / steps * self.random.uniform(0.5, 2)
        return self.tensor(shape, dtype, scale, zero_point, **fields)

    def like(self, tensor, shape, **fields):
        """A tensor of the same type and quantization."""
        other = self.graph.tensors[tensor]
        return self.tensor(
            shape, _TYPE_NAMES[other.type], quantization=other.quantization, **fields
        )

    def input(self, shape, reach=4.0, dtype=None, **fields):
        return self.feed(self.activation(shape, reach, dtype, **fields))

    def feed(self, tensor):
        self.graph.inputs.append(tensor)
        return tensor

    def values(self, shape, dtype=None):
        dtype = dtype or self.dtype
        if dtype == "float32":
            return self.random.normal(0, 1.5, shape).astype(dtype)
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)

    def constant(self, shape, reach=4.0, dtype=None):
        return self.activation(shape, reach, dtype, data=self.values(shape, dtype))

    def integers(self, values):
        return self.tensor(np.shape(values), "int32", data=np.array(values, np.int32))

    def weights(self, shape, reach, axis=None, bits=8, zero_point=0):
        """With a scale for each index along `axis`, if that is given. They include -128."""
        if self.dtype == "float32":
            return self.tensor(shape, "float32", data=self.values(shape) * np.float32(reach / 3))
        count = 1 if axis is None else shape[axis]
        scales = reach / 2 ** (bits - 1) * self.random.uniform(0.5, 2, count)
        data = self.values(shape, "int8").ravel()
        data[self.between(0, data.size - 1)] = -128
        if bits == 4:
            data = data[: (data.size + 1) // 2]
        return self.tensor(shape, f"int{bits}", scales, zero_point, data, axis or 0)

    def bias(self, count, x, weights, dtype=None):
        if self.dtype == "float32":
            return self.constant([count])
        dtype = dtype or ("int64" if self.dtype == "int16" else "int32")
        scales = self.scale(x) * np.array(self.graph.tensors[weights].quantization.scale)
        data = self.random.normal(0, 1, count) / scales
        return self.tensor([count], dtype, scales, data=data.astype(dtype))

    def add(self, kind, inputs, outputs, table=None, custom=None, **options):
        """Appends an operator, and returns `outputs`. `table` is as in "Conv2D"."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = kind if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        operator.inputs, operator.outputs = (
            list(inputs),
            np.atleast_1d(outputs).astype(int).tolist(),
        )
        operator.customOptions = custom and list(custom)
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")()
            assert set(options) <= set(vars(operator.builtinOptions))
            vars(operator.builtinOptions).update(options)
        self.graph.operators.append(operator)
        return outputs

    def to_bytes(self, outputs):
        self.main.outputs = np.atleast_1d(outputs).tolist()
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, outputs, folder):
        path = folder / "model.tflite"
        path.write_bytes(self.to_bytes(outputs))
        return path

    def samples(self, count=3):
        """Random inputs. A case sets `self.draw` where an input must stay in some range."""
        tensors = [self.main.tensors[index] for index in self.main.inputs]
        return [[self.draw(t.shape, _TYPE_NAMES[t.type]) for t in tensors] for _ in range(count)]

    def draw(self, shape, dtype):
        return np.asarray(self.values(shape, dtype))


def on_tflite_micro(path, samples):
    """The outputs of each call, in order from a fresh start."""
    content = path.read_bytes()
    outputs = schema.Model.GetRootAs(content).Subgraphs(0).OutputsLength()
    interpreter, results = runtime.Interpreter.from_bytes(content, arena_size=4 << 20), []
    for sample in samples:
        for index, array in enumerate(sample):
            interpreter.set_input(array, index)
        interpreter.invoke()
        results.append([interpreter.get_output(index).copy() for index in range(outputs)])
    return results


def run_build(build, samples, simulator):
    with build.runner(simulator) as session:
        results = [session.run(*sample) for sample in samples]
    return [list(each) if isinstance(each, tuple) else [each] for each in results]


def load(path, **request):
    """The integer graph or the float program."""
    return TfliteImporter().load(path, ImportRequest(**request))


def assert_same(found, expected, note=""):
    for ours, theirs in zip(found, expected, strict=True):
        for array, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(array, wanted, note, strict=True)
