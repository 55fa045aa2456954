"""Whole networks: those that users write, and random compositions of operators."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from mcu_core.testing import models
from mcu_core.testing.cases.base import Case
from mcu_core.testing.comparison import StageTolerance
from mcu_core.testing.tester import Sample

RANDOM_NETWORKS = 6
_FEATURE = "Whole networks"
# Rounding grows from layer to layer, so the relative distance is the sharper check here.
_TOLERANCE = StageTolerance(float_steps=16, stage_steps=8)


def _named(name: str) -> Case:
    def model() -> nn.Module:
        return models.CASES[name]()[0]

    return Case(f"network.{name}", _FEATURE, model, partial(models.samples, name), _TOLERANCE)


def _random(index: int) -> Case:
    def model() -> nn.Module:
        return models.random_network(index).model

    def samples(count: int, seed: int) -> Sequence[Sample]:
        return models.random_network(index).samples(count, seed)

    return Case(f"network.random_{index}", _FEATURE, model, samples, _TOLERANCE)


CASES = [*map(_named, sorted(models.CASES)), *map(_random, range(RANDOM_NETWORKS))]
