"""Registers the Helium kernel library."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mcu_core import hookimpl
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary
from mcu_cortex_m.kernels import requirements as needs

if TYPE_CHECKING:
    from mcu_core.ir import Op


class HeliumKernels(KernelLibrary):
    name = "helium"
    description = "Assembly for Helium (MVE), generated for each layer's shape"
    priority = 20
    requirements = needs.HELIUM
    condition = needs.all_of(requirements)
    # Zephyr turns Helium on only with the FPU, whose registers it shares.
    kconfig = ("select FPU if CPU_HAS_FPU", "imply FPU_SHARING")

    def supports(self, target: Target) -> bool:
        return "mve" in target.features

    def select(self, op: Op, context: KernelContext) -> Kernel | None:
        from mcu_cortex_m.kernels.helium.generators import GENERATORS

        generate = GENERATORS.get(op.kind)
        return generate(op, context) if generate and op.output.size else None

    def copy(self, nbytes: int, context: KernelContext) -> Kernel | None:
        from mcu_cortex_m.kernels.helium.movement import copy_kernel

        return copy_kernel(nbytes, context)


@hookimpl
def mcu_kernel_libraries() -> list[KernelLibrary]:
    return [HeliumKernels()]
