"""Portable C for the Fourier transforms. The steps themselves are in `mcu_fft.h`."""

import math

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import block
from mcu_core.codegen.portable.rescaling import Rescaler, centred
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir.fft import SPECTRUM_SHIFT, Stage, plan_for
from mcu_core.ir.ops import sound
from mcu_core.operators.sound.power_kernel import (
    BIN_BYTES,
    POINTS,
    ending,
    ending_constants,
    repeat,
)
from mcu_core.stages.kernels import KernelContext


def _constants(op: sound.Framed, shift: int) -> dict[str, Array]:
    """The twiddle factors are those of the split, and then those of each stage but the first."""
    plan = plan_for(op.size)
    parts = [plan.split_twiddles(shift), *(stage.twiddles for stage in plan.stages[1:])]
    return {
        "window": op.window,
        "places": plan.places.astype(np.uint16),
        "twiddles": np.concatenate([part.ravel() for part in parts]).astype(np.int32),
    }


def stage_statement(stage: Stage, count: int, twiddles: str) -> str:
    return f"mcu_fft_stage(points, {count}, {stage.radix}, {stage.span}, {twiddles});"


def _stages(size: int) -> list[str]:
    lines, offset = [], 2 * (size // 4 + 1)
    for stage in plan_for(size).stages:
        lines.append(stage_statement(stage, size // 2, f"twiddles + {offset}"))
        offset += stage.twiddles.size if stage.span > 1 else 0
    return lines


def _widened(op: sound.Framed, element: str, shift: int = 0) -> str:
    shift += sound.widening_shift(op.input)
    return centred(op.input, element) + (f" * {1 << shift}" if shift else "")


def load_frame(op: sound.ForwardTransform) -> list[str]:
    def windowed(index: str) -> str:
        return f"{_widened(op, f'frame[{index}]')} * window[{index}]"

    pairs, count = len(op.window) // 2, op.size // 2
    both = f"points[places[i]].value = mcu_pair({windowed('2 * i')}, {windowed('2 * i + 1')});"
    lines = repeat("i", pairs, [both]) if pairs else []
    if pairs < count:
        lines += repeat("i", count - pairs, [f"points[places[{pairs} + i]].power = 0;"])
    if len(op.window) % 2:
        lines.append(f"points[places[{pairs}]].value.re = {windowed(str(2 * pairs))};")
    return lines


def each_frame(op: sound.ForwardTransform, body: list[str], constants: dict[str, Array]) -> Code:
    """`body` sees the samples as `frame`, and moves `output0` on."""
    *rows, frames = op.frames_shape
    frame = [f"const {op.input.dtype}_t *const frame = input0 + index * {op.hop};", *body]
    step = f"input0 += {op.input.shape[-1]}"
    return Code(
        [POINTS, *repeat("row", math.prod(rows), repeat("index", frames, frame), step)],
        ["arithmetic", "fft", "power"],
        constants,
        scratch_bytes=BIN_BYTES * op.bins,
        own_function=True,
    )


def _transform(op: sound.ForwardTransform, as_power: bool) -> list[str]:
    count = op.size // 2
    return [
        *load_frame(op),
        *_stages(op.size),
        f"points[{count}] = points[0];",
        f"mcu_fft_split(points, {count}, {SPECTRUM_SHIFT}, twiddles, {int(as_power)});",
    ]


def store_bins(op: sound.Stft) -> list[str]:
    parts = [
        line
        for index, part in enumerate(("re", "im"))
        for line in block("", Rescaler().finish(op, f"points[k].value.{part}", str(index), ""))
    ]
    return repeat("k", op.bins, parts, "output0 += 2")


def stft(op: sound.Stft, context: KernelContext) -> Code:
    return each_frame(op, _transform(op, False) + store_bins(op), _constants(op, SPECTRUM_SHIFT))


def spectrogram(op: sound.Spectrogram, context: KernelContext) -> Code:
    constants = _constants(op, SPECTRUM_SHIFT) | ending_constants(op)
    return each_frame(op, _transform(op, True) + ending(op, op.bins), constants)


def _add_inverse_frame(op: sound.InverseStft) -> list[str]:
    """Transforms the conjugate of a spectrum, and adds the frame to the ring of `sums`."""
    count = op.size // 2
    real, imaginary = (
        _widened(op, f"spectrum[2 * k{part}]", sound.INVERSE_SHIFT) for part in ("", " + 1")
    )
    add = [
        "const mcu_complex pair = points[i >> 1].value;",
        "sums[at] += (int64_t)(i & 1 ? -pair.im : pair.re) * window[i];",
        f"at = at == {op.size - 1} ? 0 : at + 1;",
    ]
    return [
        f"const {op.input.dtype}_t *const spectrum = input0 + block * {2 * op.bins};",
        *repeat("k", op.bins, [f"bins[k].value = mcu_pair({real}, -{imaginary});"]),
        f"bins[0].value.im = bins[{count}].value.im = 0;",
        f"mcu_fft_split(bins, {count}, 0, twiddles, 0);",
        *repeat("i", count, ["points[places[i]] = bins[i];"]),
        *_stages(op.size),
        *repeat("i", op.size, add),
    ]


def inverse_stft(op: sound.InverseStft, context: KernelContext) -> Code:
    *rows, frames, _, _ = op.input.shape
    length, width, zero = op.output.shape[-1], op.gains.shape[1], op.output.zero_point
    low, high = op.output.limits
    gain = f"gains[gain_rows[block] * {width}{' + i' if width > 1 else ''}]"
    store = [
        f"const int32_t sum = (int32_t)(sums[at] >> {op.sum_shift(op.size, op.hop)});",
        f"const int64_t product = (int64_t)sum * {gain};",
        f"const int64_t value = ((product + {1 << (op.shift - 1)}ll) >> {op.shift}) + {zero};",
        f"const int64_t stored = value < {low} ? {low} : value > {high} ? {high} : value;",
        f"output0[time] = ({op.output.dtype}_t)stored;",
    ]
    finished = [
        f"const int32_t time = block * {op.hop} + i - {op.start};",
        *block(f"if (time >= 0 && time < {length})", store),
        "sums[at] = 0;",
        f"at = at == {op.size - 1} ? 0 : at + 1;",
    ]
    # No later frame reaches the first `hop` samples of this one, so those are finished.
    each_block = [
        *block(f"if (block < {frames})", _add_inverse_frame(op)),
        *repeat("i", op.hop, finished),
    ]
    row = [
        "int32_t at = 0;",
        *repeat("i", op.size, ["sums[i] = 0;"]),
        *repeat("block", len(op.gain_rows), each_block),
    ]
    step = f"input0 += {frames * op.bins * 2}, output0 += {length}"
    lines = [
        POINTS,
        f"mcu_bin *const bins = points + {op.size // 2};",
        f"int64_t *const sums = (int64_t *)(bins + {op.bins});",
        *repeat("row", math.prod(rows), row, step),
    ]
    constants = _constants(op, 0) | {"gains": op.gains, "gain_rows": op.gain_rows}
    scratch = BIN_BYTES * (2 * op.size + 1)
    return Code(lines, ["fft"], constants, scratch_bytes=scratch, own_function=True)


def phase(op: sound.Phase, context: KernelContext) -> Code:
    real, imaginary = (centred(op.input, f"input0[2 * i + {part}]") for part in (0, 1))
    body = [
        f"const int32_t re = {real}, im = {imaginary};",
        "const uint32_t across = (uint32_t)(re < 0 ? -re : re);",
        "const uint32_t up = (uint32_t)(im < 0 ? -im : im);",
        "const uint32_t ratio = up > across ? (across << 15) / up : up ? (up << 15) / across : 0;",
        "const int16_t *const entry = arctangents + (ratio >> 9);",
        "int32_t angle = entry[0] + (((entry[1] - entry[0]) * (int32_t)(ratio & 511)) >> 9);",
        f"angle = up > across ? {sound.HALF_TURN // 2} - angle : angle;",
        f"angle = re < 0 ? {sound.HALF_TURN} - angle : angle;",
        *Rescaler().finish(op, "im < 0 ? -angle : angle", "i", ""),
    ]
    constants = {"arctangents": sound.ARCTANGENTS}
    return Code(repeat("i", op.output.size, body), ["arithmetic"], constants, own_function=True)
