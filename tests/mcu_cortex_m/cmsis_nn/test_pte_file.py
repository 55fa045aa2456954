"""What the file holds besides operators: views, state, loops and its boundary."""

import dataclasses
import json

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.base.errors import SimulationError
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.random.weighted import linear_of
from mcu_core.testing.kernels import Draw
from mcu_simulators.pte.program import CallKernel, slots_in
from tests.support.cmsis_nn import graph_of, open_pte, random_inputs, sample


def assert_same_calls(graph, calls=1):
    runner, reference = open_pte(graph), ir.Interpreter(graph)
    for _ in range(2):
        for seed in range(calls):
            inputs = random_inputs(graph, seed)
            for found, expected in zip(runner.invoke(inputs), reference.run(inputs), strict=True):
                np.testing.assert_array_equal(found, expected)
        runner.reset()
        reference.reset()
    return runner


def cut(name, source, start, size):
    out = ir.Tensor(name, (size,))
    return ir.Slice(name=name, inputs=(source,), outputs=(out,), starts=(start,), steps=(1,))


def join(name, *parts):
    out = ir.Tensor(name, (sum(part.size for part in parts),))
    return ir.Concat(name=name, inputs=parts, outputs=(out,), axis=0)


def test_reshapes_and_contiguous_slices_cost_no_instruction():
    x = ir.Tensor("x", (16,))
    part = cut("part", x, 4, 8)
    view = ir.Reshape(name="view", inputs=part.outputs, outputs=(ir.Tensor("y", (2, 4)),))
    runner = assert_same_calls(ir.Graph.of([part, view], [x], view.outputs))
    assert runner.program.instructions == ()


@pytest.mark.parametrize("size", [3, 4])
def test_a_delay_line(size):
    x, history = ir.Tensor("x", (size,)), ir.Tensor("history", (2 * size,))
    window = join("window", history, x)
    kept = cut("kept", window.output, size, 2 * size)
    state = ir.State(history, kept.output, np.arange(2 * size, dtype=np.int8))
    graph = ir.Graph.of([window, kept], [x], [window.output, history])
    runner = assert_same_calls(dataclasses.replace(graph, states=(state,)), calls=4)
    assert runner.profile(random_inputs(graph)).state_bytes == 2 * size


def test_two_states_that_trade_places():
    x, first, second = (ir.Tensor(name, (4,)) for name in ("x", "first", "second"))
    states = (
        ir.State(first, second, np.full(4, 1, np.int8)),
        ir.State(second, first, np.full(4, 2, np.int8)),
    )
    assert_same_calls(dataclasses.replace(ir.Graph.of([], [x], [first, x]), states=states), calls=3)


def test_outputs_may_be_inputs_constants_or_repeated():
    x, fixed = ir.Tensor("x", (5,)), ir.Tensor("fixed", (3,), data=np.array([1, 2, 3], np.int8))
    both = join("both", x, fixed, x)
    assert_same_calls(ir.Graph.of([both], [x], [x, fixed, both.output, both.output]))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_recurrent_layer_does_not_grow_with_its_sequence(kind):
    def file_bytes(steps):
        (op,) = sample(kind, 1)
        x, y = (dataclasses.replace(t, shape=(steps, *t.shape[1:])) for t in (op.input, op.output))
        op = dataclasses.replace(op, inputs=(x, *op.inputs[1:]), outputs=(y, *op.outputs[1:]))
        return len(open_pte(graph_of([op])).artifact.files["model.pte"])

    assert abs(file_bytes(128) - file_bytes(8)) <= 32  # padding


def test_every_constant_is_used_and_shared_ones_are_stored_once():
    op = linear_of(Draw(0), (1, 200), 50)
    once, twice = (open_pte(graph_of([op] * count)) for count in (1, 2))
    sizes = [len(runner.artifact.files["model.pte"]) for runner in (once, twice)]
    assert sizes[1] - sizes[0] < 1000 < op.weights.size
    calls = [call for call in twice.program.instructions if isinstance(call, CallKernel)]
    used = {slot for call in calls for slot in slots_in(call.arguments)}
    assert used >= {slot for slot in twice.program.slots if slot.data is not None}


def real_valued_graph():
    graph = graph_of([linear_of(Draw(0), (1, 9), 4)])
    inputs, outputs = (
        tuple(dataclasses.replace(spec, dtype="float32", scale=0.25, zero_point=3) for spec in side)
        for side in (graph.input_specs, graph.output_specs)
    )
    return dataclasses.replace(graph, input_specs=inputs, output_specs=outputs)


@pytest.mark.parametrize(("options", "storage"), [({}, "float32"), ({"io": "int8"}, "int8")])
def test_the_boundary_is_float_unless_asked(options, storage):
    build = build_graph(real_valued_graph(), "cortex-m4", "cmsis-nn", options=options)
    pte = build.artifact("pte")
    assert [spec.storage for spec in pte.inputs + pte.outputs] == [storage] * 2
    x = np.array([[0.125, 0.375, -0.125, 1e9, -1e9, 3, -7.3, 20, 0]], np.float32)
    np.testing.assert_array_equal(
        build.run(x, simulator="pte"), build.run(x, simulator="reference")
    )


def test_a_file_is_refused_on_a_core_that_it_does_not_fit():
    build = build_graph(real_valued_graph(), "cortex-m55", "cmsis-nn")
    build.runner("pte", {"core": "cortex-m85"}).close()
    with pytest.raises(SimulationError, match=r"written for the MVE .* DSP"):
        build.runner("pte", {"core": "cortex-m4"})


def test_the_manifest_lists_the_operators_and_the_bytes_repeat(tmp_path):
    first, second = (build_graph(real_valued_graph(), "cortex-m3", "cmsis-nn") for _ in "12")
    assert first.artifact("pte").files == second.artifact("pte").files
    manifest = json.loads((first.save(tmp_path / "out") / "manifest.json").read_text())
    (details,) = (entry["details"] for entry in manifest["artifacts"] if entry["kind"] == "pte")
    with first.runner("pte") as session:
        assert details["operators"] == sorted(session.runner.program.operators)
    assert details["instruction_set"] == "SCALAR"
