"""Portable C for every integer operator but the reshape, which never needs code.

Convolutions and other heavy kernels are functions in `c/` that take their shapes as parameters.
Light ones are loops written for one shape.
"""

from collections.abc import Callable
from typing import Any

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.codegen.portable.sources import module_sources, with_prefix
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_core.stages.registry import registry


def portable_writer(op: ir.Op) -> Callable[[Any, KernelContext], Kernel] | None:
    operator = registry().operators.get(op.kind)
    return operator.portable if operator and operator.op is type(op) else None


def portable_kernel(op: ir.Op, context: KernelContext) -> Kernel:
    writer = portable_writer(op)
    if writer is None:
        raise ModelError(f"Layer '{op.name}' is a {op.kind}, which has no portable C kernel.")
    return writer(op, context)


def copy_kernel(destination: str, source: str, nbytes: int, context: KernelContext) -> Kernel:
    """Copies between two C addresses, which may overlap."""
    return Kernel(
        name="copy",
        call=f"{with_prefix('mcu_move', context.prefix)}({destination}, {source}, {nbytes});",
        declarations=with_prefix('#include "mcu_move.h"', context.prefix),
        sources=module_sources(["move"], context),
    )
