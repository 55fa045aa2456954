"""The `tosa` simulator runs the saved files, and refuses those that do not fit together."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.base.errors import SimulationError
from mcu_core.testing.models import Input
from tests.support import small
from tests.support.ethos_u import U65, partitions, pipeline
from tests.support.stages import draw

WIDE, TALL = (Input((1, 3, *size), channels_last=True) for size in ((4, 6), (6, 4)))


@functools.cache
def compiled(image=WIDE, **settings):
    model = small.seeded(lambda: nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU()))
    return pipeline(model, image, **settings)


def with_tosa(build, files):
    artifacts = [
        dataclasses.replace(x, files=files) if x.kind == "tosa" else x for x in build.artifacts
    ]
    return dataclasses.replace(build, artifacts=tuple(artifacts))


def test_the_saved_build_gives_the_lowered_programs_values_in_silence(tmp_path, capfd):
    build = mcu.load(compiled().build.save(tmp_path / "out"))
    (x,) = draw([WIDE], 1, 9)[0]
    (wanted,) = compiled().lowered.start()([x.permute(0, 2, 3, 1).numpy()])
    np.testing.assert_array_equal(build.run(x, simulator="tosa").permute(0, 2, 3, 1), wanted)
    assert capfd.readouterr() == ("", "")


def test_a_graph_of_the_same_size_and_another_shape_is_refused():
    build = with_tosa(compiled().build, compiled(TALL).build.artifact("tosa").files)
    with pytest.raises(SimulationError, match=r"int8\[1, 6, 4, 3\], but .* int8\[1, 4, 6, 3\]"):
        build.run(torch.zeros(WIDE.shape), simulator="tosa")


@pytest.mark.parametrize("length", [0, 7, 200])
def test_a_truncated_graph_is_refused(length):
    files = {path: x[:length] for path, x in compiled().build.artifact("tosa").files.items()}
    with pytest.raises(SimulationError, match="is not a TOSA file"):
        with_tosa(compiled().build, files).runner("tosa")


def test_other_backends_are_not_for_it():
    with pytest.raises(SimulationError, match=r"no \.pte for an Ethos-U"):
        small.streaming().runner("tosa")


@pytest.mark.parametrize("settings", [{}, {"target": U65}], ids=["shared", "dedicated"])
def test_the_profile_is_velas_estimate_and_counts_the_scratch(settings):
    build = compiled(**settings).build
    profile, (partition,) = build.profile("tosa"), partitions(build)
    assert profile.estimated_cycles == sum(layer.estimated_cycles for layer in profile.layers) > 0
    assert profile.estimated_milliseconds == profile.estimated_cycles / profile.clock_mhz / 1000
    assert [(x.modules, x.macs) for x in profile.layers if x.macs] == [(("0", "1"), 4 * 6 * 3 * 5)]
    output = build.outputs[0].nbytes
    assert profile.arena_bytes >= max(partition["scratch_bytes"], partition["sram_bytes"]) + output
    assert profile.flash_bytes == len(build.artifact("pte").files["model.pte"])
    assert profile.estimated_sram_bytes == partition["sram_bytes"]
    assert profile.instructions is None
    assert "estimates" in profile.notes[0]
    assert not any("CPU operators" in note for note in profile.notes)
