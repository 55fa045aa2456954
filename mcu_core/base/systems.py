"""How to install a tool on each operating system."""

import sys
from collections.abc import Sequence

_TOOLCHAIN = ("brew install --cask gcc-arm-embedded", "winget install Arm.GnuArmEmbeddedToolchain")
_QEMU = ("brew install qemu", "winget install SoftwareFreedomConservancy.QEMU")
# From a Debian package to the commands for macOS and for Windows. Arm's toolchain includes its GDB.
_ELSEWHERE = {
    "gcc-arm-none-eabi": _TOOLCHAIN,
    "libnewlib-arm-none-eabi": _TOOLCHAIN,
    "gdb-multiarch": _TOOLCHAIN,
    "qemu-system-arm": _QEMU,
    "qemu-system-misc": _QEMU,
    "gcc": ("xcode-select --install", "winget install BrechtSanders.WinLibs.POSIX.UCRT"),
}


def install_lines(packages: Sequence[str]) -> dict[str, str]:
    """By system, for those on which every one of these Debian packages has a known counterpart."""
    lines = {"Debian or Ubuntu": f"apt install {' '.join(packages)}"} if packages else {}
    if packages and all(package in _ELSEWHERE for package in packages):
        for index, system in enumerate(("macOS", "Windows")):
            lines[system] = "; ".join(dict.fromkeys(_ELSEWHERE[each][index] for each in packages))
    return lines


def install_line(packages: Sequence[str]) -> str:
    """A sentence for the system that this is."""
    lines = install_lines(packages)
    system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, "Debian or Ubuntu")
    return f"On {system}: {lines[system]}" if system in lines else "Install it"
