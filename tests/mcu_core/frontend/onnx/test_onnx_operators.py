"""Each operator against onnxruntime: in float, and all the way to integers."""

import re
from pathlib import Path

import pytest
from onnx import TensorProto

from mcu_core.frontend.importers.onnx.operators import CONVERTERS
from tests.support.onnx_cases import CASES, CONSTANTS
from tests.support.onnx_models import Net, assert_float_matches, integer_errors, x

# A rounding to int8 moves these results by a whole step, or to another index.
STEPPED = {"Ceil", "Floor", "Round", "Sign", "Mod", "Hardmax", "Shrink", "ThresholdedRelu"}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_float_graph_matches(case):
    net, model = case.build()
    assert_float_matches(model, net.samples(2))


@pytest.mark.filterwarnings("ignore::mcu_core.McuWarning")
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.slow] * bool(i % 20)) for i, c in enumerate(CASES)],
    ids=str,
)
def test_the_integer_graph_is_close(case):
    net, model = case.build()
    samples = net.samples(24)
    is_stepped = case.operator in STEPPED or case.operator.endswith("Binarizer")
    assert max(integer_errors(model, samples, samples)) < (0.3 if is_stepped else 0.05)


@pytest.mark.parametrize("case", CONSTANTS, ids=str)
def test_constants_fold(case):
    net = Net(case.opset)
    made = net.Cast(net.node(case.operator, *case.inputs, **case.attributes), to=TensorProto.FLOAT)
    program = assert_float_matches(net.model(net.Add(made, x(1))), net.samples(1))
    assert program.operator_counts() == {"add": 1}


def test_the_manual_lists_every_operator():
    words = re.findall(r"\w+", (Path(__file__).parents[4] / "docs" / "onnx.md").read_text())
    assert {name.rpartition(".")[2] for name in CONVERTERS} <= set(words)
