import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings

from mcu_core import ir
from mcu_core.ir.random.weighted import conv2d_of
from mcu_core.testing.kernels import (
    KINDS,
    Draw,
    PortableKernels,
    check_graph,
    check_kernels,
    operators,
    sample_operators,
)
from tests.support.firmware import build_of


class Altered(PortableKernels):
    def __init__(self, change):
        self.change = change

    def select(self, op, context):
        return self.change(super().select(op, context), op)


def then(code):
    def change(kernel, op):
        text = code.format(size=op.output.size, scratch=kernel.scratch_bytes)
        return dataclasses.replace(kernel, call=f"{kernel.call}\n{text}")

    return Altered(change)


@pytest.fixture
def conv():
    build_of()
    return conv2d_of(Draw(1), (1, 6, 5, 4), 8, ir.Window((3, 3), padding=(1, 1, 1, 1)))


def test_every_operator_with_a_kernel_has_a_strategy():
    classes = [x for x in map(vars(ir).get, ir.__all__) if isinstance(x, type)]
    leaves = {x.kind for x in classes if issubclass(x, ir.Op) and not x.__subclasses__()}
    assert leaves - {"reshape"} <= set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_operators_repeat_and_respond_to_their_inputs(kind):
    ops = sample_operators(kind, 30)
    assert list(map(repr, ops[:5])) == list(map(repr, sample_operators(kind, 5)))
    draw, varied = Draw(0), 0
    for op in ops:
        assert op.kind == kind
        inputs = [[draw.integers(t.shape, t.dtype) for t in op.inputs] for _ in range(2)]
        if kind in ("gather", "scatter"):
            inputs = [[values, np.zeros_like(indices), *more] for values, indices, *more in inputs]
        varied += not np.array_equal(*(op.run(x)[0] for x in inputs))
    assert varied >= 20


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(operators("conv2d"))
def test_hypothesis_draws_valid_operators(op):
    assert op.run([np.zeros(op.input.shape, np.int8)])[0].shape == op.output.shape


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("output0[{size} - 1] ^= 1;", r"1 of 240 values differ, first at \(0, 5, 4, 7\)"),
        ("output0[{size}] = 0;", "byte 240 of output0"),
        ("output0[-1] = 0;", "byte -1 of output0"),
        ("((char *)scratch)[{scratch}] = 0;", "of scratch"),
        ("((int8_t *)input0)[119] = 0;", "of input0"),
        ("if ((uintptr_t)input0 % 16) output0[0] ^= 1;", "values differ"),
        ("if (input0[118] == -128 && input0[119] == -128) output0[0] ^= 1;", "extremes|lowest"),
    ],
)
def test_a_planted_kernel_fault_is_caught(conv, code, message):
    with pytest.raises(AssertionError, match=message):
        check_kernels([conv], "cortex-m4", then(code))


def test_a_lead_that_is_too_small_is_caught(conv):
    assert check_kernels([conv], "cortex-m4", PortableKernels()).kernels == {"conv2d": 1}
    in_place = Altered(lambda kernel, op: dataclasses.replace(kernel, overlap={0: 64}))
    with pytest.raises(AssertionError, match="output 64 below input0"):
        check_kernels([conv], "cortex-m4", in_place)


def test_declined_operators_are_reported(conv):
    report = check_kernels([conv], "cortex-m4", Altered(lambda kernel, op: None))
    assert (report.checked, report.declined) == (0, (conv,))


def test_a_graph_is_checked_through_its_backend(conv, monkeypatch):
    graph = ir.Graph.of([conv], conv.inputs, conv.outputs)
    check_graph(graph, "cortex-m4")
    monkeypatch.setattr(ir.Conv2d, "finish", lambda self, total: total * 0)
    with pytest.raises(AssertionError, match="values differ"):
        check_graph(graph, "cortex-m4")
