"""Small TOSA graphs, written directly, and run both ways: by the reference model and on the NPU."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import tosa_reference_model
import tosa_serializer as ts
from ethosu.vela import vela

from mcu_ethos_u.blob import Placement, pack_blob
from mcu_ethos_u.targets import TARGETS
from mcu_simulators.npu.machine import Machine

NPUS = {target.name: target.properties for target in TARGETS}
MAIN_NPUS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
PROPAGATE = ts.NanPropagationMode.PROPAGATE


def tosa_type(dtype):
    return getattr(ts.DType, dtype.upper())


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: str


class Graph:
    def __init__(self):
        self.serializer = ts.TosaSerializer("", targetMinor=0, targetDraft=False)
        self.rng = np.random.default_rng(0)
        self.inputs = []
        self.outputs = []
        self._count = 0
        self._blocks = []

    @property
    def _block(self):
        return self.serializer.currRegion.currBasicBlock

    def _name(self):
        self._count += 1
        return f"t{self._count}"

    def random(self, shape, dtype="int8", limits=None):
        bounds = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.rng.integers(*(limits or bounds), shape, endpoint=True).astype(dtype)

    def tensor(self, shape, dtype):
        value = Value(self._name(), tuple(int(size) for size in shape), dtype)
        self._block.addTensor(value.name, list(value.shape), tosa_type(dtype))
        return value

    def input(self, shape, dtype="int8", limits=None):
        value = self.tensor(shape, dtype)
        self._block.addInput(value.name)
        self.inputs.append((value, limits))
        return value

    def constant(self, values, dtype):
        array = np.asarray(values, "int64" if dtype == "int48" else dtype)
        value = Value(self._name(), array.shape, dtype)
        self.serializer.addConst(list(array.shape), tosa_type(dtype), array, value.name)
        return value

    def sizes(self, values):
        name = self._name()
        self.serializer.addConst([len(values)], ts.DType.SHAPE, list(values), name)
        return Value(name, (len(values),), "shape")

    def op(self, name, inputs, *attributes, shape=None, dtype=None):
        """By default the result has the first input's type, and the inputs' common shape."""
        if shape is None:
            shape = np.broadcast_shapes(*(value.shape for value in inputs))
        result = self.tensor(shape, dtype or inputs[0].dtype)
        attribute = ts.TosaSerializerAttribute()
        attribute.setAttribute(getattr(ts.Op, name), *attributes)
        names = [value.name for value in inputs]
        self.serializer.addOperator(getattr(ts.Op, name), names, [result.name], attribute)
        return result

    def rescale(self, x, scale, dtype="int8", zero_points=(0, 0), double=False):
        fractions, exponents = np.frexp(np.atleast_1d(scale))
        bits = 15 if x.dtype == "int48" else 31
        if dtype != "int8":
            zero_points = (zero_points[0], 0)
        inputs = [
            x,
            self.constant(fractions * 2**bits, f"int{bits + 1}"),
            self.constant(bits - exponents, "int8"),
            self.constant([zero_points[0] if x.dtype == "int8" else 0], x.dtype),
            self.constant([zero_points[1]], dtype),
        ]
        rounding = ts.RoundingMode.DOUBLE_ROUND if double else ts.RoundingMode.SINGLE_ROUND
        flags = (bits == 31, rounding, np.ndim(scale) > 0, False, False)
        return self.op("RESCALE", inputs, *flags, shape=x.shape, dtype=dtype)

    def conv(
        self,
        x,
        channels,
        kernel=(3, 3),
        stride=(1, 1),
        pad=(0, 0, 0, 0),
        dilation=(1, 1),
        weights=None,
        double=False,
    ):
        """A convolution and its rescale; depthwise if `channels` is None."""
        depth = x.shape[3]
        layout = (channels, *kernel, depth) if channels else (*kernel, depth, 1)
        values = weights(layout) if weights else self.random(layout, limits=(-127, 127))
        size = [
            (x.shape[1 + i] + sum(pad[2 * i : 2 * i + 2]) - (kernel[i] - 1) * dilation[i] - 1)
            // stride[i]
            + 1
            for i in range(2)
        ]
        name = "CONV2D" if channels else "DEPTHWISE_CONV2D"
        shape = (x.shape[0], *size, channels or depth)
        return self.weighted(name, x, values, shape, [pad, stride, dilation], double)

    def weighted(self, name, x, weights, shape, attributes, double=False, per_channel=True):
        wide = "int48" if x.dtype == "int16" else "int32"
        channels = shape[-1]
        constant = isinstance(weights, np.ndarray)
        inputs = [
            x,
            self.constant(weights, "int8") if constant else weights,
            self.constant(self.random(channels, "int32", (-3000, 3000)), wide),
            self.constant([-7 if x.dtype == "int8" else 0], x.dtype),
            self.constant([0], "int8"),
        ]
        lists = [list(attribute) for attribute in attributes]
        sums = self.op(name, inputs, *lists, False, tosa_type(wide), shape=shape, dtype=wide)
        spread = (weights.std() if constant else 74) * (np.prod(weights.shape) / channels) ** 0.5
        scales = self.rng.uniform(0.3, 0.7, channels if per_channel else None) / max(spread, 1)
        return self.rescale(sums, scales, x.dtype, (0, 5), double)

    def pool(self, name, x, kernel, stride=(1, 1), pad=(0, 0, 0, 0)):
        size = [
            (x.shape[1 + i] + sum(pad[2 * i : 2 * i + 2]) - kernel[i]) // stride[i] + 1
            for i in range(2)
        ]
        inputs, last = [x], PROPAGATE
        if name == "AVG_POOL2D":
            zero_point = self.constant([-3 if x.dtype == "int8" else 0], x.dtype)
            inputs, last = [x, zero_point, zero_point], ts.DType.INT32
        window = (list(kernel), list(stride), list(pad))
        return self.op(name, inputs, *window, last, shape=(x.shape[0], *size, x.shape[3]))

    def control(self, name, inputs, blocks, results):
        """COND_IF or WHILE_LOOP. `blocks` maps a name to a function from values like `results`."""
        outputs = [self.tensor(value.shape, value.dtype) for value in results]
        attribute = ts.TosaSerializerAttribute()
        attribute.setAttribute(getattr(ts.Op, name), *blocks)
        names = ([value.name for value in values] for values in (inputs, outputs))
        self.serializer.addOperator(getattr(ts.Op, name), *names, attribute)
        self._blocks += [(block, function, results) for block, function in blocks.items()]
        return outputs

    def finish(self, outputs):
        self.outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        for value in self.outputs:
            self._block.addOutput(value.name)
        for name, function, like in self._blocks:
            self.serializer.startRegion(name)
            self.serializer.addBasicBlock(name)
            arguments = [self.tensor(value.shape, value.dtype) for value in like]
            for value in arguments:
                self._block.addInput(value.name)
            for value in function(*arguments):
                self._block.addOutput(value.name)
        self.tosa = self.serializer.serialize()
        return self

    def sample(self):
        return [self.random(value.shape, value.dtype, limits) for value, limits in self.inputs]

    def expected(self, inputs):
        outputs, status = tosa_reference_model.run(self.tosa, inputs)
        assert status == tosa_reference_model.GraphStatus.TOSA_VALID
        return [
            np.asarray(array).reshape(value.shape).astype(value.dtype)
            for array, value in zip(outputs, self.outputs, strict=True)
        ]

    def run(self, machine, inputs):
        return machine.run(inputs, [(value.shape, value.dtype) for value in self.outputs])


def build(case):
    graph = Graph()
    return graph.finish(case(graph))


@cache
def compile_tosa(tosa, npu, *flags, suffix="tosa"):
    """The delegate and its fast scratch size. Later flags override the NPU's usual system."""
    with tempfile.TemporaryDirectory() as name:
        source = Path(name, f"graph.{suffix}")
        source.write_bytes(tosa)
        vela.main(
            [
                str(source),
                f"--accelerator-config={npu}",
                "--config=Arm/vela.ini",
                f"--system-config={NPUS[npu]['system_config']}",
                f"--memory-mode={NPUS[npu]['memory_mode']}",
                "--output-format=raw",
                f"--output-dir={name}",
                *flags,
            ]
        )
        with np.load(Path(name, "graph_vela.npz")) as raw:
            ports = [
                list(map(Placement, *(raw[f"{side}_{key}"].tolist() for key in Placement._fields)))
                for side in ("input", "output")
            ]
            data = raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()
            return pack_blob(*data, int(raw["scratch_size"]), *ports), int(raw["scratch_fast_size"])


def assert_matches(graph, npu, *flags, samples=2):
    machine = Machine(*compile_tosa(graph.tosa, npu, *flags))
    for _ in range(samples):
        inputs = graph.sample()
        for actual, expected in zip(
            graph.run(machine, inputs), graph.expected(inputs), strict=True
        ):
            np.testing.assert_array_equal(actual, expected, strict=True)
