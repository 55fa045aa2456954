"""Estimates cycles from the instructions that QEMU executes and a timing model of the core."""

from mcu_simulators.cycles.runner import CycleRunner

__all__ = ["CycleRunner"]
