"""Branches, loops and sequences. Loops are written out, and a sequence is a Python list."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.errors import ModelError
from mcu_core.frontend.branches import emit_cond
from mcu_core.frontend.importers.onnx.call import (
    Call,
    Converters,
    NotConstantError,
    UnsupportedNodeError,
    axis_of,
    constant,
    integers,
)
from mcu_core.frontend.importers.onnx.operators.movement import split
from mcu_core.fx.builder import Operand, rank_of, shape_of

converters = Converters()


@converters.on("If")
def _branch(call: Call, condition: Operand) -> Any:
    """A condition that is computed on the device needs branches with results of one shape."""
    if isinstance(condition, Tensor):
        return tuple(call.run(call["then_branch" if condition else "else_branch"], ()))
    outer = {name: value for name, value in call.captured.items() if isinstance(value, Node)}

    def side(graph: Any) -> Any:
        return lambda *entered: call.run(graph, (), zip(outer, entered, strict=True))

    sides = side(call["then_branch"]), side(call["else_branch"])
    try:
        return tuple(emit_cond(call.b, condition, *sides, list(outer.values())))
    except ModelError as error:
        cause = str(error).partition(". ")[0]
        why = f", as the two branches cannot both be compiled ({cause})"
        raise NotConstantError("condition", condition, why) from None


@converters.on("Loop")
def _loop(call: Call, count: Any = None, condition: Any = None, *initial: Any) -> Any:
    turns = itertools.count() if count is None else range(int(constant(count, "trip count")))
    going = torch.tensor(True) if condition is None else condition
    carried, scanned = list(initial), []
    for turn in turns:
        if not constant(going, "condition"):
            break
        going, *results = call.run(call["body"], [torch.tensor(turn), going, *carried])
        carried = results[: len(initial)]
        scanned.append(results[len(initial) :])
    return (*carried, *(call.b.stack(column, 0) for column in zip(*scanned, strict=True)))


@converters.on("Scan")
def _scan(call: Call, *inputs: Operand) -> Any:
    if call.opset < 9:
        raise UnsupportedNodeError("it has the form of opset 8")
    b, count = call.b, call["num_scan_inputs"]
    carried, sequences = list(inputs[:-count]), inputs[-count:]
    axes, backwards = (call[f"scan_input_{name}"] or [0] * count for name in ("axes", "directions"))
    scanned = []
    for turn in range(shape_of(sequences[0])[axes[0]]):
        items = [
            b.select(sequence, axis, -1 - turn if reverse else turn)
            for sequence, axis, reverse in zip(sequences, axes, backwards, strict=True)
        ]
        results = call.run(call["body"], [*carried, *items])
        scanned.append(results[len(carried) :])
        carried = results[: len(carried)]
    columns = list(zip(*scanned, strict=True))
    axes, backwards = (
        call[f"scan_output_{name}"] or [0] * len(columns) for name in ("axes", "directions")
    )
    stacked = [
        b.stack(column[::-1] if reverse else column, axis)
        for column, axis, reverse in zip(columns, axes, backwards, strict=True)
    ]
    return (*carried, *stacked)


@converters.on("SequenceEmpty SequenceConstruct")
def _sequence(call: Call, *items: Operand) -> list[Operand]:
    return list(items)


@converters.on("SequenceLength")
def _length(call: Call, items: list[Operand]) -> Tensor:
    return torch.tensor(len(items))


@converters.on("SequenceAt")
def _item(call: Call, items: list[Operand], position: Operand) -> Operand:
    return items[int(constant(position, "position"))]


@converters.on("SequenceInsert")
def _insert(call: Call, items: list[Operand], item: Operand, position: Any = None) -> list[Operand]:
    index = len(items) if position is None else int(constant(position, "position"))
    return [*items[:index], item, *items[index:]]


@converters.on("SequenceErase")
def _erase(call: Call, items: list[Operand], position: Any = None) -> list[Operand]:
    index = axis_of(-1 if position is None else int(constant(position, "position")), len(items))
    return [*items[:index], *items[index + 1 :]]


@converters.on("SplitToSequence")
def _split_to_sequence(call: Call, x: Operand, given: Any = None) -> list[Operand]:
    axis, total = call["axis"], shape_of(x)[call["axis"]]
    if given is None and not call["keepdims"]:
        return [call.b.select(x, axis, index) for index in range(total)]
    sizes = [1] if given is None else integers(given, "sizes")
    if given is None or rank_of(given) == 0:
        sizes = [min(sizes[0], total - start) for start in range(0, total, sizes[0])]
    return split(call.b, x, axis, sizes)


@converters.on("ConcatFromSequence")
def _concatenate(call: Call, items: list[Operand]) -> Any:
    return (call.b.stack if call["new_axis"] else call.b.cat)(items, call["axis"])


@converters.on("Optional OptionalGetElement")
def _optional(call: Call, value: Any = None) -> Any:
    return value


@converters.on("OptionalHasElement")
def _has_element(call: Call, value: Any = None) -> Tensor:
    return torch.tensor(value is not None)
