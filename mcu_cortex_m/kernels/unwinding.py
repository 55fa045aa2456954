"""Describes a generated function's stack frame, so that debuggers show a backtrace through it."""

import re
from collections.abc import Iterator, Sequence


def with_unwinding(lines: Sequence[str]) -> Iterator[str]:
    """The body with call frame directives. Only its entry and exit may move the stack pointer."""
    depth, holds = 0, dict[str, str]()  # Thumb-1 saves r8 to r11 by way of low registers.
    is_leaving = False
    for line in lines:
        operation, _, operands = line.strip().partition(" ")
        grows = operation in ("push", "vpush") or (operation, operands[:3]) == ("sub", "sp,")
        shrinks = operation in ("pop", "vpop") or (operation, operands[:3]) == ("add", "sp,")
        if shrinks and not is_leaving:
            is_leaving = True
            yield "    .cfi_remember_state"
        yield line
        if (
            move := re.fullmatch(r"(r[4-7]), (r8|r9|r10|r11)", operands)
            if operation == "mov"
            else None
        ):
            holds[move[1]] = move[2]
        if not (grows or shrinks):
            continue
        registers = re.findall(r"\b(?:r\d+|lr|pc)\b", operands)
        if "pc" in registers:
            # Subroutines follow the return, and run within the whole frame.
            yield "    .cfi_restore_state"
            continue
        depth += _bytes_moved(operands, registers) * (1 if grows else -1)
        yield f"    .cfi_def_cfa_offset {depth}"
        for index, register in enumerate(registers if grows else ()):
            yield f"    .cfi_offset {holds.get(register, register)}, {4 * index - depth}"


def _bytes_moved(operands: str, registers: Sequence[str]) -> int:
    if vectors := re.search(r"d(\d+)-d(\d+)", operands):
        return 8 * (int(vectors[2]) - int(vectors[1]) + 1)
    return 4 * len(registers) or int(operands.rpartition("#")[2])
