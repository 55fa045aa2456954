"""The one error of this package."""

from mcu_core.base.errors import SimulationError


class StreamError(SimulationError):
    """A delegate is malformed, or does something that the simulator does not define."""
