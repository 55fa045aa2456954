"""Copies each layer's weights into the arena before it runs, for flash that is slow to read."""

from dataclasses import replace

from mcu_core.codegen.c_text import block, c_type, identifiers
from mcu_core.codegen.plan.schedule import SCRATCH_ALIGNMENT, align
from mcu_core.codegen.selection import Choice, Selector
from mcu_core.ir import Op
from mcu_core.stages.kernels import Kernel


class StagingSelector(Selector):
    """Its kernels read their constants from their scratch."""

    def _ask(self, op: Op) -> Choice:
        choice, macro = super()._ask(op), f"{self.context.prefix.upper()}COPY_WEIGHTS"
        tuned = choice.tuned and _staged(choice.tuned, macro)
        return replace(choice, portable=_staged(choice.portable, macro), tuned=tuned)


def _staged(kernel: Kernel, copy: str) -> Kernel:
    used = {name: x for name, x in kernel.constants.items() if name in identifiers(kernel.call)}
    # An accelerator fetches its own constants.
    if not used or kernel.sections:
        return kernel
    copies, pointers, end = [], [], kernel.scratch_bytes
    for name, values in used.items():
        start = align(end, SCRATCH_ALIGNMENT)
        place, end = f"(uint8_t *)scratch + {start}", start + values.nbytes
        copies.append(f"{copy}({place}, stored_{name}, {values.nbytes});")
        pointers.append(f"const {c_type(values.dtype.name)} *const {name} = (void *)({place});")
    return replace(
        kernel,
        call="\n".join([*copies, *block("", [*pointers, kernel.call.strip("\n")])]),
        constants={f"stored_{name}": values for name, values in used.items()},
        scratch_bytes=end,
    )
