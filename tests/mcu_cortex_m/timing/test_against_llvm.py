"""The M7's and the M55's models, beside llvm-mca on the inner loops that the generators write."""

import re
import shutil
import subprocess

import pytest

from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.registry import registry
from mcu_cortex_m.timing import CORES, core_timing
from mcu_cortex_m.timing.pipeline import is_instruction
from tests.mcu_cortex_m.kernels.helium.test_helium_counts import POINT, SAME, conv, depthwise

MCA = shutil.which("llvm-mca-19")  # Version 14 has no model of the M55.
ROUNDS = 20


def longest_loop(op, target):
    """The lines of the kernel's longest stretch from a label to a branch."""
    library = registry().kernel_libraries_for(target)[0]
    text = "\n".join(library.select(op, KernelContext(target)).sources.values())
    stretches = re.split(r"\n\S+:|\n +(?:b|bl|bne|beq|bx|le|letp) .*", text)
    return max(([x for x in each.splitlines() if is_instruction(x)] for each in stretches), key=len)


def llvm_cycles(lines, core):
    architecture = "thumbv8.1m.main" if core == "cortex-m55" else "thumbv7em"
    # llvm-mca 19 crashes on the M7's loads with write-back, which cost no more than plain ones.
    text = (
        re.sub(r"(ldr\w* \w+, \[\w+\]), #-?\d+", r"\1", "\n".join(lines))
        if core == "cortex-m7"
        else "\n".join(lines)
    )
    command = [MCA, f"-mtriple={architecture}-none-eabi", f"-mcpu={core}", f"-iterations={ROUNDS}"]
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / ROUNDS


@pytest.mark.skipif(not MCA, reason="llvm-mca-19 is not installed")
@pytest.mark.parametrize("core", ["cortex-m7", "cortex-m55"])
def test_inner_loops_agree_within_a_tenth(core):
    target = registry().targets[core]
    ops = [
        conv("pointwise", (8, 8, 64), 64, POINT),
        conv("spatial", (8, 8, 32), 32, SAME),
        conv("first", (16, 16, 3), 16, SAME),
        depthwise("depthwise", (8, 8, 32), SAME),
    ]
    loops = {op.name: longest_loop(op, target) for op in ops}
    theirs = {name: llvm_cycles(lines, core) for name, lines in loops.items()}

    def ours(model):
        return {name: model.cycles(lines, looping=True) for name, lines in loops.items()}

    assert ours(core_timing(target)) == pytest.approx(theirs, rel=0.1)
    # The M7's estimate leaves out rules that its depthwise loop cannot be ordered around.
    for name, cycles in ours(CORES[core]).items():
        loose = (core, name) == ("cortex-m7", "depthwise")
        assert cycles == pytest.approx(theirs[name], rel=0.15 if loose else 0.1), name
