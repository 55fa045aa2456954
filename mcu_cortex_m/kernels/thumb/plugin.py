"""Registers the DSP, Thumb-2 and Thumb-1 kernel libraries."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mcu_core import hookimpl
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary
from mcu_cortex_m.kernels import requirements as needs

if TYPE_CHECKING:
    from mcu_core.ir import Op
    from mcu_cortex_m.kernels.thumb.emit import Style


class Thumb2Kernels(KernelLibrary):
    name = "thumb2"
    description = "Generated assembly for Cortex-M3"
    priority = 5
    requirements = needs.THUMB2
    condition = needs.all_of(requirements)

    def supports(self, target: Target) -> bool:
        return self.name in target.features

    def select(self, op: Op, context: KernelContext) -> Kernel | None:
        from mcu_cortex_m.kernels.thumb.selection import select
        from mcu_cortex_m.kernels.thumb.sound import transform

        style = self._style(context)
        return transform(op, style, context) or select(op, style)

    def copy(self, nbytes: int, context: KernelContext) -> Kernel | None:
        from mcu_cortex_m.kernels.thumb.movement import copy_kernel

        return copy_kernel(nbytes, self._style(context))

    def _style(self, context: KernelContext) -> Style:
        from mcu_cortex_m.kernels.thumb.emit import Style
        from mcu_cortex_m.timing import core_timing

        compact, core = context.optimize == "size", core_timing(context.target)
        # The generators write in the order that suits these two.
        effort = 0 if core.name in ("cortex-m3", "cortex-m4") else 1
        return Style(context.prefix, self.name == "dsp", compact, core, effort=effort)


class DspKernels(Thumb2Kernels):
    name = "dsp"
    description = "Generated assembly for the DSP extension of Cortex-M4, M7 and M33"
    priority = 10
    requirements = needs.DSP
    condition = needs.all_of(requirements)


class Thumb1Kernels(KernelLibrary):
    name = "thumb1"
    description = "Generated assembly for Cortex-M0+"
    priority = 2
    requirements = needs.THUMB
    condition = needs.all_of(requirements)

    def supports(self, target: Target) -> bool:
        return target.instruction_set == "armv6-m"

    def select(self, op: Op, context: KernelContext) -> Kernel | None:
        from mcu_cortex_m.kernels.thumb1.assembly import Thumb1Style
        from mcu_cortex_m.kernels.thumb1.selection import select

        return select(op, Thumb1Style(context.prefix, False, context.optimize == "size"))


@hookimpl
def mcu_kernel_libraries() -> list[KernelLibrary]:
    return [DspKernels(), Thumb2Kernels(), Thumb1Kernels()]
