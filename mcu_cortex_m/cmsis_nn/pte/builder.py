"""Moved to the core."""

from mcu_core.codegen.pte.builder import Builder, KernelCall, Value

__all__ = ["Builder", "KernelCall", "Value"]
