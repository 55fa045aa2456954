"""The interface of evaluators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcu_core.base.options import NoOptions


@dataclass(frozen=True)
class Evaluation:
    """`figures` is JSON data. `summary` is its headline figures as text, by label."""

    evaluator: str
    figures: Mapping[str, Any]
    summary: Mapping[str, str] = field(default_factory=dict)
    failures: tuple[str, ...] = ()
    simulator: str | None = None

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed


class Evaluator(ABC):
    """`options` is an instance of `Options`."""

    name: str
    description: str = ""
    Options: type[Any] = NoOptions

    @abstractmethod
    def evaluate(self, build: Any, data: Any, options: Any) -> Evaluation:
        """`build` is a `mcu.Build`. `data` is a `mcu.Trial`, which holds the user's samples and
        runs them on the float model and the simulator.
        """
