"""Fuses every chain of squares, sums, roots and logarithms, however the model spells it.

A power needs twice the bits of the values that it came from, so storing one in 8 or 16 bits loses
everything quiet. This walk follows each square through whatever keeps it a power: sums, gains,
filter banks, movement, and functions of one value. It replaces each result along the way with an
operator that computes it straight from the values before the squares. Only those that something
else reads remain.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import aten, is_float, merged_origin, name_of, shape_of
from mcu_core.fx.power_function import PowerFunction, Step
from mcu_core.fx.structure import Chain, variable_inputs
from mcu_core.ir.ops.power import MOST_BINS
from mcu_core.model.memory_format import inverse
from mcu_core.operators.sound.editor import Editor
from mcu_core.operators.sound.framing import find_transforms
from mcu_core.operators.sound.squares import Bank, Move, Squares, Term
from mcu_core.operators.sound.steps import steps_of
from mcu_core.operators.sound.tracing import as_even_gain, as_gain, is_move, same_values
from mcu_core.stages.programs import FloatProgram

_MOST_TERMS = 16
_MOST_WEIGHTED_BINS = 1025


def fuse(program: FloatProgram) -> FloatProgram:
    b = Editor(program.module)
    find_transforms(b, in_layers=not program.keeps_layers)
    _Fusion(b).run()
    return replace(program, module=b.finished())


def _inside_tangles(b: Editor) -> set[Node]:
    """The nodes of functions that use their argument twice, as `p / (p + 1)` does.

    Such a function is one table. Fusing a part of it would make it several operators.
    """
    joins = [x for x in b.graph.nodes if x in b.roots and len(variable_inputs(x)) > 1]
    return {member for x in joins for member in Chain.ending_at(x, lambda _: True).members}


class _Fusion:
    def __init__(self, b: Editor) -> None:
        self.b = b
        self.known: dict[Node, Squares] = {}

    def run(self) -> None:
        b, tangled = self.b, _inside_tangles(self.b)
        for node in list(b.graph.nodes):
            if not name_of(node) or not is_float(node) or node in tangled:
                continue
            with b.building_for(node):
                squares = self._continued(node) or self._started(node)
            if squares is None:
                continue
            squares = replace(squares, origin=merged_origin(squares.origin, read_origin(node.meta)))
            self.known[node] = squares
            if squares.is_worth_fusing and not self._only_moves(node):
                with b.building_for(node, squares.origin):
                    fused = squares.emit(b)
                b.substitute(node, fused)
                self.known[fused] = squares

    def _only_moves(self, node: Node) -> bool:
        return is_move(self.b, node) or name_of(node) in ("cat", "constant_pad_nd")

    def _started(self, node: Node) -> Squares | None:
        b, name, arguments = self.b, name_of(node), self.b.arguments(node)
        is_square = name == "square" or (name == "mul" and same_values(b, *arguments))
        is_square |= name == "pow" and steps_of(b, node) == [Step("pow", 2)]
        is_dot = name == "matmul" and shape_of(node)[1:] == (1, 1)
        if not is_square and not (is_dot and same_values(b, arguments[0], arguments[1], True)):
            return None
        x, gain = arguments[0], 1.0
        while scaled := as_even_gain(b, x):
            x, gain = scaled[0], gain * scaled[1]
        if not is_float(x):
            return None
        term = Term(b.reshape(x, (*shape_of(node), -1)), gain**2)
        return Squares((term,), read_origin(node.meta))

    def _continued(self, node: Node) -> Squares | None:
        b, name = self.b, name_of(node)
        inputs = variable_inputs(node)
        given = next((self.known[x] for x in inputs if x in self.known), None)
        if given is None:
            return None
        x, *arguments = b.arguments(node)
        if is_move(b, node) or (name == "constant_pad_nd" and _stays_zero(given, arguments[1])):
            return _after(given, Move(node.target, tuple(arguments)))
        if name == "add" and len(inputs) == 2 and arguments[1] == 1:
            return self._added(node, [x, arguments[0]])
        if name == "cat":
            return self._joined(x, *arguments)
        if name in ("sum", "mean"):
            return self._summed(given, shape_of(x), arguments[0], name == "mean")
        if name == "avg_pool2d":
            return self._pooled(given, shape_of(x), *arguments[:4])
        if name == "linear":
            return self._filtered(given, *arguments)
        if name == "conv2d":
            return self._convolved(given, *arguments)
        if name == "abs" and given.function.is_never_negative:
            return given
        if len(inputs) == 1 and (steps := steps_of(b, node)) is not None:
            plain = self._without_weights(given)
            return plain and replace(plain, function=plain.function.then(*steps))
        if (scaled := as_gain(b, node)) is not None:
            return _weighted(given, scaled[1], shape_of(node))
        if (
            name == "addcmul" and node not in b.roots and len(x.unique()) == 1
        ):  # gains along an axis, and one offset
            weighted = _weighted(given, arguments[1], shape_of(node))
            plain = weighted and self._without_weights(weighted)
            offset = Step("add", float(x.max()))
            return plain and replace(plain, function=plain.function.then(offset))
        return None

    def _without_weights(self, given: Squares) -> Squares | None:
        """Weights along one axis, such as a loudness curve, are a bank of one bin to a band."""
        if (weights := given.weights) is None:
            return given
        axis = max(range(weights.dim()), key=lambda a: weights.diff(dim=a).abs().sum().item())
        count, order = weights.shape[axis], [*range(axis), *range(axis + 1, weights.dim()), axis]
        if count > _MOST_WEIGHTED_BINS:
            return None
        result = self._filtered(
            _after(given, _permute(order)), torch.eye(count), torch.zeros(count)
        )
        return result and _after(result, _permute(list(inverse(order))))

    def _as_terms(self, squares: Squares | None) -> tuple[list[Term], float] | None:
        """The terms and an offset, if the value is only their sum."""
        if squares is None or squares.bank or squares.weights is not None:
            return None
        if squares.function.line is None:
            return None
        gain, offset = squares.function.line
        terms = squares.with_terms_moved(self.b).terms
        return [term._replace(gain=term.gain * gain) for term in terms], offset

    def _of_terms(self, terms: Sequence[Term], offset: float, like: Squares) -> Squares:
        return Squares(
            tuple(terms), like.origin, function=PowerFunction().then(Step("add", offset))
        )

    def _added(self, node: Node, operands: list[Node]) -> Squares | None:
        left, right = (self._as_terms(self.known.get(x)) for x in operands)
        if not left or not right or len(left[0] + right[0]) > _MOST_TERMS:
            return None
        # Where one operand is broadcast, so are its terms.
        shape = (*shape_of(node), -1)
        terms = [Term(self.b.expand(x, shape), gain) for x, gain in left[0] + right[0]]
        return self._of_terms(terms, left[1] + right[1], self.known[operands[0]])

    def _joined(self, operands: list[Any], axis: int) -> Squares | None:
        found = [
            self._as_terms(self.known.get(x)) if isinstance(x, Node) else None for x in operands
        ]
        parts = [part for part in found if part]
        forms = {
            (offset, *((shape_of(x)[-1], gain) for x, gain in terms)) for terms, offset in parts
        }
        if len(parts) < len(operands) or len(forms) > 1:
            return None
        alike = zip(*(terms for terms, _ in parts), strict=True)
        terms = [Term(self.b.cat([x for x, _ in each], axis), each[0].gain) for each in alike]
        return self._of_terms(terms, parts[0][1], self.known[operands[0]])

    def _summed(
        self, given: Squares, shape: Sequence[int], axes: Sequence[int], is_mean: bool
    ) -> Squares | None:
        count = math.prod(shape[axis] for axis in axes)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        kept = [shape[axis] for axis in others]
        rows = _after(given, _permute([*others, *axes]), _reshape([*kept, count]))
        share = 1 / count if is_mean else 1.0
        if found := self._as_terms(rows):
            terms = [Term(self.b.reshape(x, (*kept, -1)), gain * share) for x, gain in found[0]]
            total: Squares | None = self._of_terms(terms, found[1] * count * share, given)
        else:
            total = self._filtered(rows, torch.full((1, count), share), torch.zeros(1))
        result = [1 if axis in axes else size for axis, size in enumerate(shape)]
        return total and _after(total, _reshape(result))

    def _pooled(
        self, given: Squares, shape: Sequence[int], size: Any, stride: Any, *edges: Any
    ) -> Squares | None:
        """The mean of each frame along the width, as in the energy of a sound."""
        padding, ceil_mode = edges
        found = self._as_terms(given)
        if found is None or size[0] != 1 or stride[0] != 1 or any(padding) or ceil_mode:
            return None
        terms = []
        for x, gain in found[0]:
            count, samples = shape_of(x)[-1], self.b.reshape(x, (*shape[:-1], -1))
            frames = self.b.call(
                aten.unfold.default, samples, -1, size[1] * count, stride[1] * count
            )
            terms.append(Term(frames, gain / size[1]))
        return self._of_terms(terms, found[1], given)

    def _filtered(self, given: Squares, weights: Tensor, offsets: Tensor) -> Squares | None:
        """After a linear layer along the last axis."""
        weights, offsets, line = weights.double(), offsets.double(), given.function.line
        if given.weights is not None:
            factors = given.weights.reshape(-1, weights.shape[1])
            if (factors != factors[0]).any():
                return None
            weights = weights * factors[0]
        if weights.min() < 0 or not weights.any() or max(weights.shape) > MOST_BINS:
            return None
        # What all offsets share may be negative, as the function adds it.
        function = PowerFunction().then(Step("add", float(offsets.min())))
        offsets, root = offsets - offsets.min(), given.function
        if line is not None:
            offsets, weights = offsets + line[1] * weights.sum(1), weights * line[0]
            root = PowerFunction()
        if given.bank is None and (line is not None or root.is_root):
            terms = given.with_terms_moved(self.b).terms
            return Squares(terms, given.origin, Bank(weights, offsets, root), function)
        if given.bank is not None and line is not None and _keeps_rows(given):
            earlier = given.bank
            bank = Bank(
                weights @ earlier.weights, weights @ earlier.offsets + offsets, earlier.root
            )
            return Squares(given.terms, given.origin, bank, function)
        return None

    def _convolved(
        self, given: Squares, weights: Tensor, bias: Tensor, *rest: Any
    ) -> Squares | None:
        """After a convolution that is a linear layer along the channels."""
        stride, padding, _, groups = rest
        if weights.shape[2:] != (1, 1) or max(stride) > 1 or any(padding) or groups > 1:
            return None
        result = self._filtered(_after(given, _permute([0, 2, 3, 1])), weights.flatten(1), bias)
        return result and _after(result, _permute([0, 3, 1, 2]))


def _permute(order: list[int]) -> Move:
    return Move(aten.permute.default, (order,))


def _reshape(shape: list[int]) -> Move:
    return Move(aten.reshape.default, (shape,))


def _after(squares: Squares, *moves: Move) -> Squares:
    weights = squares.weights
    for move in moves:
        weights = None if weights is None else move.target(weights, *move.arguments)
    return replace(squares, moves=(*squares.moves, *moves), weights=weights)


def _weighted(squares: Squares, gains: Tensor, shape: Sequence[int]) -> Squares | None:
    earlier = 1 if squares.weights is None else squares.weights
    return replace(squares, weights=(gains * earlier).expand(shape)) if gains.min() >= 0 else None


def _keeps_rows(squares: Squares) -> bool:
    """Whether the moves after a bank cancel out, as two transpositions may."""
    assert squares.bank is not None
    shape = (*shape_of(squares.terms[0].values)[:-2], len(squares.bank.weights))
    moved = places = torch.arange(1, math.prod(shape) + 1).reshape(shape)
    for move in squares.moves:
        moved = move.target(moved, *move.arguments)
    return torch.equal(moved, places)


def _stays_zero(squares: Squares, padding: float) -> bool:
    """Whether padding the values before the squares with zeros has the same effect."""
    return padding == 0 and squares.bank is None and not squares.function(torch.zeros(1)).any()
