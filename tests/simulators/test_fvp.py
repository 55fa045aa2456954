"""The FVP itself is licensed and absent. These tests cover everything around it."""

import os

import pytest

from mcu_core.base.errors import MissingToolError, SimulationError
from tests.support.firmware import INPUT, build_of

# Takes the FVP's arguments, and runs the image on QEMU's model of the same board.
STAND_IN = """#!/bin/sh
while [ "$1" = -C ]; do
    case "$2" in cpu0.semihosting-cwd=*) cd "${2#*=}" && found=yes;; esac
    shift 2
done
[ "$1" = -a ] && [ "$found" ] &&
    exec qemu-system-arm -M mps3-an547 -display none -nic none -semihosting -kernel "$2"
"""


def install(script, folder, monkeypatch):
    program = folder / "FVP_Corstone_SSE-300_Ethos-U55"
    program.write_text(script)
    program.chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_the_firmware_runs_through_the_command_line(tmp_path, monkeypatch):
    install(STAND_IN, tmp_path, monkeypatch)
    build = build_of("arena[0] = 5;", target="cortex-m55")
    assert build.run(INPUT, simulator="fvp")[0] == 5
    profile = build.profile("fvp")
    assert profile.instructions is None
    assert profile.flash_bytes == build.profile("qemu").flash_bytes


def test_a_refusal_to_start_is_quoted(tmp_path, monkeypatch):
    install("#!/bin/sh\necho 'No licence'; exit 3", tmp_path, monkeypatch)
    with pytest.raises(SimulationError, match=r"exit status 3: No licence.*while starting"):
        build_of("", target="cortex-m55").runner("fvp")


def test_other_cores_are_refused():
    with pytest.raises(SimulationError, match="has a Cortex-M55"):
        build_of("", target="cortex-m4").runner("fvp")


def test_a_missing_fvp_is_named():
    with pytest.raises(MissingToolError, match="Install Arm's Corstone-300 FVP"):
        build_of("", target="cortex-m55").runner("fvp", {"program": "no-such-fvp"})
