import json
from pathlib import Path

import pytest

import mcu_core as mcu
from mcu_core.cli import run_command
from mcu_core.model.chips import STACK_BYTES, parse_chip
from mcu_core.pipeline import build_graph
from mcu_core.stages.registry import registry
from tests.support import small
from tests.support.integer_networks import Network

MY_CHIP = Path(__file__).parents[2] / "docs/examples/board/my_chip.toml"


def graph(rows=8, filters=8):
    net = Network(0, (1, rows, 64, 4))
    return net.graph(net.conv(net.conv(net.input, filters), 4))


@pytest.mark.parametrize("name", registry().chips)
def test_every_chip_is_sound_and_says_where_its_figures_come_from(name):
    chip = registry().targets[name].chip
    assert parse_chip(vars(chip), name) == chip
    assert "Memories:" in chip.source and "Clock:" in chip.source
    spans = sorted((x.address, x.address + x.nbytes) for x in chip.memories)
    assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007


def test_a_chip_gives_its_core_clock_and_memories_to_the_profile(qemu, tmp_path):
    build = mcu.load(small.classifier("stm32f405").save(tmp_path / "out"))
    profile = build.profile()
    assert profile.estimated_milliseconds == pytest.approx(profile.estimated_cycles / 168_000)
    assert [(x.name, x.used_bytes, x.size_bytes >> 10) for x in profile.memories] == [
        ("flash", profile.flash_bytes, 1024),
        ("SRAM", profile.ram_bytes, 128),
        ("CCM", 0, 64),
    ]
    assert profile.stack_bytes < STACK_BYTES
    assert profile.instructions == small.classifier().profile().instructions


def test_the_chips_ram_is_the_budget_with_the_stack_in_it():
    build_graph(graph(rows=48), "nrf51822")
    # The input alone takes 15.5 KB of the 16.
    with pytest.raises(
        mcu.ModelError, match=r"16,384 bytes of RAM in nrf51822.* too many.*mcu fit"
    ):
        build_graph(graph(rows=62), "nrf51822")
    build_graph(graph(rows=62), "nrf51822", options={"ram": 20_000})


def test_the_chips_flash_is_the_budget(tmp_path):
    (chip := tmp_path / "tiny.toml").write_text(MY_CHIP.read_text().replace("256", "2"))
    with pytest.raises(mcu.ModelError, match=r"2,048 bytes of flash in tiny.* too many"):
        build_graph(graph(rows=1, filters=400), chip)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cortex-m4", "cortex-m44", "Did you mean 'cortex-m4'"),
        ("clock_mhz = 84", "", "clock_mhz: Field required"),
        ("clock_mhz = 84", "clock_mhz = 84000000", "Give the clock in MHz"),
        ("clock_mhz = 84", "clock_mhz = 84\nclock = 1", "clock: Unexpected"),
        ('kind = "ram"', 'kind = "flash"', "one memory of the kind ram"),
        ("kilobytes = 64", "kilobytes = 67108864", "not in bytes"),
        ("]", "", "Cannot read the chip"),
    ],
)
def test_a_fault_in_a_chips_file_is_named(old, new, message, tmp_path):
    (chip := tmp_path / "chip.toml").write_text(MY_CHIP.read_text().replace(old, new))
    with pytest.raises(mcu.McuError, match=message):
        build_graph(graph(), str(chip))


def test_a_misspelt_chip_gets_the_nearest():
    with pytest.raises(mcu.McuError, match="Did you mean 'stm32f405'"):
        build_graph(graph(), "stm32f450")


def test_fit_compares_chips(qemu, tmp_path, capsys):
    folder = str(build_graph(graph(rows=80), "cortex-m4").save(tmp_path / "out"))
    chips = [f"--target={name}" for name in ("nrf51822", "stm32f405", MY_CHIP)]
    assert run_command(["fit", folder, *chips, "--json"]) == 0
    small_chip, fast, slow = json.loads(capsys.readouterr().out)
    assert not small_chip["fits"] and "short of RAM" in small_chip["note"]
    assert (slow["chip"], slow["fits"], slow["ram_bytes"]) == ("my_chip", True, fast["ram_bytes"])
    assert slow["estimated_milliseconds"] == pytest.approx(2 * fast["estimated_milliseconds"])
    assert run_command(["fit", folder, chips[0]]) == 1
    assert "bytes short of RAM" in capsys.readouterr().out
