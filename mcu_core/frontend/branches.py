"""Branches in the float graph: both sides are written out, between markers.

`branch_input` marks where a tensor enters a side, and `select` joins the results. The integer
graph then runs only the side that is taken: see `ir.analysis.branches`.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import ModelError
from mcu_core.base.origin import read_origin
from mcu_core.fx import upstream
from mcu_core.fx.builder import Builder, dtype_of, example_of, shape_of
from mcu_core.fx.control import mcuflow
from mcu_core.stages.programs import FloatProgram

# Takes the operands, and returns a tensor or several.
Side = Callable[..., Any]

_IDLE = object()  # the value of a node on a side that is not taken


def cond(condition: Tensor, if_true: Side, if_false: Side, operands: Sequence[Tensor]) -> list[Any]:
    """As `torch.cond`, for importers that trace plain Python. The sides read only `operands`."""
    return _branch(
        lambda op, *args: op(*args), condition.reshape(()).bool(), if_true, if_false, operands
    )


def emit_cond(
    b: Builder, condition: Any, if_true: Side, if_false: Side, operands: Sequence[Any]
) -> list[Any]:
    """The same on a builder. A constant condition leaves only one side."""
    if not isinstance(condition, Node):
        return list(upstream.tree_leaves((if_true if condition else if_false)(*operands)))

    def call(target: Any, *args: Any) -> Any:
        is_constant = target is mcuflow.branch_input.default and not isinstance(args[0], Node)
        return args[0] if is_constant else b.call(target, *args)

    return _branch(call, b.cast(b.reshape(condition, ()), torch.bool), if_true, if_false, operands)


def _branch(
    call: Callable[..., Any], condition: Any, if_true: Side, if_false: Side, operands: Sequence[Any]
) -> list[Any]:
    results = []
    for side, function in ((True, if_true), (False, if_false)):
        entered = [call(mcuflow.branch_input.default, x, condition, side, None) for x in operands]
        results.append(upstream.tree_leaves(function(*entered)))
    first, second = ([(dtype_of(x), list(shape_of(x))) for x in side] for side in results)
    if first != second:
        raise ModelError(
            f"The two sides of a branch return {first} and {second}. Give them the same shapes "
            "and dtypes."
        )
    return [call(mcuflow.select.default, condition, *pair) for pair in zip(*results, strict=True)]


class TakenSides(Interpreter):
    """Runs only the sides that are taken, and keeps the first inputs that each gets."""

    def __init__(self, program: FloatProgram) -> None:
        super().__init__(program.module)
        self.extra_traceback = False
        self.first_inputs: dict[str, Tensor] = {}
        self._states = [torch.tensor(state.initial) for state in program.states]
        self._output_count = len(program.signature.outputs)

    def step(self, inputs: Sequence[Array]) -> list[Array]:
        with torch.no_grad():
            results = self.run(*map(torch.tensor, inputs), *self._states)
        self._states = results[self._output_count :]
        return [x.contiguous().numpy() for x in results[: self._output_count]]

    def run_node(self, n: Node) -> Any:
        args = self.fetch_args_kwargs_from_env(n)[0]
        if n.target is mcuflow.select.default and not shape_of(n.all_input_nodes[0]):
            return _IDLE if args[0] is _IDLE else args[1 if args[0] else 2]
        if any(self.env[x] is _IDLE for x in n.all_input_nodes):
            return _IDLE
        if n.target is mcuflow.branch_input.default:
            if bool(args[1]) != args[2]:
                return _IDLE
            self.first_inputs.setdefault(n.name, args[0])
        return super().run_node(n)


def with_stand_ins(
    program: FloatProgram, calibration: Calibration, warn: Callable[[str], None]
) -> FloatProgram:
    """Gives each side, while it is not taken, the inputs of a sample that does take it.

    Calibration then finds on each side only the ranges that it has in use.
    """
    entries = program.module.graph.find_nodes(
        op="call_function", target=mcuflow.branch_input.default
    )
    if not entries or not calibration:
        return program
    found = _first_inputs(program, calibration, len(entries))
    module = GraphModule(program.module, copy.deepcopy(program.module.graph))
    untaken: dict[tuple[bool, str], None] = {}
    for node in module.graph.find_nodes(op="call_function", target=mcuflow.branch_input.default):
        if node.name not in found:
            untaken[bool(node.args[2]), read_origin(node.meta).line] = None
            continue
        module.register_buffer(f"{node.name}_stand_in", found[node.name].contiguous().clone())
        with module.graph.inserting_before(node):
            stand_in = module.graph.get_attr(f"{node.name}_stand_in")
        stand_in.meta["val"] = example_of(node)
        node.update_arg(3, stand_in)
    for side, line in untaken:
        warn(
            f"No calibration sample takes the {str(side).lower()} side of the branch"
            f"{f' at {line}' if line else ''}, so its ranges come from samples that are not meant "
            "for it. Add samples that take it."
        )
    module.recompile()
    return replace(program, module=module)


def _first_inputs(program: FloatProgram, samples: Calibration, wanted: int) -> dict[str, Tensor]:
    runner = TakenSides(program)
    # Calibration fails on such a sample too, and names it.
    with suppress(IndexError, RuntimeError):
        for sample in samples:
            runner.step(sample)
            if len(runner.first_inputs) == wanted:
                break
    return runner.first_inputs
