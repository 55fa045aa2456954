"""The steps of an FFT. A complex number is a pair of registers, with the real part first."""

from collections.abc import Callable

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fft import SPECTRUM_SHIFT, Plan, Stage
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import temporaries

RADICES = (2, 4)
_POINT_BYTES = 8
# The greatest offsets of `ldrd` and of `ldr`.
_PAIR_REACH, _WORD_REACH = 1020, 4095
# The order in which a butterfly takes its legs.
_LEGS = {2: (1, 0), 4: (3, 1, 2, 0)}

Pair = tuple[str, str]


def _transfer(asm: Assembly, operation: str, pair: Pair, pointer: str, offset: int = 0) -> None:
    if offset <= _PAIR_REACH:
        asm(f"{operation}d {pair[0]}, {pair[1]}, [{pointer}, #{offset}]")
    else:
        asm(*(f"{operation} {x}, [{pointer}, #{offset + 4 * i}]" for i, x in enumerate(pair)))


def _new_pair(asm: Assembly) -> Pair:
    return asm.take(""), asm.take("")


def _rotate(asm: Assembly, value: Pair, twiddles: str) -> Pair:
    """The product with the next twiddle factor, over 2**32. It uses up `value`."""
    (real, imaginary), result = value, asm.take("")
    with temporaries(asm, 3) as (cosine, sine, low):
        asm(f"ldrd {cosine}, {sine}, [{twiddles}], #8")
        asm(f"smull {low}, {result}, {real}, {sine}")
        asm(f"smlal {low}, {result}, {imaginary}, {cosine}", f"rsb {sine}, {sine}, #0")
        asm(f"smull {low}, {real}, {real}, {cosine}", f"smlal {low}, {real}, {imaginary}, {sine}")
    asm.release(imaginary)
    return real, result


def _sum_and_difference(asm: Assembly, first: str, second: str, shift: int = 0) -> None:
    """In place: `first` becomes `(first >> shift) + second`, and `second` the difference."""
    asm(f"add {first}, {second}, {first}" + f", asr #{shift}" * (shift > 0))
    asm(f"sub {second}, {first}, {second}, lsl #1")


def _butterfly(asm: Assembly, radix: int, load: Callable[[int], tuple[Pair, int]]) -> list[Pair]:
    """The result for each leg. `load` gives a leg, and the right shift that it still needs."""
    halves = []
    for later_leg, earlier_leg in np.reshape(_LEGS[radix], (-1, 2)).tolist():
        later, shift = load(later_leg)
        asm(*(f"asr {part}, {part}, #{shift}" for part in later if shift))
        earlier, shift = load(earlier_leg)
        for first, second in zip(earlier, later, strict=True):
            _sum_and_difference(asm, first, second, shift)
        halves.append((earlier, later))
    if radix == 2:
        return list(halves[0])
    (odd, side), (even, middle) = halves
    # Crossing the parts of `side` multiplies it by i.
    for first, second in zip((*even, *middle), (*odd, *side[::-1]), strict=True):
        _sum_and_difference(asm, first, second)
    return [even, (middle[0], side[0]), odd, (side[1], middle[1])]


def can_start(plan: Plan) -> bool:
    last_leg = 3 * plan.size // 2  # in bytes from the first
    return plan.stages[0].radix == 4 and last_leg <= _WORD_REACH


def first_stage(plan: Plan) -> tuple[Assembly, Array]:
    """Windows int16 samples, and scatters their first butterflies. Returns the places too."""
    quarter = plan.size // 8
    asm = Assembly(
        "const int16_t *frame", "void *points", "const int16_t *window", "const uint16_t *places"
    )
    frame, points, window, places = asm.arguments

    def load(leg: int) -> tuple[Pair, int]:
        real, samples = _new_pair(asm)
        with temporaries(asm, 1) as (weights,):
            address = f"[{frame}, #{4 * leg * quarter}]" if leg else f"[{frame}], #4"
            asm(f"ldr {samples}, {address}", f"ldr {weights}, [{window}], #4")
            asm(f"smulbb {real}, {samples}, {weights}", f"smultt {samples}, {samples}, {weights}")
        return (real, samples), 2

    with asm.repeat(quarter, "butterflies"):
        results = _butterfly(asm, 4, load)
        with temporaries(asm, 1) as (place,):
            asm(f"ldrh {place}, [{places}], #2", f"add {place}, {place}, {points}")
            for leg, result in enumerate(results):
                _transfer(asm, "str", result, place, _POINT_BYTES * leg)
                asm.release(*result)
    return asm, (_POINT_BYTES * plan.places[:quarter]).astype(np.uint16)


def window_in_order(window: Array, size: int) -> Array:
    """As `first_stage` reads it: two values for each leg in turn."""
    legs = np.pad(window, (0, size - len(window))).reshape(4, -1, 2)
    return np.ascontiguousarray(legs[list(_LEGS[4])].swapaxes(0, 1))


def stage_twiddles(stage: Stage) -> Array:
    """As `later_stage` reads them. The first leg has none."""
    return stage.twiddles[:, [leg - 1 for leg in _LEGS[stage.radix] if leg]].astype(np.int32)


def later_stage(stage: Stage, count: int) -> Assembly:
    asm = Assembly("void *points", "const int32_t *twiddles")
    lower, twiddles = asm.arguments
    upper, half, leg_bytes = asm.take("the upper legs"), stage.radix // 2, _POINT_BYTES * stage.span
    asm.add(upper, lower, half * leg_bytes)

    def load(leg: int) -> tuple[Pair, int]:
        value = _new_pair(asm)
        _transfer(asm, "ldr", value, (lower, upper)[leg // half], leg % half * leg_bytes)
        return (_rotate(asm, value, twiddles), 0) if leg else (value, half)

    with asm.repeat(count // (stage.radix * stage.span), "groups", spill=True):
        with asm.repeat(stage.span, "butterflies"):
            for leg, result in reversed(list(enumerate(_butterfly(asm, stage.radix, load)))):
                pointer = (lower, upper)[leg // half]
                if leg % half:
                    _transfer(asm, "str", result, pointer, leg_bytes)
                else:
                    asm(f"strd {result[0]}, {result[1]}, [{pointer}], #{_POINT_BYTES}")
                asm.release(*result)
        for pointer, sign in ((lower, 1), (upper, 1), (twiddles, -1)):
            asm.advance(pointer, sign * (stage.radix - 1) * leg_bytes)
    return asm


def split_twiddles(plan: Plan) -> Array:
    return plan.split_twiddles(SPECTRUM_SHIFT).astype(np.int32)


def split(count: int, as_power: bool) -> Assembly:
    """All bins but the middle one."""
    asm = Assembly("void *points", "const int32_t *twiddles")
    (low, twiddles), high = asm.arguments, asm.take("high")
    asm.add(high, low, _POINT_BYTES * count)

    def store(value: Pair, pointer: str, step: int) -> None:
        with temporaries(asm, 2) as power:
            if as_power:
                for operation, part in zip(("smull", "smlal"), value, strict=True):
                    asm(f"{operation} {power[0]}, {power[1]}, {part}, {part}")
            asm(f"strd {', '.join(power if as_power else value)}, [{pointer}], #{step}")

    with asm.repeat(count // 2, "pairs of bins"):
        first, mirrored = _new_pair(asm), _new_pair(asm)
        _transfer(asm, "ldr", first, low)
        _transfer(asm, "ldr", mirrored, high)
        for one, other in zip(first, mirrored, strict=True):
            _sum_and_difference(asm, one, other)
        # With the conjugate of `mirrored`, the imaginary sum and difference change places.
        even, odd = (first[0], mirrored[1]), _rotate(asm, (mirrored[0], first[1]), twiddles)
        _sum_and_difference(asm, even[0], odd[0], SPECTRUM_SHIFT + 1)
        asm(f"add {even[1]}, {odd[1]}, {even[1]}, asr #{SPECTRUM_SHIFT + 1}")
        asm(f"rsb {odd[1]}, {even[1]}, {odd[1]}, lsl #1")
        store(even, low, _POINT_BYTES)
        store(odd, high, -_POINT_BYTES)
        asm.release(*even, *odd)
    return asm
