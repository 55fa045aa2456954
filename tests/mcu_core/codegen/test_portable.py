"""Portable kernels against the reference: alone, and in whole bundles."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.base.errors import DataError, ModelError
from mcu_core.codegen.fusion import fuse
from mcu_core.codegen.layout import BundleLayout
from mcu_core.codegen.portable import portable_kernel
from mcu_core.compiler.pipeline import build_graph
from mcu_core.stages.kernels import KernelContext
from mcu_core.testing.kernels import KINDS, PortableKernels, check_kernels, sample_operators
from tests.mcu_core.codegen.graphs import PLAIN, Net, bundle, least_in, random_graph, selector

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no host compiler, cc")
NARROW = dataclasses.replace(PLAIN, features=("narrow-multiply",))


@pytest.fixture
def sanitized(tmp_path):
    probe = ["cc", "-fsanitize=address,undefined", "-xc", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main(void) { return 0; }", capture_output=True).returncode:
        pytest.skip("cc has no address and undefined-behaviour sanitizers")
    return {"sanitize": True}


def check(ops, target=PLAIN, **arguments):
    report = check_kernels(ops, target, PortableKernels(), simulator="host", **arguments)
    assert report.checked == len(ops)


def every_kind(count, seed):
    return [op for kind in KINDS for op in sample_operators(kind, count, seed)]


def test_every_operator_has_a_kernel_or_needs_none():
    classes = (getattr(ir, name) for name in ir.__all__)
    concrete = {c.kind for c in classes if issubclass(c, ir.Op) and c is not ir.Op}
    assert concrete - set(KINDS) == {"rescaling", "weighted", "pool", "recurrent", "reshape"}


@pytest.mark.parametrize(("target", "optimize"), [(PLAIN, "speed"), (NARROW, "size")])
def test_kernels_give_the_reference_bytes(target, optimize):
    check(every_kind(5, seed=len(optimize)), target, optimize=optimize)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("target", "optimize"), [(PLAIN, "speed"), (NARROW, "size")])
def test_kernels_have_no_undefined_behaviour(kind, target, optimize, sanitized):
    check(sample_operators(kind, 30, len(optimize)), target, optimize=optimize, options=sanitized)


@pytest.mark.parametrize("target", [PLAIN, NARROW])
def test_sums_that_wrap_and_extreme_rescales_are_defined(target, sanitized):
    net = Net()
    net.linear(net.input(3, 5), 63 * 6)
    limits = np.iinfo(np.int32)
    op = dataclasses.replace(
        net.ops[0],
        bias=np.repeat([limits.max, limits.min, limits.max - 40000, 0, 2**30, -77], 63),
        rescale=ir.Rescale(
            np.resize([limits.max, 2**30, 0, limits.max - 2, 1], 63 * 6).astype(np.int32),
            np.resize(np.arange(-31, 31), 63 * 6).astype(np.int32),
        ),
    )
    check([op], target, options=sanitized)


def _per_channel(op):
    """Each rescale of the operator, with another multiplier for each channel."""
    channels, arrays = op.output.shape[-1], np.random.default_rng(0)

    def spread(rescale):
        return ir.Rescale.of(np.resize(rescale.factor, channels) * arrays.uniform(0.5, 1, channels))

    changes = {k: spread(v) for k, v in vars(op).items() if isinstance(v, ir.Rescale)}
    if isinstance(op, ir.Add):
        changes["input_rescales"] = tuple(map(spread, op.input_rescales))
    return dataclasses.replace(op, **changes)


def _is_allowed(op):
    try:
        op.check()
    except ir.GraphError as error:
        return "a rescale" not in str(error)
    return True


def test_any_rescale_may_vary_by_channel_unless_the_operator_refuses_it():
    ops = [_per_channel(op) for op in every_kind(2, 0) if isinstance(op, ir.Rescaling)]
    check(list(filter(_is_allowed, ops)))


@pytest.mark.parametrize("scale", [1e-9, 0.004, 0.06, 1.0, 40.0])
def test_softmax_keeps_only_the_powers_that_count(scale):
    net = Net()
    for shape in ((40, 1), (200, 2), (60, 12), (2, 4095)):
        net.op(ir.Softmax, [net.input(*shape)], net.tensor(shape), **ir.Softmax.parameters(scale))
    check(net.ops)
    powers = portable_kernel(net.ops[0], KernelContext(PLAIN)).constants["powers"]
    assert len(powers) <= min(256, 14 / scale + 1)


def test_lookups_and_movement_take_every_type():
    net, types = Net(), ("int8", "uint8", "int16", "int32")
    for dtype in types:
        limits = np.iinfo(dtype)
        for source in types[:3]:
            entries = 257 if source == "int16" else 256
            table = net.arrays.integers(limits.min, limits.max, entries, dtype, endpoint=True)
            x = net.input(3, 101, dtype=source)
            net.op(ir.Lookup, [x], net.tensor(x.shape, dtype), table=table)
        x = net.input(3, 5, 34, dtype=dtype)
        for value in (limits.min, limits.max):
            net.moved(ir.Pad, [x], (4, 7, 35), before=(1, 0, 1), after=(0, 2, 0), value=value)
        net.moved(ir.Transpose, [x], (5, 3, 34), permutation=(1, 0, 2))
        net.moved(ir.Slice, [x], (3, 5, 33), starts=(2, 0, 1), steps=(-1, 0, 1))
        net.concat([x, net.input(3, 5, 2, dtype=dtype)], 2)
    check(net.ops)


def test_recurrent_code_does_not_grow_with_the_sequence():
    def text(op, steps):
        x, y = (dataclasses.replace(t, shape=(steps, *t.shape[1:])) for t in (op.input, op.output))
        op = dataclasses.replace(op, inputs=(x, *op.inputs[1:]), outputs=(y, *op.outputs[1:]))
        files = bundle(ir.Graph.of([op], op.inputs, op.outputs)).files
        return sum(data.count(b";") for data in files.values())

    for op in (*sample_operators("lstm", 1), *sample_operators("gru", 1)):
        assert text(op, 8) == text(op, 128)


def _smallest_build(graph):
    """With as many bands and moves as lower its RAM."""
    with pytest.raises(ModelError) as refusal:
        build_graph(graph, "cortex-m0plus", options={"ram": 1})
    least = least_in(refusal.value)
    return build_graph(graph, "cortex-m0plus", options={"ram": least})


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))]
)
def test_every_layer_of_a_random_graph_gives_the_reference_bytes(seed):
    graph, values = random_graph(seed), Net(seed).values
    reference = ir.Interpreter(graph)
    build = _smallest_build(graph)
    layers = BundleLayout.of(build.artifact("c")).layers
    shown = {output.tensor for layer in layers for output in layer.outputs}
    computed = (op for op in fuse(graph, selector()).ops if isinstance(op, ir.Rescaling))
    assert shown >= {op.output.name for op in computed}
    with build.runner("host") as session:
        for _ in range(3):
            inputs = [values(tensor.shape) for tensor in graph.inputs]
            expected = {t.name: value for t, value in reference.trace(inputs).items()}
            traced = session.runner.trace(inputs)
            assert set(traced) == shown
            for name, value in traced.items():
                np.testing.assert_array_equal(value, expected[name], name)
        for found, wanted in zip(session.run_stored(inputs), reference.run(inputs), strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_a_bad_index_fails_the_inference_and_spares_the_state():
    net = Net()
    x, index, memory = net.input(1, 4), net.input(1, dtype="int32"), net.tensor((1, 4))
    total = net.add(x, memory)
    net.keep(memory, total)
    graph = net.graph(
        net.add(total, net.moved(ir.Gather, [net.constant(5, 4), index], (1, 4), axis=0))
    )
    calls = [layer.operator for layer in BundleLayout.of(bundle(graph)).layers]
    assert calls.index("gather") < calls.index("store")
    with build_graph(graph, "cortex-m0plus").runner("host") as session:
        for bad in (-1, 5):
            with pytest.raises(DataError, match="gather"):
                session.run_stored([net.values((1, 4)), np.array([bad], np.int32)])
