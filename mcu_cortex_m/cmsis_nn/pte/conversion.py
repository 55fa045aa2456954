"""Between stored integers and floats."""

import numpy as np

from mcu_core.codegen.pte.builder import Builder, Dtype, Value
from mcu_core.codegen.pte.writer import QUANTIZED


def _range(value: Value) -> tuple[int, int, Dtype]:
    limits = np.iinfo(value.dtype)
    return int(limits.min), int(limits.max), Dtype(value.dtype)


def quantize(builder: Builder, source: Value, scale: float, zero_point: int, out: Value) -> None:
    arguments = (float(scale), zero_point, *_range(out))
    out = out.reshape(source.shape)
    builder.call("cortex_m::quantize_per_tensor.out", source, *arguments, out=out)


def dequantize(builder: Builder, source: Value, scale: float, zero_point: int) -> Value:
    out = builder.temporary(source.shape)
    if source.dtype not in QUANTIZED:
        builder.binary("sub", builder.cast(source, out), zero_point, out=out)
        return builder.binary("mul", out, scale, out=out)
    arguments = (float(scale), zero_point, *_range(source))
    return builder.call("cortex_m::dequantize_per_tensor.out", source, *arguments, out=out)


def clamp(builder: Builder, value: Value, low: float, high: float) -> Value:
    """In place."""
    return builder.call("aten::clamp.out", value, float(low), float(high), out=value)


def store(
    builder: Builder, steps: Value, zero_point: int, limits: tuple[int, int], out: Value
) -> None:
    """Rounds a number of quantization steps into `out`, and overwrites `steps` on the way."""
    # Clamping first matters: Helium's quantize wraps values far outside its range.
    clamp(builder, steps, limits[0] - zero_point, limits[1] - zero_point)
    if out.dtype in QUANTIZED:
        quantize(builder, steps, 1.0, zero_point, out)
        return
    builder.call("aten::round.out", steps, out=steps)
    builder.cast(builder.binary("add", steps, zero_point, out=steps), out.reshape(steps.shape))
