"""Every Helium kernel against the reference, on the emulated core."""

import dataclasses
import re
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.base.errors import SimulationError
from mcu_core.ir.random.elementwise import add_of
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import Draw, sample_operators
from mcu_cortex_m.kernels.helium import vectors
from mcu_cortex_m.kernels.helium.generators import GENERATORS
from mcu_cortex_m.kernels.helium.plugin import HeliumKernels
from mcu_cortex_m.timing.instructions import parse
from tests.support.firmware import build_of
from tests.support.helium import AlignmentChecked, check

# The random gathers have indices that are only known at run time.
DRAWN = [kind for kind in GENERATORS if kind != "gather"]
SAME = ir.Window((3, 3), padding=(1, 1, 1, 1))
needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")


@pytest.fixture(autouse=True)
def _needs_qemu():
    build_of(target="cortex-m55")


def of_every_kind(count, seed):
    return [op for kind in DRAWN for op in sample_operators(kind, count, seed=seed)]


@pytest.mark.parametrize("kind", DRAWN)
def test_random_operators(kind):
    count = 5 if "conv" in kind or "linear" in kind else 12
    assert check(sample_operators(kind, count, seed=0), library=AlignmentChecked).checked >= 2


@pytest.mark.slow
@pytest.mark.parametrize("optimize", ["speed", "size"])
@pytest.mark.parametrize("kind", DRAWN)
def test_many_random_operators(kind, optimize):
    ops = sample_operators(kind, 200, seed=1)
    checked = check(ops, library=AlignmentChecked, optimize=optimize).checked
    # For size, the softmax is left to portable C, whose table is smaller.
    assert checked == 0 if (kind, optimize) == ("softmax", "size") else checked >= 10


def test_small_code_under_interrupts_on_the_m85():
    ops = of_every_kind(2, seed=2)
    assert check(ops, "cortex-m85", optimize="size", options={"interrupts": True}).checked >= 50


@needs_clang
def test_clang_with_floats_in_core_registers():
    core = registry().targets["cortex-m55"]
    soft = {
        field: tuple(x.replace("=hard", "=softfp") for x in getattr(core.toolchain, field))
        for field in ("flags", "clang_flags")
    }
    target = dataclasses.replace(core, toolchain=dataclasses.replace(core.toolchain, **soft))
    options = {"compiler": "clang", "interrupts": True}
    assert check(of_every_kind(1, seed=3), target, options=options).checked >= 25


@needs_clang
def test_both_assemblers_encode_vector_instructions_alike(tmp_path):
    """Some versions of the GNU assembler turn `vqshrn` into `vqrshrn`, for one."""
    context = KernelContext(registry().targets["cortex-m55"])
    kernels = filter(None, (HeliumKernels().select(op, context) for op in of_every_kind(2, seed=4)))
    files = {name: source for kernel in kernels for name, source in kernel.sources.items()}
    text = "".join(source for name, source in files.items() if name.endswith(".S"))
    lines = sorted({line for line in text.splitlines() if line.startswith("    v")})
    # A predicated instruction cannot stand alone, nor can what predicates it.
    alone = [x for x in lines if not (parse(x).conditional or re.match(r" +vps?t", x))]
    (tmp_path / "all.s").write_text("\n".join([".syntax unified", ".thumb", *alone, ""]))
    code = []
    for compiler in (["arm-none-eabi-gcc"], ["clang", "--target=arm-none-eabi"]):
        for command in (
            [*compiler, "-mcpu=cortex-m55", "-mfloat-abi=hard", "-c", "all.s"],
            ["arm-none-eabi-objcopy", "-O", "binary", "-j", ".text", "all.o", "all.bin"],
        ):
            subprocess.run(command, cwd=tmp_path, check=True)
        code.append(np.fromfile(tmp_path / "all.bin", "<u4"))
    assert len(code[0]) == len(alone) > 300
    assert [alone[index] for index in np.flatnonzero(code[0] != code[1])] == []


def with_residual(draw, conv):
    residual = draw.tensor(conv.output.shape)
    add = add_of(draw, conv.output, residual)
    inputs = (conv.input, residual)
    return ir.ConvAdd(name="op", inputs=inputs, outputs=add.outputs, conv=conv, add=add)


def pool_of(kind, draw, shape, window):
    x = draw.tensor(shape)
    y = draw.like(x, (shape[0], *window.output_size(*shape[1:3]), shape[3]))
    return kind(name="op", inputs=(x,), outputs=(y,), window=window)


def large_shapes(draw):
    """Beyond an offset's reach, a band's room, or the limit of unrolling."""
    audio = ir.Window((1, 80), (1, 16), (0, 0, 40, 40))
    causal = ir.Window((1, 3), padding=(0, 0, 128, 0), dilation=(1, 64))
    return [
        conv2d_of(draw, (1, 3, 75, 40), 6, SAME),
        conv2d_of(draw, (2, 3, 5, 131), 5, SAME),
        conv2d_of(draw, (1, 4, 7, 160), 9, ir.Window((3, 3), (2, 2))),
        conv2d_of(draw, (1, 1, 5, 600), 10, ir.Window((1, 1))),
        conv2d_of(draw, (1, 1, 5, 300), 8, ir.Window((1, 1), (1, 2))),
        conv2d_of(draw, (1, 3, 3, 8), 300, ir.Window((1, 1))),
        conv2d_of(draw, (1, 1, 2000, 1), 7, audio),
        conv2d_of(draw, (1, 301, 1, 6), 9, ir.Window((5, 1), padding=(2, 2, 0, 0))),
        conv2d_of(draw, (1, 1, 150, 16), 8, causal),
        conv2d_of(draw, (1, 9, 9, 12), 8, ir.Window((7, 7), padding=(3, 3, 3, 3)), groups=4),
        conv2d_of(draw, (1, 16, 16, 3), 8, ir.Window((8, 8), (8, 8))),
        with_residual(draw, conv2d_of(draw, (2, 3, 37, 24), 40, SAME)),
        with_residual(draw, conv2d_of(draw, (1, 5, 7, 16), 200, ir.Window((1, 1)))),
        linear_of(draw, (1, 4099), 6),
        linear_of(draw, (3, 1024), 9),
        linear_of(draw, (2, 641), 4),
        depthwise_conv2d_of(draw, (1, 3, 4, 520), SAME),
        depthwise_conv2d_of(draw, (1, 4, 9, 139), ir.Window((3, 3), (2, 2), (0, 1, 0, 1))),
        depthwise_conv2d_of(draw, (2, 3, 400, 3), SAME),
        depthwise_conv2d_of(draw, (1, 1, 150, 16), causal),
        depthwise_conv2d_of(draw, (1, 9, 9, 24), ir.Window((7, 7), padding=(3, 3, 3, 3))),
        depthwise_conv2d_of(draw, (1, 13, 14, 3), ir.Window((13, 13))),
        pool_of(ir.MaxPool, draw, (1, 6, 200, 20), ir.Window((5, 5), (2, 2), (2, 2, 2, 2))),
        pool_of(ir.AvgPool, draw, (1, 16, 17, 9), ir.Window((16, 16))),
        pool_of(ir.AvgPool, draw, (1, 1, 258, 9), ir.Window((1, 257))),
        pool_of(ir.AvgPool, draw, (1, 16, 181, 5), ir.Window((16, 181))),
        pool_of(ir.AvgPool, draw, (1, 3, 3, 260), ir.Window((3, 3))),
    ]


@pytest.mark.parametrize("optimize", ["speed", "size"])
def test_large_shapes(optimize):
    assert not check(large_shapes(Draw(5)), library=AlignmentChecked, optimize=optimize).declined


def test_gathers_at_constant_indices():
    """Offsets of 8, 16 and 32 bits, to runs of bytes, halfwords and words."""
    draw, ops = Draw(12), []
    for count, inner, dtype in product((9, 300, 33_000), (1, 2, 3, 4), ("int8", "int16")):
        rows = 2 if count < 1000 else 1
        values, chosen = (
            draw.tensor((rows, count, inner), dtype),
            draw.arrays.integers(0, count, 19),
        )
        indices = dataclasses.replace(draw.tensor((19,), "int32"), data=chosen.astype(np.int32))
        outputs = (draw.like(values, (rows, 19, inner)),)
        ops.append(ir.Gather(name="op", inputs=(values, indices), outputs=outputs, axis=1))
    assert not check(ops, library=AlignmentChecked).declined


def test_the_alignment_trap_fires(monkeypatch):
    monkeypatch.setitem(vectors._WHOLE, 1, "w.32")
    with pytest.raises(SimulationError, match="undefined"):
        check([linear_of(Draw(0), (2, 5), 4)], library=AlignmentChecked)


@pytest.mark.parametrize("taps", [2, 9, 127, 128])
def test_depthwise_sums_are_exact_at_their_extremes(taps):
    """A factor of 1 shows each bit of a sum whose bias cancels the largest products."""
    draw, ops = Draw(6), []
    for pixel in (-128, 127):
        op = depthwise_conv2d_of(draw, (1, 1, taps + 1, 24), ir.Window((1, taps)))
        weights = np.broadcast_to(np.arange(127, 115, -1) * np.array([[1], [-1]]), (1, taps, 2, 12))
        weights = weights.reshape(1, taps, 24).astype(np.int8)
        bias = (op.input.zero_point - pixel) * weights.sum((0, 1)) - op.output.zero_point
        fields = {"weights": weights, "bias": bias.astype(np.int32), "clamp": (-128, 127)}
        ops.append(dataclasses.replace(op, rescale=ir.Rescale.of(1.0), **fields))
    assert check(ops).checked == 2


@pytest.mark.parametrize(("shift", "instruction"), [(-3, "vqrdmlash"), (-17, "vrshl")])
def test_halves_round_away_from_zero_in_both_forms(shift, instruction):
    """Each channel's sum is an exact half or next to one, whatever the input."""
    draw, halves = Draw(7), np.arange(-255, 256, 34) << -shift
    op = linear_of(draw, (2, 3), 3 * len(halves))
    bias = np.add.outer(halves, [-2, 0, 2]).ravel()
    op = dataclasses.replace(
        op,
        outputs=(draw.tensor(op.output.shape, zero_point=0),),
        weights=np.zeros_like(op.weights),
        bias=bias.astype(np.int32),
        rescale=ir.Rescale(np.array([2**30], np.int32), np.array([shift], np.int32)),
        clamp=(-128, 127),
    )
    kernel = HeliumKernels().select(op, KernelContext(registry().targets["cortex-m55"]))
    assert instruction in "".join(kernel.sources.values())
    check([op])
