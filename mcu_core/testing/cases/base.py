"""What a shared case is, and helpers that keep each one to a line or two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_core.testing.comparison import StageTolerance
from mcu_core.testing.tester import Sample, Tester

_CALIBRATION_SAMPLES = 32
_COMPARED_SAMPLES = 8
# How far beyond the calibrated range the saturating inputs reach.
_STRESS = 3.0

# For several layers in a row, each of which adds its rounding.
CHAIN = StageTolerance(float_steps=8, stage_steps=3)


@dataclass(frozen=True)
class Input:
    """Uniform values in `low`..`high`. The range decides the input's zero point."""

    shape: tuple[int, ...]
    low: float = -1.0
    high: float = 1.5
    order: tuple[int, ...] | None = None  # the dim order, if not contiguous
    dtype: Literal["float32", "int64", "uint8"] = "float32"

    def draw(self, generator: torch.Generator) -> Tensor:
        values = torch.rand(self.shape, generator=generator)
        # A level for each sample survives averaging, where noise alone would not.
        level = torch.rand((), generator=generator) ** 2 * 3 + 0.4
        values = self.low + values**level * (self.high - self.low)
        return with_order(values.to(getattr(torch, self.dtype)), self.order)


def with_order(values: Tensor, order: Sequence[int] | None) -> Tensor:
    result = torch.empty_permuted(
        values.shape, tuple(order or range(values.dim())), dtype=values.dtype
    )
    return result.copy_(values)


class Net(nn.Module):
    """`function(net, *inputs)`, where the net holds the named layers and constants."""

    def __init__(self, function: Callable[..., Any], **members: nn.Module | Tensor) -> None:
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, Tensor):
                self.register_buffer(name, member)
            else:
                self.add_module(name, member)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self, *inputs)


def function(body: Callable[..., Any]) -> Callable[[], nn.Module]:
    """A model without parameters."""
    return lambda: Net(lambda _, *inputs: body(*inputs))


def filled(layer: nn.Module, **ranges: tuple[float, float]) -> nn.Module:
    """The layer, with the named parameters and buffers drawn from these ranges."""
    for name, (low, high) in ranges.items():
        nn.init.uniform_(getattr(layer, name), low, high)
    return layer


def trained_norm(layer: nn.Module) -> nn.Module:
    """A batch norm that is far from the identity."""
    return filled(
        layer, weight=(0.6, 1.6), bias=(-0.5, 0.5), running_mean=(-0.5, 0.5), running_var=(0.3, 1)
    )


@dataclass(frozen=True)
class Case:
    """`model` and `samples(count, seed)` give the same on every call.

    `feature` is the row of the support table that the case stands for. `vary` changes the compared
    inputs. A `scenario` replaces the usual checks, and gets a tester and a simulator's name.
    """

    name: str
    feature: str
    model: Callable[[], nn.Module] = field(repr=False)
    samples: Callable[[int, int], Sequence[Sample]] = field(repr=False)
    tolerance: StageTolerance = field(default_factory=StageTolerance)
    calibration_samples: int = _CALIBRATION_SAMPLES
    vary: Callable[[Tensor], Tensor] | None = None
    scenario: Callable[[Tester, str], None] | None = None

    def tester(
        self, target: str | Target, backend: str | Backend[Any] | None = None, **options: Any
    ) -> Tester:
        calibration = self.samples(self.calibration_samples, 0)
        inputs = list(calibration[:_COMPARED_SAMPLES])
        if self.vary:
            inputs = [tuple(map(self.vary, sample)) for sample in inputs]
        stress = [
            tuple(x * scale if x.is_floating_point() else x for x in sample)
            for sample, scale in zip(self.samples(2, 1), (_STRESS, -_STRESS), strict=True)
        ]
        return Tester(
            self.model(),
            calibration[0],
            target,
            calibration,
            backend,
            options,
            inputs=inputs,
            stress=stress,
            tolerance=self.tolerance,
        )


def _seeded(factory: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        return factory().eval()


def _draw(inputs: Sequence[Input], count: int, seed: int) -> list[Sample]:
    generator = torch.Generator().manual_seed(seed)
    return [tuple(spec.draw(generator) for spec in inputs) for _ in range(count)]


class Group:
    """Collects the cases whose names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.feature = ""
        self.cases: list[Case] = []

    def __call__(
        self,
        name: str,
        factory: Callable[[], nn.Module],
        *inputs: Input | tuple[int, ...],
        **fields: Any,
    ) -> None:
        specs = [x if isinstance(x, Input) else Input(x) for x in inputs]
        model, samples = partial(_seeded, factory), partial(_draw, specs)
        self.cases.append(Case(f"{self.prefix}.{name}", self.feature, model, samples, **fields))
