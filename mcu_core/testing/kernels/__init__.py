"""Tests of single kernels on a simulator, without the PyTorch front end."""

from mcu_core.ir.random.draw import Draw
from mcu_core.testing.kernels.check import KernelReport, PortableKernels, check_graph, check_kernels
from mcu_core.testing.kernels.strategies import KINDS, operators, sample_operators

__all__ = [
    "KINDS",
    "Draw",
    "KernelReport",
    "PortableKernels",
    "check_graph",
    "check_kernels",
    "operators",
    "sample_operators",
]
