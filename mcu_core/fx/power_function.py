"""A function of one value, such as "add 1e-06; log; mul 10", which follows a sum of squares.

It is text so that it can be an argument of a torch operator, and be saved with its graph.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


def _raised(x: Tensor, exponent: float) -> Tensor:
    """A root has no finite slope at zero, which would make the gradients of silence NaN."""
    if not 0 < exponent < 1:
        return x**exponent
    is_zero = x == 0
    return torch.where(is_zero, x, torch.where(is_zero, 1.0, x) ** exponent)


_ACTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "pow": _raised,
    "max": torch.clamp_min,
    "min": torch.clamp_max,
    "log": lambda x, _: x.log(),
}


class Step(NamedTuple):
    action: str
    number: float = 0.0


@dataclass(frozen=True)
class PowerFunction:
    """Its argument is never negative."""

    steps: tuple[Step, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "PowerFunction":
        words = [step.split() for step in text.split(";") if step]
        return cls(tuple(Step(action, *map(float, number)) for action, *number in words))

    def __str__(self) -> str:
        return "; ".join(name if name == "log" else f"{name} {x!r}" for name, x in self.steps)

    def __call__(self, values: Tensor) -> Tensor:
        for action, number in self.steps:
            values = _ACTIONS[action](values, number)
        return values

    def then(self, *steps: Step) -> "PowerFunction":
        """Merges what it can, so that the square of a magnitude is a plain power again."""
        result = self
        for step in steps:
            earlier = PowerFunction(result.steps[:-1])
            last = result.steps[-1] if result.steps else Step("")
            if step in (("add", 0), ("mul", 1), ("pow", 1)):
                continue
            if step.action == last.action == "pow" and earlier.is_never_negative:
                result = earlier.then(Step("pow", last.number * step.number))
            elif step.action == "pow" and last.action == "mul" and last.number > 0:
                result = earlier.then(step, Step("mul", last.number**step.number))
            else:
                result = PowerFunction((*result.steps, step))
        return result

    @property
    def is_never_negative(self) -> bool:
        return all(action != "log" and number >= 0 for action, number in self.steps)

    @property
    def line(self) -> tuple[float, float] | None:
        """The gain and the offset, if there is nothing else and neither is negative."""
        gain, offset = 1.0, 0.0
        for action, number in self.steps:
            if action not in ("add", "mul") or number < 0:
                return None
            gain, offset = (
                (gain * number, offset * number) if action == "mul" else (gain, offset + number)
            )
        return (gain, offset) if gain > 0 else None

    @property
    def is_root(self) -> bool:
        """Whether it narrows 64-bit powers about as a square root does, so that 32 bits hold it."""
        exponents = [number for action, number in self.steps if action == "pow"]
        return self.is_never_negative and 0 < math.prod(exponents) <= 0.6
