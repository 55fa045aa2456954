"""Checks Helium kernels against the reference, on the emulated core."""

import dataclasses
import re

from mcu_core.testing.kernels import check_kernels
from mcu_cortex_m.kernels.helium.plugin import HeliumKernels
from tests.support.firmware import build_of

ALWAYS_TAKEN = {"conv2d", "conv_add", "depthwise_conv2d", "linear", "add", "mul", "max_pool"}


class AlignmentChecked(HeliumKernels):
    """The core faults where a vector's lanes are misaligned. QEMU does not, so this adds a trap."""

    access = re.compile(r"^ +v(?:ldr|str)([hw])\.\w+ q\d, \[(\w+)", re.MULTILINE)

    def select(self, op, context):
        def trap(match):
            mask = {"h": 1, "w": 3}[match[1]]
            # It keeps the flags, which may be waiting for a loop's branch.
            test = f"push {{r0}}; and r0, {match[2]}, #{mask}; cbz r0, 1f; udf #0; 1: pop {{r0}}"
            return f"{test}\n{match[0]}"

        if (kernel := super().select(op, context)) is None:
            return None
        sources = {name: self.access.sub(trap, text) for name, text in kernel.sources.items()}
        return dataclasses.replace(kernel, sources=sources)


def check(ops, target="cortex-m55", library=HeliumKernels, **keywords):
    build_of(target="cortex-m55")  # skips without the tools
    report = check_kernels(ops, target, library(), **keywords)
    assert not ALWAYS_TAKEN & {op.kind for op in report.declined}
    return report
