"""An ill-formed graph is refused where it is made, and names its layer."""

import dataclasses
import json

import numpy as np
import pytest

from mcu_core import McuWarning, ir
from mcu_core.base.errors import BuildError
from mcu_core.ir.storage import graph_artifact, load_graph
from mcu_core.pipeline import build_graph
from mcu_core.testing.kernels import KINDS, sample_operators

replace = dataclasses.replace


def convolution(dtype="int8", channels=4, **changes):
    x, y = ir.Tensor("x", (1, 8, 8, channels), dtype), ir.Tensor("y", (1, 8, 8, 8))
    fields = {
        "weights": np.full((8, 3, 3, channels), 127, np.int8),
        "bias": np.zeros(8, np.int32),
        "window": ir.Window((3, 3), padding=(1, 1, 1, 1)),
        "rescale": ir.Rescale.of(0.001),
    }
    return ir.Conv2d(name="conv", inputs=(x,), outputs=(y,), **fields | changes)


def alone(op):
    return ir.Graph.of([op], dict.fromkeys(x for x in op.inputs if x.data is None), op.outputs)


@pytest.mark.parametrize(
    ("op", "rule"),
    [
        (convolution("int16"), "'x' must be int8, not int16"),
        (convolution(window=ir.Window((3, 3))), r"must have the shape \[1, 6, 6, 8\]"),
        (convolution(bias=np.zeros(7, np.int32)), r"bias must be int32\[8\]"),
        (convolution(weights=np.zeros((8, 3, 3, 4), np.int16)), "weights must be int8"),
        (convolution(weight_bits=4), "must fit 4 bits"),
        (convolution(clamp=(0, 200)), "clamp must fit"),
        (convolution(rescale=ir.Rescale.of([0.1, 0.2])), "1 or 8 entries"),
        (convolution(rescale=ir.Rescale.of(-0.1)), "must not be negative"),
        (convolution(channels=15000), "can overflow"),
        (convolution(bias=np.full(8, 2**31 - 1000, np.int32)), "can overflow"),
        (convolution(rescale=ir.Rescale.of(5000.0)), "can overflow"),
    ],
)
def test_an_ill_formed_convolution_is_not_built(op, rule):
    with pytest.raises(ir.GraphError, match=f"Layer 'conv' .*{rule}"):
        build_graph(alone(op), "cortex-m4")


def test_the_overflow_proof_is_tight():
    """The largest sum is that of an input of -128 throughout."""
    largest = 128 * 127 * 3 * 3 * 4
    alone(convolution(bias=np.full(8, largest - 2**31 + 1, np.int32))).verify()
    with pytest.raises(ir.GraphError, match="overflow"):
        alone(convolution(bias=np.full(8, largest - 2**31 - 1, np.int32))).verify()


@pytest.mark.parametrize("kind", KINDS)
def test_every_operator_refuses_an_output_of_another_size(kind):
    def is_well_formed(op):
        try:
            op.check()
        except ir.GraphError:
            return False
        return True

    # Some random operators wrap their sums on purpose, since kernels must match that too.
    ops = list(filter(is_well_formed, sample_operators(kind, 12)))
    assert len(ops) >= 6
    for op in ops:
        deeper = replace(op.output, shape=(3, *op.output.shape))
        assert not is_well_formed(replace(op, outputs=(deeper, *op.outputs[1:])))


def saved_with_int16_input(verified):
    artifact = graph_artifact(alone(convolution("int16")))
    document = json.loads(artifact.files["graphs/integer.json"])
    if not verified:
        del document["verified"]
    files = {**artifact.files, "graphs/integer.json": json.dumps(document).encode()}
    return replace(artifact, files=files)


def test_a_graph_is_verified_on_loading():
    with pytest.raises(BuildError, match="must be int8"):
        load_graph(saved_with_int16_input(verified=True))


def test_an_ill_formed_graph_of_the_first_format_opens_with_a_warning():
    with pytest.warns(McuWarning, match="may give wrong results"):
        assert load_graph(saved_with_int16_input(verified=False)).operator_counts() == {"conv2d": 1}


def test_a_graph_prints_one_short_line_for_each_operator():
    assert str(alone(convolution())).splitlines() == [
        "input x: int8[1, 8, 8, 4]",
        "y: int8[1, 8, 8, 8] = conv2d(x) rescale=0.001 weights=int8[8, 3, 3, 4] bias=int32[8] "
        "size=(3, 3) padding=(1, 1, 1, 1)",
        "output y = y",
    ]
