"""Generated kernels touch only their own buffers, as the M55's memory protection unit sees it."""

import dataclasses

import numpy as np
import pytest

from mcu_core.base.errors import SimulationError
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import KINDS, sample_operators
from tests.support.firmware import build_of

GRANULE, REGIONS = 32, 8
PROTECTION = """
#define MPU ((volatile uint32_t *)0xE000ED90)
static void allow(int region, uintptr_t first, uintptr_t last)
{
    MPU[2] = region, MPU[3] = (first & ~31u) | 2, MPU[4] = (last & ~31u) | 1;
}
static void protect(int regions)
{
    while (regions < (int)(MPU[0] >> 8 & 255)) MPU[2] = regions++, MPU[4] = 0;
    MPU[12] = 0x44, MPU[1] = 1;
    __asm__ volatile("dsb; isb" ::: "memory");
}
"""


def buffers_of(op, kernel):
    """Name, C type, alignment and readable bytes."""
    for index, tensor in enumerate(op.inputs):
        yield f"input{index}", f"{tensor.dtype}_t", 4, tensor.nbytes + kernel.overread
    for index, tensor in enumerate(op.outputs):
        yield f"output{index}", f"{tensor.dtype}_t", 4, tensor.nbytes
    for name, values in kernel.constants.items():
        yield name, f"{values.dtype.name}_t", 16, values.nbytes
    yield "scratch", "void", 16, kernel.scratch_bytes


def run_fenced(pairs):
    """Runs each kernel twice: with its buffers against the fences below, then those above."""
    image, layers = bytearray(), []
    for op, kernel in pairs:
        for upper in (False, True):
            start, lines, regions = len(image), [], []
            for name, c_type, alignment, size in buffers_of(op, kernel):
                room = round_up(size, GRANULE)
                first = len(image) + 8 * GRANULE
                at = first + upper * (room - round_up(size, alignment))
                data = kernel.constants[name].tobytes() if name in kernel.constants else b""
                image += (bytes(at - len(image)) + data).ljust(first + room - len(image), b"\0")
                lines.append(f"{c_type} *{name} = (void *)(base + {at});")
                regions += [(f"base + {first}", f"base + {first + room - 1}")] * (size > 0)
            image += bytes(8 * GRANULE)
            regions += [("0", f"base + {start} - 1"), (f"base + {len(image)}", "~0u")]
            lines += [f"allow({i}, {first}, {last});" for i, (first, last) in enumerate(regions)]
            lines += [f"protect({len(regions)});", kernel.call, "MPU[1] = 0;"]
            layers.append("\n".join(["uintptr_t base = ((uintptr_t)arena + 31) & ~31u;", *lines]))
    align = f"memmove(arena + (-(uintptr_t)arena & 31), arena, {len(image)});"
    declarations = dict.fromkeys(kernel.declarations for _, kernel in pairs)
    build = build_of(
        align,
        *layers,
        target="cortex-m55",
        arena_bytes=len(image) + GRANULE,
        declarations="\n".join([PROTECTION, *declarations]),
        sources={name: text for _, kernel in pairs for name, text in kernel.sources.items()},
    )
    with build.runner("qemu") as session:
        session.run_stored([np.frombuffer(image + bytes(GRANULE), np.uint8)])


def kernels_of(library, kinds, count, optimize="speed"):
    context = KernelContext(registry().targets["cortex-m55"], optimize=optimize)
    select = registry().kernel_libraries[library].select
    ops = (op for kind in kinds for op in sample_operators(kind, count, seed=11))
    pairs = [(op, kernel) for op in ops if (kernel := select(op, context))]
    # Two regions go to the rest of memory.
    return [pair for pair in pairs if len(list(buffers_of(*pair))) <= REGIONS - 2]


@pytest.mark.parametrize(
    ("library", "optimize", "count"),
    [
        ("helium", "speed", 4),
        *(
            pytest.param(library, optimize, 25, marks=pytest.mark.slow)
            for library in ("helium", "dsp", "thumb2")
            for optimize in ("speed", "size")
        ),
    ],
)
def test_kernels_stay_inside_their_buffers(library, optimize, count):
    pairs = kernels_of(library, KINDS, count, optimize)
    assert len(pairs) >= 4 * count
    for first in range(0, len(pairs), 64):
        run_fenced(pairs[first : first + 64])


def test_an_undeclared_overread_faults():
    pairs = kernels_of("helium", ["linear"], 8)
    with pytest.raises(SimulationError, match="step"):
        run_fenced([(op, dataclasses.replace(kernel, overread=0)) for op, kernel in pairs])
