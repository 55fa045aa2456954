"""The path from which released programs import the errors that `mcu_core` itself does not name."""

from mcu_core.base.errors import (
    BuildError,
    DataError,
    McuError,
    McuWarning,
    MissingToolError,
    ModelError,
    SimulationError,
)

__all__ = [
    "BuildError",
    "DataError",
    "McuError",
    "McuWarning",
    "MissingToolError",
    "ModelError",
    "SimulationError",
]
