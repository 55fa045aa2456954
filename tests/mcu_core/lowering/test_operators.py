"""Every spelling and random network: against float, against the quantized graph, and in C."""

import numpy as np
import pytest
import torch
from torch.fx import Interpreter

import mcu_core as mcu
from mcu_core import ir
from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import name_of
from mcu_core.fx.structure import DEQUANTIZE
from mcu_core.quantizer.finishing import grid_of
from mcu_core.testing.models import random_network
from tests.support.spellings import SPELLINGS
from tests.support.stages import Trial, trial

pytestmark = pytest.mark.filterwarnings("ignore")


def some_slow(values, every):
    marks = (() if index % every == 0 else pytest.mark.slow for index in range(len(values)))
    return [pytest.param(value, marks=mark) for value, mark in zip(values, marks, strict=True)]


class Follower(Interpreter):
    """Runs the quantized graph, and puts the integer graph's values back after each operator."""

    def __init__(self, module, tensors):
        super().__init__(module)
        self.tensors = {tensor.source: (tensor, steps) for tensor, steps in tensors.items()}
        self.deviations = {}

    def run_node(self, node):
        value, source = super().run_node(node), read_origin(node.meta).node
        if not source or source not in self.tensors or name_of(node) != DEQUANTIZE:
            return value
        tensor, steps = self.tensors[source]
        physical = value.permute(tensor.source_order).shape
        held = (steps.astype(np.float32).reshape(physical) - tensor.zero_point) * tensor.scale
        held = torch.tensor(held).permute(np.argsort(tensor.source_order).tolist())
        grid = grid_of(node)
        step = grid.scale * (256 if grid.dtype == "int16" else 1)
        self.deviations[tensor.name] = round(float((held - value).abs().max()) / step)
        return held


def deviations(result):
    """In int8 steps, for each tensor that claims to hold a node's value."""
    graph, signature = result.graph, result.pipeline.signature
    inputs = signature.physical_inputs(signature.logical_inputs(result.fresh[0]))
    stored = [spec.encode(x) for spec, x in zip(graph.input_specs, inputs, strict=True)]
    follower = Follower(result.pipeline.quantized.module, ir.Interpreter(graph).trace(stored))
    follower.run(*map(torch.tensor, inputs))
    # A softmax magnifies one step of an input that could not be put back.
    loose = {x.name for x in graph.ops if isinstance(x, ir.Softmax) and not x.input.source}
    return {name: steps for name, steps in follower.deviations.items() if name not in loose}


def assert_c_gives_the_reference(result):
    build, flatten = result.pipeline.build, result.pipeline.signature.result.flatten
    with build.runner("host") as host, build.runner("reference") as reference:
        for sample in result.fresh[:4]:
            got, wanted = (flatten(runner.run(*sample)) for runner in (host, reference))
            assert all(map(torch.equal, got, wanted))


def spelling(name):
    model, inputs = SPELLINGS[name]()
    return trial(model, *inputs)


@pytest.mark.parametrize("name", some_slow(SPELLINGS, 3))
def test_a_spelling_is_close_to_float(name):
    result = spelling(name)
    assert max(result.errors()) < 0.05
    assert max(deviations(result).values(), default=0) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_the_reference_in_c(name):
    assert_c_gives_the_reference(spelling(name))


@pytest.mark.parametrize("seed", some_slow(range(120), 20))
def test_a_random_network_agrees_in_float_reference_and_c(seed):
    network = random_network(seed)
    pipeline = mcu.Pipeline(
        network.model, network.example_inputs, "cortex-m4", network.samples(256, 0)
    )
    result = Trial(pipeline, network.samples(32, 1))
    assert max(result.errors()) < 0.15, network.model
    assert max(deviations(result).values()) <= 2, network.model
    assert_c_gives_the_reference(result)
