"""The Cortex-M cores."""

from mcu_core.model.targets import Board, Target, Toolchain
from mcu_cortex_m import boards

_FEATURES = {
    "armv6-m": ("narrow-multiply",),
    "thumb2": ("thumb2",),
    "dsp": ("thumb2", "dsp"),
    "helium": ("thumb2", "dsp", "mve"),
}


def _core(
    name: str, description: str, instruction_set: str, flags: str, board: Board, clock_mhz: int
) -> Target:
    """`clock_mhz` is typical of chips with this core, and only turns cycles into time."""
    common = ("-mthumb", *flags.split(), "-O2")
    return Target(
        name=name,
        description=description,
        instruction_set=instruction_set,
        default_backend="cortex-m",
        features=_FEATURES[instruction_set],
        toolchain=Toolchain(
            compiler="arm-none-eabi-gcc",
            flags=common,
            packages=("gcc-arm-none-eabi", "libnewlib-arm-none-eabi"),
            clang_flags=("--target=arm-none-eabi", "-fshort-enums", *common),
            objdump_flags=("-marmv8.1-m.main",) if instruction_set == "helium" else (),
        ),
        board=board,
        properties={"clock_mhz": clock_mhz},
    )


TARGETS = (
    _core(
        "cortex-m0plus",
        "Armv6-M",
        "armv6-m",
        "-mcpu=cortex-m0plus -mfloat-abi=soft",
        boards.MICROBIT,
        48,
    ),
    _core(
        "cortex-m3",
        "Armv7-M",
        "thumb2",
        "-mcpu=cortex-m3 -mfloat-abi=soft",
        boards.AN385,
        72,
    ),
    _core(
        "cortex-m4",
        "Armv7E-M with DSP",
        "dsp",
        "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard",
        boards.AN386,
        120,
    ),
    _core(
        "cortex-m7",
        "Armv7E-M with DSP, dual issue",
        "dsp",
        "-mcpu=cortex-m7 -mfpu=fpv5-d16 -mfloat-abi=hard",
        boards.AN500,
        400,
    ),
    _core(
        "cortex-m33",
        "Armv8-M with DSP",
        "dsp",
        "-mcpu=cortex-m33 -mfpu=fpv5-sp-d16 -mfloat-abi=hard",
        boards.AN505,
        150,
    ),
    _core(
        "cortex-m55",
        "Armv8.1-M with Helium",
        "helium",
        "-mcpu=cortex-m55 -mfloat-abi=hard",
        boards.AN547,
        400,
    ),
    # GCC names this core only from version 13, and Debian's QEMU has no board with it.
    _core(
        "cortex-m85",
        "Armv8.1-M with Helium, dual issue (simulated on the M55 board)",
        "helium",
        "-march=armv8.1-m.main+mve.fp+fp.dp -mtune=cortex-m55 -mfloat-abi=hard",
        boards.AN547,
        480,
    ),
)
