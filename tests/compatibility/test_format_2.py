"""The kinds of build that format 2 added. Its archive is never redone."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mcu_core as mcu


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    shutil.unpack_archive(Path(__file__).with_name("format_2.zip"), folder)
    return folder


@pytest.mark.parametrize("simulator", ["reference", "qemu"])
@pytest.mark.parametrize("name", ["ethos-u", "sound", "branches", "stream", "tflite"])
def test_a_saved_build_gives_its_saved_results(saved, name, simulator, qemu):
    expected = mcu.RunResults.load(saved / f"{name}.json")[simulator]
    found = mcu.run_samples(mcu.load(saved / name), saved / f"{name}.npz", simulator)
    np.testing.assert_equal(list(map(dict, found)), list(map(dict, expected)))


def test_a_saved_build_keeps_its_chip_findings_and_stream(saved):
    build = mcu.load(saved / "cortex-m")
    assert build.target.chip.clock_mhz == 168
    assert {"Distance from float", "Widened to int16"} <= set(build.findings)
    assert mcu.load(saved / "stream").streaming.hop == 2


def test_the_errors_are_still_an_attribute_of_the_package():
    assert mcu.errors.ModelError is mcu.ModelError
