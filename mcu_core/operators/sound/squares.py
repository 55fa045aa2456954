"""A value that is computed from squares, and the one operator that computes it without rounding."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.origin import Origin
from mcu_core.frontend.decompose.decomposer import Decomposer
from mcu_core.fx import sound_operators
from mcu_core.fx.builder import name_of, shape_of
from mcu_core.fx.power_function import PowerFunction
from mcu_core.ir.ops.power import MOST_BINS
from mcu_core.operators.sound.tracing import find_frames, rearranged, source_of, trace


class Term(NamedTuple):
    """`gain` times the sum of the squares along the last axis of `values`."""

    values: Node
    gain: float


class Bank(NamedTuple):
    """`root(powers) @ weights.T + offsets`. No weight or offset is negative."""

    weights: Tensor
    offsets: Tensor
    root: PowerFunction


class Move(NamedTuple):
    """A call that rearranges values, without its first argument."""

    target: Any
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Squares:
    """The sum of `terms`, through `bank` if there is one, then `function`, then `moves`.

    `weights` are factors of the result, which wait to become part of a bank.
    """

    terms: tuple[Term, ...]
    origin: Origin
    bank: Bank | None = None
    function: PowerFunction = PowerFunction()  # noqa: RUF009  It is frozen.
    moves: tuple[Move, ...] = ()
    weights: Tensor | None = None

    @property
    def is_worth_fusing(self) -> bool:
        """A lone square and what follows it directly are one lookup table already."""
        count = sum(shape_of(term.values)[-1] for term in self.terms)
        is_cut = bool(self.moves) and self.function.line is None
        return self.weights is None and (count > 1 or self.bank is not None or is_cut)

    def with_terms_moved(self, b: Decomposer) -> "Squares":
        """The same without moves. It must have no bank."""
        terms = self.terms
        for move in self.moves:
            terms = tuple(term._replace(values=_moved(b, term.values, move)) for term in terms)
        return replace(self, terms=terms, moves=())

    def emit(self, b: Decomposer) -> Any:
        result = _as_spectrogram(b, self)
        if result is None:
            result = _as_power(b, self)
        for move in self.moves:
            result = b.call(move.target, result, *move.arguments)
        return result


def _moved(b: Decomposer, values: Node, move: Move) -> Any:
    """Applies a move to all but the last axis."""
    name, (first, *others) = str(move.target), move.arguments
    if "reshape" in name:
        return b.reshape(values, (*first, shape_of(values)[-1]))
    if "permute" in name:
        return b.permute(values, (*first, len(first)))
    if "pad" in name:
        first = [0, 0, *first]
    return b.call(move.target, values, first, *others)


def _ending(bank: Bank | None, function: PowerFunction) -> tuple[Any, ...]:
    if bank is None:
        return None, None, "", str(function)
    return bank.weights.float(), bank.offsets.float(), str(bank.root), str(function)


def _as_power(b: Decomposer, squares: Squares) -> Any:
    *shape, _ = shape_of(squares.terms[0].values)
    inputs = [b.reshape(term.values, (*shape[:-1], -1)) for term in squares.terms]
    hops = sizes = [shape_of(term.values)[-1] for term in squares.terms]
    if squares.bank is not None:
        shape[-1] = len(squares.bank.weights)
    elif len(frames := [find_frames(b, term.values) for term in squares.terms]) == 1 and frames[0]:
        inputs, hops = [frames[0][0]], [frames[0][1]]
    gains, ending = [term.gain for term in squares.terms], _ending(squares.bank, squares.function)
    return b.reshape(b.keep(sound_operators.power, inputs, gains, sizes, hops, *ending), shape)


def _as_spectrogram(b: Decomposer, squares: Squares) -> Any:
    """None unless each result comes from the powers of whole bins of one frame of an FFT."""
    stft = source_of(b, squares.terms[0].values, signed=False)
    if name_of(stft) != "mcuflow::stft":
        return None
    traces = [trace(b, term.values, signed=False) for term in squares.terms]
    gains = [term.gain * found.gain**2 for term, found in zip(squares.terms, traces, strict=True)]
    if any(found.source is not stft for found in traces) or max(gains) > (1 + 1e-6) * min(gains):
        return None
    bins = _whole_bins(torch.cat([found.places for found in traces], -1))
    if bins is None:
        return None
    bank, places, count = squares.bank, bins[..., 0], shape_of(stft)[-2]
    if bank is not None or bins.shape[-1] > 1:
        if bank is not None and bank.root.steps and bins.shape[-1] > 1:
            return None
        summing = Bank(torch.ones(1, 1), torch.zeros(1), PowerFunction())
        spread = _on_all_bins(bank or summing, bins if bank else bins[..., None, :], count)
        if spread is None:
            return None
        bank, places = spread[0], spread[1] if squares.bank else spread[1][..., 0]
    x, window, size, hop = b.arguments(stft)
    framing = (x, window * gains[0] ** 0.5, size, hop)
    result = b.keep(sound_operators.spectrogram, *framing, *_ending(bank, squares.function))
    return rearranged(b, result, places)


def _whole_bins(places: Tensor) -> Tensor | None:
    """The bins along the last axis, if that holds both the real and the imaginary part of each."""
    if places.shape[-1] % 2:
        return None
    # Real parts have even places, and sort before all the imaginary parts here.
    real, imaginary = (places + (places % 2 << 40)).sort(-1).values.chunk(2, -1)
    return (
        real // 2 if torch.equal(imaginary - real, torch.full_like(real, 1 + (1 << 40))) else None
    )


def _on_all_bins(bank: Bank, bins: Tensor, count: int) -> tuple[Bank, Tensor] | None:
    """Restates a bank that reads sums of these bins [..., inputs, summed] on all of a frame's.

    Returns it with the places of the first bank's results among those of the new one.
    """
    rows = bins.reshape(-1, bins.shape[-2] * bins.shape[-1])
    frames = rows // count
    # Rows may take different bins of their frames, and then each choice needs its own bands.
    choices, chosen = (rows % count).unique(dim=0, return_inverse=True)
    bands = len(bank.weights)
    if (frames != frames[:, :1]).any() or len(choices) * bands > MOST_BINS:
        return None
    each_bin = bank.weights.repeat_interleave(bins.shape[-1], 1)
    weights = [
        each_bin.new_zeros(bands, count).index_add(1, choice, each_bin) for choice in choices
    ]
    places = (frames[:, :1] * len(choices) + chosen[:, None]) * bands + torch.arange(bands)
    spread = Bank(torch.cat(weights), bank.offsets.repeat(len(choices)), bank.root)
    return spread, places.reshape(*bins.shape[:-2], bands)
