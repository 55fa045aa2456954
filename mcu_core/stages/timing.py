"""The interface of timing models, which turn executed instructions into estimated cycles."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from mcu_core.model.targets import Target


class Disassembled(NamedTuple):
    """One instruction as objdump shows it, and its size in bytes."""

    text: str
    size: int


class TimingModel(ABC):
    """What a core's instructions cost. A profile shows `note`, which says how far to trust it."""

    name: str
    note: str
    description: str = ""

    @abstractmethod
    def supports(self, target: Target) -> bool: ...

    @abstractmethod
    def cycles_after(
        self, before: Sequence[Disassembled], block: Sequence[Disassembled], jumped: bool
    ) -> int:
        """The cycles that `block` adds when it runs after `before`. Both are straight-line code.

        `jumped` says that `before` ended in a branch that was taken.
        """
