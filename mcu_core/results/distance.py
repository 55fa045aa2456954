"""How far an output is from the float model's, judged so that nothing can hide an error.

Three things hide errors from a plain relative distance: a large offset, a large sample, and a
large part of the output beside a small one. So the error is set against the output's variation,
for each sample and for each part.
"""

import math
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array

# A little above the 8% that the quantizer settles for.
_LARGEST_MEAN = 0.1
# A sample or a part is ruined if its error is this much of its variation.
_RUINED = 0.5
_MOST_RUINED_SAMPLES = 0.05
_LOWEST_AGREEMENT = 0.7
# A part is judged apart if the whole output varies this many times more than it does.
_DWARFED = 32
# Fewer values than this say too little about a part's variation.
_FEWEST_VALUES = 16


@dataclass(frozen=True)
class Distance:
    """Of the samples' distances. `finding` completes "the output ...", if it is too far off."""

    mean: float
    worst: float
    worst_sample: int
    finding: str | None


def distance_of(got: Array, wanted: Array, usual: Array | None = None) -> Distance:
    """The first axis is the samples'. For integers, a distance is the share that differs.

    If the samples are not typical, `usual` has float outputs that show how much the output varies.
    """
    if wanted.dtype.kind != "f":
        each = (got != wanted).reshape(len(got), -1).mean(1)
        spoilt = each.mean() > 1 - _LOWEST_AGREEMENT
        finding = f"differs in {each.mean():.0%} of its values" if spoilt else None
    else:
        wanted = wanted.astype(np.float64)
        error = got - wanted
        usual = wanted if usual is None else usual.astype(np.float64)
        each = _sample_distances(error, wanted, usual)
        finding = _ruined_samples(each) or _ruined_part(error, usual)
    return Distance(float(each.mean()), float(each.max()), int(each.argmax()), finding)


def paired_detections(got: Array, wanted: Array, images: int) -> tuple[Array, Array]:
    """Sets each detection of either side beside the nearest of the other, whatever their order.

    After the samples' axis comes that of the images, if there is one, and then the detections'.
    """
    shape = got.shape[2:] if got.ndim > 2 and got.shape[1] == images else got.shape[1:]
    lists = (x.reshape(-1, shape[0] if shape else 1, math.prod(shape[1:])) for x in (got, wanted))
    left, right = [], []
    for ours, theirs in zip(*lists, strict=True):
        gaps = np.stack([np.square(theirs - row.astype(np.float64)).sum(1) for row in ours])
        left.append(np.concatenate([ours, ours[gaps.argmin(0)]]))
        right.append(np.concatenate([theirs[gaps.argmin(1)], theirs]))
    paired = (*got.shape[: got.ndim - len(shape)], -1, *shape[1:])
    return np.reshape(left, paired), np.reshape(right, paired)


def _rms(values: Array) -> Array:
    """For each index of the first axis."""
    return np.asarray(np.sqrt(np.square(values).reshape(len(values), -1).mean(1)))


def _are_probabilities(values: Array) -> bool:
    """Then all samples and parts share one unit, and a value that is always tiny says little."""
    return bool(values.min() >= 0 and values.max() <= 1 and np.ptp(values) > 0.1)


def _sample_distances(error: Array, wanted: Array, usual: Array) -> Array:
    centre = np.median(usual)
    variation = _rms(usual - centre)
    varying = variation[variation > 1e-6 * np.abs(centre)]
    if not varying.size:  # a constant output
        return _rms(error) / (np.abs(usual).max() or 1.0)
    # A sample that happens to lie at the output's centre is judged as a modest one would be.
    modest = usual.std() if _are_probabilities(usual) else np.quantile(varying, 0.25)
    return np.asarray(_rms(error) / np.maximum(_rms(wanted - centre), modest))


def _ruined_samples(each: Array) -> str | None:
    ruined, others = each[each > _RUINED], each[each <= _RUINED]
    others_are_fine = others.size and others.mean() <= _LARGEST_MEAN
    if others_are_fine and len(ruined) > _MOST_RUINED_SAMPLES * len(each):
        share = f"{len(ruined)} of {len(each)}"
        return f"is off by {ruined.mean():.0%} of its variation for {share} inputs"
    return f"is off by {each.mean():.0%} of its variation" if each.mean() > _LARGEST_MEAN else None


def _ruined_part(error: Array, wanted: Array) -> str | None:
    """A part is all that has one index on one axis, such as a detector's scores."""
    if _are_probabilities(wanted):
        return None
    for axis in reversed(range(1, wanted.ndim)):
        count = wanted.shape[axis]
        if count == 1 or wanted.size < count * _FEWEST_VALUES:
            continue
        errors, parts = (np.moveaxis(x, axis, 0).reshape(count, -1) for x in (error, wanted))
        # What is mostly constant, as after a ReLU that seldom fires, has no variation to judge by.
        centre = np.median(parts, 1, keepdims=True)
        alive = (np.abs(parts - centre) > 1e-6 * np.abs(centre)).mean(1) > 0.5
        variation = parts.std(1)
        judged = np.flatnonzero(alive & (variation * _DWARFED < wanted.std()))
        shares = _rms(errors)[judged] / variation[judged]
        ruined = judged[shares > _RUINED]
        # Among hundreds of parts, a few vary little by chance.
        if len(ruined) > count // 20:
            listed = ", ".join(map(str, ruined[:8])) + (", ..." if len(ruined) > 8 else "")
            share = shares[shares > _RUINED].mean()
            return f"is off by {share:.0%} of its variation at index {listed} of axis {axis - 1}"
    return None
