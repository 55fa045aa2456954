"""QEMU's Cortex-M boards, with more memory than most real chips so that large models run."""

from importlib.resources import files

from mcu_core.model.targets import Board

_MIB = 2**20
# An instruction takes 2**8 ns of virtual time. Every counter ticks at least four times in that,
# so rounding gives exact counts.
_ICOUNT_SHIFT = 8
_STACK_BYTES = 64 * 1024


def _text(name: str) -> str:
    return files(__name__).joinpath(name).read_text()


def _board(
    machine: str,
    *,
    vectors: int,
    flash: int,
    flash_bytes: int,
    ram: int,
    ram_bytes: int,
    counter: dict[str, int],
    arguments: tuple[str, ...] = (),
) -> Board:
    memory = (
        "MEMORY {\n"
        f"    VECTORS (rx) : ORIGIN = {vectors:#x}, LENGTH = 0x400\n"
        f"    FLASH (rx) : ORIGIN = {flash:#x}, LENGTH = {flash_bytes:#x}\n"
        f"    RAM (rw) : ORIGIN = {ram:#x}, LENGTH = {ram_bytes:#x}\n"
        "}\n"
        f"STACK_BYTES = {_STACK_BYTES:#x};\n"
    )
    settings = {"NS_PER_INSTRUCTION": 2**_ICOUNT_SHIFT, **counter}
    return Board(
        emulator="qemu-system-arm",
        machine=machine,
        files={
            "settings.h": "".join(f"#define {k} {v:#x}u\n" for k, v in settings.items()),
            "board.ld": memory + _text("sections.ld"),
            **{name: _text(name) for name in ("startup.c", "counter.c", "core.S")},
        },
        ram_bytes=ram_bytes - _STACK_BYTES,
        flash_bytes=flash_bytes,
        arguments=("-icount", f"shift={_ICOUNT_SHIFT},sleep=off", *arguments),
        packages=("qemu-system-arm",),
    )


def _mps2(machine: str, psram: int) -> Board:
    """The PSRAM, being the largest memory, stands in for flash."""
    return _board(
        machine,
        vectors=0,
        flash=psram,
        flash_bytes=16 * _MIB,
        ram=0x2000_0000,
        ram_bytes=4 * _MIB,
        counter={"FPGAIO": 0x4002_8000, "FINE_MHZ": 25},
    )


# Its Cortex-M0 traps unaligned access, as an M0+ does.
MICROBIT = _board(
    "microbit",
    vectors=0,
    flash=0x400,
    flash_bytes=16 * _MIB - 0x400,
    ram=0x2000_0000,
    ram_bytes=4 * _MIB,
    counter={"FINE_MHZ": 16},
    arguments=(
        *("-global", f"nrf51-soc.flash-size={16 * _MIB}"),
        *("-global", f"nrf51-soc.sram-size={4 * _MIB}"),
    ),
)
AN385 = _mps2("mps2-an385", 0x2100_0000)
AN386 = _mps2("mps2-an386", 0x2100_0000)
AN500 = _mps2("mps2-an500", 0x6000_0000)
AN505 = _board(
    "mps2-an505",
    vectors=0x1000_0000,
    flash=0x8000_0000,
    flash_bytes=16 * _MIB,
    ram=0x3800_0000,
    ram_bytes=4 * _MIB,
    counter={"FPGAIO": 0x5030_2000, "FINE_MHZ": 20},
)
# The Corstone-300 memory map: vectors in ITCM, and the rest in DDR.
AN547 = _board(
    "mps3-an547",
    vectors=0x1000_0000,
    flash=0x7000_0000,
    flash_bytes=64 * _MIB,
    ram=0x7800_0000,
    ram_bytes=64 * _MIB,
    counter={"FPGAIO": 0x5930_2000, "FINE_MHZ": 20},
)
