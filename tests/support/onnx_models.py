"""Small ONNX models, and their results from onnxruntime and from the compiler."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mcu_core as mcu
from tests.support.stages import distance, results

onnxruntime = pytest.importorskip("onnxruntime")
onnxruntime.set_default_logger_severity(4)


@dataclass(frozen=True)
class X:
    """An input of a model, drawn evenly from `low` up to `high`."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: str = "float32"

    def draw(self, rng):
        values = rng.uniform(self.low, self.high, self.shape)
        return np.asarray(values if self.dtype == "float32" else np.floor(values), self.dtype)


def x(*shape, **settings):
    return X(shape, **settings)


def weights(*shape):
    rng = np.random.default_rng(shape)
    return rng.normal(0, 0.4, shape).astype(np.float32)


def constant(value):
    """Plain numbers become float32 or int64."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    array = np.array(value)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


class Net:
    """Builds a graph: `net.Add(net.input(x(1, 4)), 2.0)` gives the name of the result."""

    def __init__(self, opset=18, prefix=""):
        self.opset, self.prefix = opset, prefix
        self.nodes, self.stored, self.inputs, self.draws = [], [], [], []

    def input(self, drawn, name=None, shape=None):
        name = name or f"{self.prefix}x{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(drawn.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape or drawn.shape))
        self.draws.append(drawn)
        return name

    def name_of(self, value):
        if isinstance(value, X):
            return self.input(value)
        if value is None or isinstance(value, str):
            return value or ""
        name = f"{self.prefix}c{len(self.stored)}"
        self.stored.append(numpy_helper.from_array(constant(value), name))
        return name

    def node(self, operator, *inputs, outputs=1, name=None, **attributes):
        domain, _, kind = operator.rpartition(".")
        names = [f"{self.prefix}t{len(self.nodes)}_{index}" for index in range(outputs)]
        name = name or f"{self.prefix}{kind}{len(self.nodes)}"
        sources = list(map(self.name_of, inputs))
        self.nodes.append(helper.make_node(kind, sources, names, name, None, domain, **attributes))
        return names[0] if outputs == 1 else names

    def __getattr__(self, operator):
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def graph(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, results, self.stored)

    def model(self, *outputs, functions=()):
        versions = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        graph = self.graph(*outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)

    def samples(self, count, seed=0):
        rng = np.random.default_rng(seed)
        return [tuple(drawn.draw(rng) for drawn in self.draws) for _ in range(count)]


def shared_file(name):
    path = Path(os.environ.get("MCU_DATA", Path(__file__).parents[3] / "shared")) / name
    if not path.is_file():
        pytest.skip(f"{name} is not in MCU_DATA")
    return path


def expected(model, samples):
    """onnxruntime's results, one array for each output. Its optimiser would change some."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [each.name for each in session.get_inputs()]
    runs = [session.run(None, dict(zip(names, sample, strict=True))) for sample in samples]
    return [np.stack(column) for column in zip(*runs, strict=True)]


def assert_float_matches(model, samples):
    program = mcu.Pipeline(model, samples[0]).imported
    pairs = zip(results(program, program.signature, samples), expected(model, samples), strict=True)
    for got, wanted in pairs:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        noise = 2e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=noise)
    return program


def integer_errors(model, samples, calibration, target="cortex-m4"):
    """Against onnxruntime: the relative distance, or the share of integers that differ."""
    pipeline = mcu.Pipeline(model, samples[0], target, calibration)
    got = results(pipeline.lowered, pipeline.signature, samples)
    return [
        distance(a, b) if b.dtype.kind == "f" else np.mean(a != b)
        for a, b in zip(got, expected(model, samples), strict=True)
    ]
