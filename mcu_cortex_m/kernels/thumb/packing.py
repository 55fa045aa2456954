"""Several sums from fewer multiplies, for sums that are proved to fit in 24 bits.

With the DSP extension, a halfword holds two channels' weights as `first + 256 * second`. It is
multiplied as it is, and again with `sxtb16` keeping only `first`. The difference of the two sums
is 256 times the second channel's, so one widening instruction serves four weights.

Without it, three registers carry four sums, as `a - (d << 24)`, `b + (d << 16)` and
`c + (d << 8)`. Each register's top byte gives eight more bits of `d`.
"""

from collections.abc import Iterator, Sequence

from mcu_cortex_m.kernels.assembly import Assembly


def fold_fourth(asm: Assembly, three: Sequence[str], fourth: str) -> None:
    for register, operation, shift in zip(three, ("sub", "add", "add"), (24, 16, 8), strict=True):
        asm(f"{operation} {register}, {register}, {fourth}, lsl #{shift}")


def unfold(asm: Assembly, three: Sequence[str], value: str) -> Iterator[str]:
    """The register that holds 256 times each of the four sums, in turn. It may be overwritten."""
    a, b, c = three
    asm(f"lsl {value}, {a}, #8", f"rsb {a}, {a}, {value}, asr #8")
    yield value
    for known, mixed in ((a, b), (b, c)):
        asm(f"rsb {value}, {known}, {mixed}, lsl #8", f"sub {mixed}, {mixed}, {value}, asr #8")
        yield value
    yield c
