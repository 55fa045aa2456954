"""Files that the real runtime would reject, made by damaging good ones."""

import dataclasses

import numpy as np
import pytest
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

from mcu_core import ir
from mcu_core.base.errors import SimulationError
from mcu_core.ir.random.weighted import conv2d_of, linear_of
from mcu_core.testing.kernels import Draw
from mcu_simulators.pte.runner import PteRunner
from tests.support.cmsis_nn import graph_of, open_pte, random_inputs

CONV = graph_of([conv2d_of(Draw(0), (1, 5, 5, 4), 4, ir.Window((3, 3)))])
X, Y = ir.Tensor("x", (4, 3)), ir.Tensor("y", (2, 3))


def damaged(graph, change, written_for="MVE", core="MVE"):
    """`change` gets the plan, and the values of its first instruction's arguments."""
    artifact = open_pte(graph, written_for).artifact
    file = deserialize_pte_binary(artifact.files["model.pte"])
    del file.program.execution_plan[1:]
    plan = file.program.execution_plan[0]
    change(plan, [plan.values[index] for index in plan.chains[0].instructions[0].instr_args.args])
    files = {"model.pte": bytes(serialize_pte_binary(file))}
    return PteRunner(dataclasses.replace(artifact, files=files), "pte", instruction_set=core)


def resize_scratch(change):
    def apply(plan, arguments):
        arguments[12].val.sizes[0] += change
        arguments[12].val.allocation_info.memory_offset_low = plan.non_const_buffer_sizes[1]
        plan.non_const_buffer_sizes[1] += 1024

    return apply


def share_memory(plan, arguments):
    arguments[-1].val.allocation_info = arguments[0].val.allocation_info
    plan.non_const_buffer_sizes[1] += 1024


DAMAGE = {
    "needs exactly 192": resize_scratch(16),
    "scratch has 176 bytes": resize_scratch(-16),
    "no such operator": lambda plan, _: setattr(plan.operators[0], "name", "aten::linear"),
    "`input_offset` must be int": lambda _, args: setattr(args[6], "val", schema.Double(1.0)),
    "takes 14 arguments": lambda plan, _: plan.chains[0].instructions[0].instr_args.args.pop(),
    "must be int8": lambda _, args: setattr(args[1].val, "scalar_type", schema.ScalarType.BYTE),
    "outside its planned buffer": lambda plan, _: plan.non_const_buffer_sizes.__setitem__(1, 64),
    "memory plan puts": share_memory,
    "must be channels-last": lambda plan, _: setattr(
        plan.operators[0], "name", "cortex_m::quantized_conv2d"
    ),
    "manifest says": lambda _, args: setattr(args[0].val, "dim_order", [0, 2, 3, 1]),
}


def test_the_undamaged_file_runs():
    inputs = random_inputs(CONV)
    found = damaged(CONV, lambda *_: None).invoke(inputs)
    np.testing.assert_array_equal(found, ir.Interpreter(CONV).run(inputs))


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused(message):
    with pytest.raises(SimulationError, match=message):
        damaged(CONV, DAMAGE[message])


def test_a_dtype_that_a_portable_kernel_lacks():
    x, y = ir.Tensor("x", (1, 4, 2)), ir.Tensor("y", (1, 2), "int32")
    graph = graph_of([ir.Argmax(name="op", inputs=(x,), outputs=(y,))])

    def to_softmax(plan, _):
        plan.operators[plan.chains[0].instructions[0].instr_args.op_index].name = "aten::_softmax"

    with pytest.raises(SimulationError, match="no int8 version"):
        damaged(graph, to_softmax)


def test_helium_needs_kernel_sums():
    op = linear_of(Draw(0), (1, 8), 4)
    graph = graph_of([dataclasses.replace(op, rescale=ir.Rescale.of(0.01))])
    with pytest.raises(SimulationError, match="needs `kernel_sum`"):
        damaged(graph, lambda *_: None, written_for="DSP")


def test_an_index_out_of_range_fails_the_inference():
    indices = ir.Tensor("indices", (2,), "int32")
    runner = open_pte(graph_of([ir.Gather(name="op", inputs=(X, indices), outputs=(Y,), axis=0)]))
    for index in (4, -1):
        with pytest.raises(SimulationError, match="index_select"):
            runner.invoke([np.zeros(X.shape, np.int8), np.array([0, index], np.int32)])


def test_average_pool_rounds_halves_away_from_zero():
    x, y = ir.Tensor("x", (1, 1, 2, 4)), ir.Tensor("y", (1, 1, 1, 4))
    graph = graph_of([ir.AvgPool(name="op", inputs=(x,), outputs=(y,), window=ir.Window((1, 2)))])
    image = np.array([0, 2, 0, -2, 1, 3, -1, -3], np.int8).reshape(x.shape)
    assert open_pte(graph).invoke([image])[0].ravel().tolist() == [1, 3, -1, -3]
