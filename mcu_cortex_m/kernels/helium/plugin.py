"""Registers the Helium kernel library."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mcu_core import hookimpl
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary

if TYPE_CHECKING:
    from mcu_core.ir import Op


class HeliumKernels(KernelLibrary):
    name = "helium"
    description = "Assembly for Helium (MVE), generated for each layer's shape"
    priority = 20
    condition = "defined(__GNUC__) && defined(__ARM_FEATURE_MVE) && !defined(__ARM_BIG_ENDIAN)"

    def supports(self, target: Target) -> bool:
        return "mve" in target.features

    def select(self, op: Op, context: KernelContext) -> Kernel | None:
        from mcu_cortex_m.kernels.helium.generators import GENERATORS

        generate = GENERATORS.get(op.kind)
        return generate(op, context) if generate and op.output.size else None


@hookimpl
def mcu_kernel_libraries() -> list[KernelLibrary]:
    return [HeliumKernels()]
