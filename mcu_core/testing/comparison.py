"""Compares one output over several samples, in quantization steps."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array

# Rounding down instead of to nearest shifts the mean by half a step. Rounding twice, or
# breaking ties another way, shifts it by a quarter at most.
_MEAN_STEPS = 0.35
# The share of an integer output, such as an argmax, that must agree: near ties may flip.
_AGREEMENT = 0.85
_SATURATED = 0.9


@dataclass(frozen=True)
class StageTolerance:
    """A step is 1/255 of the output's range, or the quantized model's step if that is coarser.

    `float_steps` and `distance` (relative, Euclidean) hold against the user's model.
    `stage_steps` holds between quantized stages, unless they promise the same bytes.
    """

    float_steps: float = 4
    stage_steps: float = 2
    distance: float = 0.15


# The name under which it was released. `mcu.Tolerance` is another class, for `mcu.compare`.
Tolerance = StageTolerance


def step_of(expected: Array, quantized: Array) -> float:
    if expected.dtype.kind != "f":
        return 1.0
    nominal = (max(float(expected.max()), 0) - min(float(expected.min()), 0)) / 255
    gaps = np.diff(np.unique(quantized.astype(np.float64)))
    # With few values, the smallest gap may span several steps. Never let that excuse much.
    return float(np.clip(gaps.min() if gaps.size else 0, nominal, 8 * nominal))


def why_uninformative(expected: Array) -> str | None:
    """Why matching this output, stacked over samples, would prove nothing."""
    if not np.isfinite(expected).all():
        return "is not finite"
    if (expected == expected[0]).all():
        return "is the same for every input"
    if expected.dtype.kind == "f":
        low, high = expected.min(), expected.max()
        margin = (high - low) / 510
        if np.mean((expected <= low + margin) | (expected >= high - margin)) > _SATURATED:
            return "is saturated"
    return None


def kind_difference(found: Array, expected: Array) -> str | None:
    if found.dtype != expected.dtype:
        return f"its dtype is {found.dtype}, not {expected.dtype}"
    if found.shape != expected.shape:
        return f"its shape is {found.shape[1:]}, not {expected.shape[1:]}"
    return None if np.isfinite(found).all() else "it holds NaN or infinity"


def exact_difference(found: Array, expected: Array, step: float) -> str | None:
    # Equal integers may be dequantized with a different last bit.
    wrong = ~np.isclose(found, expected, rtol=1e-6 if found.dtype.kind == "f" else 0, atol=0)
    if not wrong.any():
        return None
    worst = _worst(found, expected, step)
    return f"{wrong.sum()} of {wrong.size} values differ, where none may; {worst}"


def float_difference(
    found: Array, expected: Array, step: float, tolerance: StageTolerance
) -> str | None:
    if problem := _step_difference(found, expected, step, tolerance.float_steps):
        return problem
    if expected.dtype.kind != "f":
        return None
    distance = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if distance > tolerance.distance:
        return f"the relative distance is {distance:.3f}, above {tolerance.distance:g}"
    return None


def stage_difference(
    found: Array, expected: Array, step: float, tolerance: StageTolerance
) -> str | None:
    if problem := _step_difference(found, expected, step, tolerance.stage_steps):
        return problem
    unclamped = (expected > expected.min()) & (expected < expected.max())
    errors = (found.astype(np.float64) - expected)[unclamped] / step
    if expected.dtype.kind != "f" or errors.size < 32:
        return None
    if abs(errors.mean()) > _MEAN_STEPS + 3 * errors.std() / np.sqrt(errors.size):
        return f"it is off by {errors.mean():+.2f} steps on average, as wrong rounding would be"
    return None


def _step_difference(found: Array, expected: Array, step: float, steps: float) -> str | None:
    if expected.dtype.kind != "f":
        share = np.mean(found == expected)
        return None if share >= _AGREEMENT else f"only {share:.0%} of its values agree"
    if np.abs(found.astype(np.float64) - expected).max() <= (steps + 0.01) * step:
        return None
    return f"the tolerance is {steps:g} steps; {_worst(found, expected, step)}"


def _worst(found: Array, expected: Array, step: float) -> str:
    errors = np.abs(found.astype(np.float64) - expected) / step
    where = np.unravel_index(errors.argmax(), errors.shape)
    sample, *index = map(int, where)
    return (
        f"the worst is {errors.max():.3g} steps off, in sample {sample} at {index}: "
        f"{found[where]:.6g} instead of {expected[where]:.6g}"
    )
