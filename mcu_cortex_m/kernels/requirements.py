"""What the generated assembly needs of a build, each with the cause to print if it is not met."""

from types import MappingProxyType

THUMB = MappingProxyType(
    {
        "defined(__GNUC__)": "the compiler is neither GCC nor Clang",
        "defined(__thumb__)": "this is no build for a Cortex-M core",
        "!defined(__ARM_BIG_ENDIAN)": "the build is big-endian",
        # The kernels save r9 and then use it, which an interrupt handler must not depend on.
        "!(defined(__ARM_RWPI) || defined(__PIC__)) || defined(MCUFLOW_R9_IS_FREE)": (
            "position-independent code may keep r9 for itself (if not, define MCUFLOW_R9_IS_FREE)"
        ),
    }
)
THUMB2 = MappingProxyType(
    {
        **THUMB,
        "defined(__thumb2__)": "-mcpu names a core without Thumb-2",
        "defined(__ARM_FEATURE_UNALIGNED)": "-mno-unaligned-access is on",
        "!defined(CONFIG_TRAP_UNALIGNED_ACCESS)": "Zephyr's CONFIG_TRAP_UNALIGNED_ACCESS is on",
    }
)
DSP = MappingProxyType(
    {**THUMB2, "defined(__ARM_FEATURE_DSP)": "-mcpu names a core without the DSP extension"}
)
HELIUM = MappingProxyType(
    {
        **THUMB,
        "defined(__ARM_FEATURE_MVE)": (
            "Helium is off: -mcpu must name a core that has it, and -mfloat-abi must be hard or "
            "softfp (in Zephyr, CONFIG_FPU=y)"
        ),
    }
)


def all_of(requirements: MappingProxyType[str, str]) -> str:
    return " && ".join(f"({each})" if "||" in each else each for each in requirements)
