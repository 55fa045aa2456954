"""Each fault is planted in a registered plugin, and a shared check must catch it."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from mcu_core import Fallback, IntegerBackend, Pass, hookimpl, ir
from mcu_core.base.errors import ModelError
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import PortableKernels
from mcu_core.testing.matrix import Check
from mcu_core.testing.running import run_check
from tests.support.firmware import build_of

TARGET = "cortex-m4"


class Sound(IntegerBackend):
    name = "planted"

    def supports(self, target):
        return target.name == TARGET


@pytest.fixture
def plant():
    def register(*objects, hook="mcu_backends"):
        registry().register(SimpleNamespace(**{hook: hookimpl(lambda: list(objects))}), "planted")

    build_of()
    registry.cache_clear()
    yield register
    registry.cache_clear()


def check(case, step, backend="planted"):
    run_check(Check(case, backend, TARGET, step))


def with_bias(graph, bias_of):
    ops = [
        dataclasses.replace(op, bias=bias_of(op).astype(np.int32))
        if isinstance(op, ir.Weighted)
        else op
        for op in graph.ops
    ]
    return dataclasses.replace(graph, ops=tuple(ops))


def round_down(graph):
    return with_bias(graph, lambda op: op.bias - 0.5 / op.rescale.factor)


def round_one_late(graph):
    """The smallest fault there is: only sums at a rounding boundary change."""
    return with_bias(graph, lambda op: op.bias - 1)


def drop_bias(graph):
    return with_bias(graph, lambda op: op.bias * 0)


def swap_outputs(graph):
    return dataclasses.replace(graph, outputs=graph.outputs[::-1])


def transpose_output(graph):
    (y,) = graph.outputs
    turned = dataclasses.replace(y, name="turned", shape=y.shape[::-1])
    order = tuple(reversed(range(len(y.shape))))
    op = ir.Transpose(name="turn", inputs=(y,), outputs=(turned,), permutation=order)
    return dataclasses.replace(graph, ops=(*graph.ops, op), outputs=(turned,))


FAULTS = [
    (round_down, "operator.conv2d_3x3"),
    (drop_bias, "operator.linear"),
    (swap_outputs, "fault.three_outputs"),
    (transpose_output, "operator.conv2d_3x3"),
]


@pytest.mark.parametrize("case", sorted({case for _, case in FAULTS}))
def test_a_sound_backend_passes(plant, case):
    plant(Sound())
    for step in ("stages", "placement", "qemu"):
        check(case, step)


@pytest.mark.parametrize(("fault", "case"), FAULTS)
def test_a_fault_in_the_passes(plant, fault, case):
    class Faulty(Sound):
        def passes(self, program, context):
            return fault(super().passes(program, context))

    plant(Faulty())
    with pytest.raises(AssertionError, match="lowered model differs from the quantized"):
        check(case, "stages")


@pytest.mark.parametrize(("fault", "case"), [*FAULTS, (round_one_late, "operator.conv2d_1x1")])
def test_a_fault_in_serialization(plant, fault, case):
    class Faulty(Sound):
        def serialize(self, lowered, context):
            return super().serialize(fault(lowered), context)

    plant(Faulty())
    check(case, "stages")
    with pytest.raises(AssertionError, match=r"qemu differs from the lowered.*none may") as caught:
        check(case, "qemu")
    snippet = caught.value.__notes__[0].partition("To reproduce:\n")[2]
    with pytest.raises(AssertionError, match="qemu differs from the lowered"):
        exec(snippet, {})


def test_a_fault_in_quantization_shows_only_against_the_float_model(plant):
    class Faulty(Sound):
        def quantize(self, program, calibration, context):
            narrow = [tuple(x / 2 for x in sample) for sample in calibration]
            return super().quantize(program, narrow, context)

    plant(Faulty())
    with pytest.raises(AssertionError, match="qemu differs from the float model"):
        check("operator.linear", "qemu")


def library_that_also(code):
    class Planted(PortableKernels):
        name, priority = "planted", 1000

        def select(self, op, context):
            kernel = super().select(op, context)
            return dataclasses.replace(kernel, call=f"{kernel.call}\n{code}", scratch_bytes=4096)

    return Planted()


def test_a_scratch_overrun(plant):
    plant(library_that_also("((char *)scratch)[4096] = 1;"), hook="mcu_kernel_libraries")
    with pytest.raises(AssertionError, match="byte 4096 of scratch"):
        check("kernel.linear", "qemu", "cortex-m")


def test_a_silent_float_kernel(plant):
    code = "{ volatile float y = output0[0]; output0[0] = (int8_t)y; }"
    plant(library_that_also(code), hook="mcu_kernel_libraries")
    check("operator.linear", "qemu", "cortex-m")
    with pytest.raises(AssertionError, match=r"No fallback is listed.*computes in float"):
        check("operator.linear", "stages", "cortex-m")


def test_passes_that_leave_everything_in_float(plant):
    class Idle(Sound):
        def passes(self, program, context):
            return program

        def serialize(self, lowered, context):
            return super().serialize(super().passes(lowered, context), context)

    plant(Idle())
    with pytest.raises(AssertionError, match=r"No fallback is listed.*dequantizes"):
        check("operator.linear", "placement")


def test_a_backend_that_ignores_its_kernels(plant, monkeypatch):
    def serialize(self, lowered, context):
        plain = dataclasses.replace(context, kernel_libraries=())
        return IntegerBackend.serialize(self, lowered, plain)

    monkeypatch.setattr(type(registry().backends["cortex-m"]), "serialize", serialize)
    with pytest.raises(AssertionError, match="Nothing is accelerated"):
        check("operator.conv2d_3x3", "placement", "cortex-m")


def test_a_listed_fallback_fails_placement_only(plant):
    class Open(Sound):
        def serialize(self, lowered, context):
            bundle, graph = super().serialize(lowered, context)
            return [dataclasses.replace(bundle, fallbacks=(Fallback("c", "linear", "why"),)), graph]

    plant(Open())
    check("operator.linear", "qemu")
    with pytest.raises(AssertionError, match=r"fall back: linear \(why\)"):
        check("operator.linear", "placement")


def test_declaring_a_case_unsupported_excuses_a_refusal_but_no_wrong_value(plant):
    class Excused(Sound):
        expected_failures = {"operator.*": "not yet"}  # noqa: RUF012

        def passes(self, program, context):
            if "relu" in program.operator_counts():
                raise ModelError("No ReLU.")
            return drop_bias(super().passes(program, context))

    plant(Excused())
    with pytest.raises(pytest.xfail.Exception, match="not yet"):
        check("operator.batch_norm_folded", "qemu")
    with pytest.raises(AssertionError, match="differs"):
        check("operator.linear", "qemu")


@pytest.mark.parametrize("where", ["hook", "backend"])
def test_a_pass_that_wrongly_says_it_is_exact(plant, where):
    @dataclasses.dataclass(frozen=True)
    class Late(Pass):
        name = "late"

        def run(self, graph, context):
            return round_one_late(graph)

    class WithPass(Sound):
        graph_passes = (Late(),)

    if where == "hook":
        plant(Late(), hook="mcu_passes")
    else:
        plant(WithPass())
    with pytest.raises(AssertionError, match="The pass 'late' says that it is exact"):
        check("operator.conv2d_1x1", "stages", "cortex-m" if where == "hook" else "planted")


def test_a_pass_that_breaks_the_graph_is_named(plant):
    @dataclasses.dataclass(frozen=True)
    class Forgetful(Pass):
        name = "forgetful"

        def run(self, graph, context):
            return dataclasses.replace(graph, ops=graph.ops[:-1])

    plant(Forgetful(), hook="mcu_passes")
    with pytest.raises(ir.GraphError, match="After the pass 'forgetful'"):
        check("operator.linear", "stages", "cortex-m")
