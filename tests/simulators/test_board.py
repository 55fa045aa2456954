"""The `board` simulator, against QEMU's STM32F405 and nRF51 with their real memory sizes."""

import dataclasses
import functools
import json
import re
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import mcu_core as mcu
from mcu_core.cli import run_command
from mcu_core.codegen.bundle.packaging import link_artifact
from mcu_core.errors import MissingToolError, SimulationError
from mcu_core.stages.registry import registry
from mcu_core.testing.bundles import Statements, raw_build
from mcu_simulators.board import image
from tests.support import small
from tests.support.boards import MACHINES, emulated_board, faulty_wire, needs_gdb

EXAMPLE = Path(__file__).parents[2] / "docs/examples/board"
# What differs on the nRF51, whose UART signals with events.
NRF51 = {
    "while (!(UART_STATUS & 1u << 5)) {}": (
        "while (!REGISTER(0x40002108)) {} REGISTER(0x40002108) = 0;"
    ),
    "(uint8_t)UART_DATA": "(uint8_t)REGISTER(0x40002518)",
    "while (!(UART_STATUS & 1u << 7)) {}": "REGISTER(0x4000211C) = 0;",
    "UART_DATA = *bytes++;": "REGISTER(0x4000251C) = *bytes++; while (!REGISTER(0x4000211C)) {}",
    "start_uart();": "REGISTER(0x40002500) = 4; REGISTER(0x40002000) = REGISTER(0x40002008) = 1;",
    "REGISTER(0xE000ED88) |= 0xFu << 20;": "",
    "0x08000000, LENGTH = 1024K": "0, LENGTH = 256K",
    "128K": "16K",
}

pytestmark = pytest.mark.usefixtures("qemu")


@pytest.fixture(autouse=True)
def no_debugger_is_left_behind():
    yield
    assert not [child for child in psutil.Process().children() if "gdb" in child.name()]


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    @functools.cache
    def link(chip, *flags):
        build = small.classifier(chip)
        folder = build.save(tmp_path_factory.mktemp("firmware") / "out")
        for name in ("main.c", "stm32f405.ld"):
            text = (EXAMPLE / name).read_text()
            for old, new in NRF51.items() if chip == "nrf51822" else ():
                text = text.replace(old, new)
            (folder / name).write_text(text)
        sources = [str(path) for path in folder.rglob("*.[cS]")]
        command = [build.target.toolchain.compiler, *build.target.toolchain.flags, *flags, *sources]
        command += ["-Ic", "-Ilink", "-nostartfiles", "-Tstm32f405.ld", "-o", "firmware.elf"]
        strict = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-function"]
        subprocess.run([*command, *strict], cwd=folder, check=True)
        return folder / "firmware.elf"

    return link


@pytest.fixture
def board(request, firmware):
    chip, link = request.param
    if link == "gdb":
        needs_gdb()
    elf = firmware(chip, "-DMCUFLOW_TRACE") if link == "serial" else None
    with emulated_board(chip, elf) as options:
        yield small.classifier(chip), options


def on(*pairs):
    return pytest.mark.parametrize("board", pairs, indirect=True, ids="-".join)


EVERY_BOARD = on(*((chip, link) for chip in MACHINES for link in ("gdb", "serial")))
BOTH_LINKS = on(("stm32f405", "gdb"), ("stm32f405", "serial"))


@EVERY_BOARD
def test_it_gives_the_references_bytes_and_measures_cycles(board):
    build, options = board
    with build.runner("board", options) as runner:
        for x in small.images(3)[:, None]:
            np.testing.assert_array_equal(runner.run(x), build.run(x, simulator="reference"))
    profile = build.profile("board", options)
    assert profile.cycles > 0 and profile.estimated_cycles > 0
    assert all(layer.cycles > 0 for layer in profile.layers if layer.macs)
    assert "SysTick" in profile.notes[0]  # QEMU's DWT counter stands still.
    assert {"measured cycles", "estimated cycles", "chip's flash"} <= set(profile.summary())
    assert build.profile("qemu").cycles is None


@BOTH_LINKS
def test_the_commands_work(board, tmp_path, capsys):
    build, options = board
    folder, data = str(build.save(tmp_path / "out")), str(tmp_path / "data.npy")
    np.save(data, small.images(2))
    flags = ["--simulator", "board", *(f"--option={key}={value}" for key, value in options.items())]
    assert (
        run_command(["run", folder, "--inputs", data, *flags, "--simulator", "reference", "-j2"])
        == 0
    )
    assert "gives the same bytes" in capsys.readouterr().out
    assert (
        run_command(["evaluate", folder, "--data", data, "--evaluator", "numerical", *flags]) == 0
    )
    assert run_command(["debug", folder, "--inputs", data, *flags]) == 0


def test_state_lives_on_the_board_and_can_be_reset():
    needs_gdb()
    build, samples = (
        small.compiled(small.Streaming, small.normal(64, 4), target="nrf51822"),
        small.normal(3, 1, 4),
    )
    with emulated_board("nrf51822") as options, build.runner("board", options) as runner:
        found = [runner.run(x) for x in samples]
        runner.reset()
        np.testing.assert_array_equal(runner.run(samples[0]), found[0])
    with build.runner("reference") as reference:
        np.testing.assert_array_equal(found, [reference.run(x) for x in samples])


@pytest.mark.slow
@on(("stm32f405", "gdb"))
def test_conformance_runs_on_a_board_only_when_it_is_named(board, capsys):
    command = ["conformance", "--target=stm32f405", "--backend=cortex-m", "--case=operator.linear"]
    named = ["--simulator=board", f"--option=gdb={board[1]['gdb']}", "--json"]
    assert run_command([*command, *named]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert {check["outcome"] for check in checks if check["step"] == "board"} == {"passed"}
    assert "board" not in board[0].simulators


def raw(code):
    return raw_build(registry().targets["stm32f405"], [Statements("step", code)], 16)


@on(("stm32f405", "gdb"))
def test_a_counter_that_stands_still_gives_no_cycles(board, monkeypatch):
    def without_systick(name):
        link = link_artifact(name)
        files = {
            k: v.replace(b"SYSTICK_CONTROL = 5", b"SYSTICK_CONTROL = 0")
            for k, v in link.files.items()
        }
        return dataclasses.replace(link, files=files)

    stopped = raw("")
    # As on an nRF51, whose core has no SysTick.
    monkeypatch.setattr(image, "link_artifact", without_systick)
    profile = stopped.profile("board", board[1])
    assert profile.cycles is None and "not measured" in profile.notes[0]


@on(("stm32f405", "gdb"))
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("__builtin_trap();", "hard fault at"),
        ("for (volatile int i = 1; i;) {}", "no answer for 5 s"),
    ],
)
def test_a_model_that_crashes_or_hangs(board, code, message):
    with pytest.raises(SimulationError, match=message):
        raw(code).run(np.zeros(16, np.uint8), simulator="board", options=board[1] | {"timeout": 5})


@on(("stm32f405", "serial"))
def test_firmware_of_another_model_is_refused(board):
    with pytest.raises(SimulationError, match="built from another model"):
        small.streaming().runner("board", board[1])


def test_firmware_without_tracing_gives_the_total_alone(firmware):
    build = small.classifier("stm32f405")
    with emulated_board("stm32f405", firmware("stm32f405")) as options:
        profile = build.profile("board", options)
    assert profile.cycles > 0 and {layer.cycles for layer in profile.layers} == {None}


@on(("stm32f405", "serial"))
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda at, data: b"", "gave no answer for 3 s"),
        (lambda at, data: data if at < 100 else None, "lost its link"),
        (lambda at, data: data if at < 100 else bytes(x ^ 4 for x in data), "garbles bytes"),
    ],
    ids=["dead", "cut", "garbled"],
)
def test_a_bad_serial_link_gives_one_error_and_the_board_recovers(board, change, message):
    (build, options), x = board, small.images(1)
    with faulty_wire(options, change) as faulty, pytest.raises(SimulationError, match=message):
        build.run(x, simulator="board", options=faulty | {"timeout": 3})
    found = build.run(x, simulator="board", options=options)
    np.testing.assert_array_equal(found, build.run(x, simulator="reference"))


@on(("stm32f405", "gdb"))
@pytest.mark.parametrize(
    "change",
    [
        lambda at, data: b"",
        lambda at, data: data if at < 5000 else None,
        lambda at, data: data if at < 5000 else re.sub(b"[0-9]", b"7", data),
    ],
    ids=["dead", "cut", "garbled"],
)
def test_a_bad_debug_link_gives_one_error(board, change):
    build, options = board
    with faulty_wire(options, change) as faulty, pytest.raises(SimulationError, match="he board"):
        build.run(small.images(1), simulator="board", options=faulty | {"timeout": 2})


def test_what_is_missing_is_named(tmp_path):
    needs_gdb()
    build = small.classifier("stm32f405")
    with pytest.raises(MissingToolError, match="gdb=HOST:PORT and serial=PORT"):
        build.runner("board")
    with pytest.raises(MissingToolError, match="Compile for a chip"):
        small.classifier().runner("board", {"gdb": "127.0.0.1:3333"})
    with pytest.raises(mcu.McuError, match="must be HOST:PORT"):
        build.runner("board", {"gdb": "| echo"})
    with pytest.raises(SimulationError, match="Cannot open the serial port"):
        build.runner("board", {"serial": str(tmp_path / "ttyNONE")})
    with socket.socket() as unheard, pytest.raises(SimulationError, match="server runs there"):
        unheard.bind(("127.0.0.1", 0))
        build.runner("board", {"gdb": f"127.0.0.1:{unheard.getsockname()[1]}"})
