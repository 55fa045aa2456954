"""Timing models of the Cortex-M cores. Profiles and kernel generators use the same ones."""

from mcu_cortex_m.timing.cores import CORES, core_timing
from mcu_cortex_m.timing.pipeline import CoreTiming

__all__ = ["CORES", "CoreTiming", "core_timing"]
