"""How far a model's outputs are from the float model's, as one figure for each part of them.

An error counts against how much each element *varies* from sample to sample, since a constant
offset or a fixed grid of anchors carries no information. Values that vary far less than their
neighbours, such as scores beside boxes, are a part of their own.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import is_float, name_of
from mcu_core.fx.suppression import after_suppression
from mcu_core.ir.grids import MASKED
from mcu_core.quantizer.batching import Run
from mcu_core.quantizer.samples import Stretches

# Fewer samples than this do not show how each element varies.
_ENOUGH_SAMPLES = 8
# Variation below this share of an output's size is beyond int16, and counts as none.
_LEAST_VARIATION = 3e-5
# A slice is a part of its own if it varies this many times less than the whole.
_MUCH_SMALLER = 8.0
_VALUES_FOR_A_SLICE = 32
# A sample this many times further out than nine in ten would hide the errors of all the others.
_OUTLIER = 10.0


@dataclass(frozen=True)
class _Part:
    """The sum of squares of `error * by_sample * by_element` is the squared distance."""

    output: int
    by_sample: Tensor
    by_element: Tensor
    # The elements' own variation, as a share of the spread of all the part's values.
    varying_share: float


class Judge:
    """Holds the float model's results on `samples`, and compares other runs with them."""

    def __init__(self, exact: Run, samples: Stretches, batch_size: int) -> None:
        self.samples, self.batches = samples, samples.split(batch_size)
        outputs = exact.graph.results[: len(exact.graph.results) - samples.state_count]
        # A class index has no distance, so the scores that it is chosen from stand in for it.
        self._scores = [x for node in outputs if (x := _scores_behind(node)) is not None]
        # Two boxes that swap places are no loss, so detections are judged before suppression.
        suppressed = after_suppression(exact.graph.graph)
        read = dict.fromkeys(x for node in suppressed for x in node.all_input_nodes)
        candidates = exact.graph.varying.difference(suppressed)
        self._scores += [x for x in read if x in candidates and is_float(x)]
        self._wanted = self._results(exact)
        self._parts = [
            part
            for index, values in enumerate(self._wanted)
            if values.is_floating_point() and bool((values.abs() < 1e30).all())
            if index < len(outputs) or values.min() > 0.9 * MASKED
            if index >= len(outputs) or outputs[index] not in suppressed
            for part in _parts(index, values.double())
        ]
        self.factors = [1.0] * len(self._parts)

    def _results(self, run: Run) -> list[Tensor]:
        played = [batch.play(run, self._scores) for batch in self.batches]
        return [torch.cat(column).flatten(0, 1) for column in zip(*played, strict=True)]

    def lenient(self) -> "Judge":
        """A judge that counts the differences between elements as variation too, in part."""
        return self.scaled([part.varying_share ** (2 / 3) for part in self._parts])

    def scaled(self, factors: Sequence[float]) -> "Judge":
        """A judge that multiplies each part's distance by a factor."""
        other = copy.copy(self)
        other.factors = [old * new for old, new in zip(self.factors, factors, strict=True)]
        return other

    def measure(self, run: Run) -> list[float]:
        """Each part's distance, before its factor."""
        results = self._results(run)
        errors = (
            (results[x.output] - self._wanted[x.output]) * x.by_sample * x.by_element
            for x in self._parts
        )
        return [float(x.nan_to_num(1.0).double().norm()) for x in errors]

    def probe(self, run: Run, batch: int, random: torch.Generator) -> Tensor:
        """A random mix of one batch's outputs.

        The expected square of a change in it is that batch's share of the squared distances.
        """
        results = [x.flatten(0, 1) for x in self.batches[batch].play(run, self._scores)]
        first = batch * len(self.batches[0]) * self.samples.length
        total = torch.zeros(())
        for part, factor in zip(self._parts, self.factors, strict=True):
            values = results[part.output]
            signs = torch.randint(2, values.shape, generator=random) * 2 - 1
            weights = part.by_sample[first : first + len(values)] * part.by_element
            total = total + factor * (values * signs * weights).sum()
        return total


def _scores_behind(output: Node) -> Node | None:
    while not is_float(output) and output.all_input_nodes:
        output, ranks = output.all_input_nodes[0], name_of(output) in ("argmax", "mcuflow::top_k")
        if ranks and is_float(output):
            return output
    return None


def _parts(output: int, values: Tensor) -> list[_Part]:
    by_sample = _outlier_weights(values)
    usual = values[by_sample.flatten() == 1]
    variance = (usual - usual.mean(0)).square().mean(0, keepdim=True)
    power = float(usual.square().mean())
    if len(usual) < _ENOUGH_SAMPLES or variance.mean() <= _LEAST_VARIATION**2 * power:
        variance = torch.full_like(variance, power or 1.0)
    pooled = float(variance.mean())
    by_slice = _variance_by_slice(usual, variance)
    small = (by_slice * _MUCH_SMALLER**2 < pooled) & (by_slice > 1e-4 * _LEAST_VARIATION**2 * power)
    parts = []
    for chosen, scale in ((~small, variance[~small].mean()), (small, by_slice)):
        if chosen.any():
            count = len(values) * int(chosen.sum())
            weights = torch.where(chosen, (scale * count).rsqrt(), 0)
            own, spread = (
                float(variance[chosen].mean()),
                float(usual[:, chosen[0]].var(correction=0)),
            )
            share = (own / max(spread, own)) ** 0.5 if own else 1.0
            parts.append(
                _Part(output, by_sample.float(), weights.float().nan_to_num(0, 0, 0), share)
            )
    return parts


def _outlier_weights(values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1)
    sizes = (rows - rows.median(0).values).norm(dim=1)
    limit = _OUTLIER * sizes.quantile(0.9)
    # A detector's rare alarms are what it is for, and cannot hide much.
    bounded = rows.min() >= 0 and rows.max() <= 1
    weights = torch.where(
        (sizes > limit) & (limit > 0) & (not bounded), limit / _OUTLIER / sizes, 1
    )
    return weights.reshape(-1, *(1,) * (values.dim() - 1))


def _variance_by_slice(values: Tensor, variance: Tensor) -> Tensor:
    """For each element, the least variance of a slice that it lies in, along any one axis."""
    least = torch.full_like(variance, float(variance.mean()))
    for axis in range(1, values.dim()):
        if values.numel() < _VALUES_FOR_A_SLICE * values.shape[axis] or values.shape[axis] == 1:
            continue
        others = [other for other in range(values.dim()) if other != axis]
        own = variance.mean(others, keepdim=True)
        # Probabilities share one scale: a rare class does not need a finer one.
        chances = (values.amin(others, True) >= 0) & (values.amax(others, True) <= 1)
        if chances.any():
            own = torch.where(chances, own[chances].mean(), own)
        least = torch.minimum(least, own)
    return least
