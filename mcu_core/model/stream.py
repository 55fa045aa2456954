"""A window that slides over a longer signal."""

from dataclasses import dataclass

from mcu_core.base.errors import McuError


@dataclass(frozen=True)
class Stream:
    """Each call takes `hop` new frames along `axis` of the model's inputs, not a whole window."""

    axis: int
    hop: int

    def __post_init__(self) -> None:
        if not isinstance(self.axis, int) or not isinstance(self.hop, int) or self.hop < 1:
            raise McuError(f"{self} needs a whole number for its axis, and a hop of at least 1.")
