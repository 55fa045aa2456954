"""The instructions and functions of a linked image, from objdump."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mcu_core.base.errors import SimulationError
from mcu_core.stages.timing import Disassembled

_FUNCTION = re.compile(r"^([0-9a-f]+) <(\w+)>:$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^ *([0-9a-f]+):\t[0-9a-f]{4}( [0-9a-f]{4})? *\t([a-z][^@;<\n]*)", re.MULTILINE
)


@dataclass(frozen=True)
class Listing:
    functions: dict[str, int]
    instructions: dict[int, Disassembled]

    @staticmethod
    def of(objdump: Sequence[str], image: Path) -> "Listing":
        """`objdump` is the program and its flags."""
        result = subprocess.run([*objdump, "-d", image], capture_output=True, text=True)
        if result.returncode:
            raise SimulationError(f"{objdump[0]} cannot read the firmware: {result.stderr.strip()}")
        return Listing(
            {name: int(address, 16) for address, name in _FUNCTION.findall(result.stdout)},
            {
                int(address, 16): Disassembled(text.strip(), 4 if wide else 2)
                for address, wide, text in _INSTRUCTION.findall(result.stdout)
            },
        )

    def between(self, start: int, end: int) -> list[Disassembled]:
        found = []
        while start < end:
            if start not in self.instructions:
                raise SimulationError(f"The firmware ran code at {start:#x} that objdump omits.")
            found.append(self.instructions[start])
            start += found[-1].size
        return found
