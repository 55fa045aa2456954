import numpy as np
import pytest
import soundfile

import mcu_core as mcu
from mcu_core.base.errors import McuWarning
from tests.mcu_core.data.test_files import read, spec

pytestmark = pytest.mark.filterwarnings("ignore::mcu_core.base.errors.McuWarning")

TONE = np.round(100 * np.sin(np.arange(40))) / 128


def write(path, samples, rate=16000, **options):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_encoding_gives_the_same_samples(tmp_path, subtype):
    path = write(tmp_path / "tön.WAV", TONE, subtype=subtype)
    np.testing.assert_array_equal(read(path, spec(1, 1, 40))[0], [[TONE]])
    np.testing.assert_array_equal(read(path, spec(1, 40, dtype="int16"))[0], [TONE * 32768])
    np.testing.assert_array_equal(read(path, spec(1, 40), preprocess="raw")[0], [TONE * 32768])


def test_sounds_are_cut_or_filled_and_keep_their_class(tmp_path):
    write(tmp_path / "no" / "long.wav", TONE[:34])
    write(tmp_path / "yes" / "a.flac", TONE[:15])
    write(tmp_path / "yes" / "short.wav", TONE[:3])
    with pytest.warns(McuWarning, match=r"takes 10 samples.*long.wav has 34, at 16000 Hz.*6 clip"):
        data = mcu.Dataset.open(tmp_path, [spec(1, 10)])
    expected = np.concatenate([TONE[:30], TONE[:15], np.zeros(5), TONE[:3], np.zeros(7)])
    np.testing.assert_array_equal(np.ravel([sample.inputs for sample in data]), expected)
    assert (data.classes, data.labels.tolist()) == (("no", "yes"), [0, 0, 0, 1, 1, 1])


def test_channels_are_kept_or_averaged(tmp_path):
    stereo = np.stack([TONE, np.zeros(40)])
    path = write(tmp_path / "a.wav", stereo.T)
    np.testing.assert_array_equal(read(path, spec(1, 2, 40))[0], [stereo])
    np.testing.assert_array_equal(read(path, spec(1, 40, 2))[0], [stereo.T])
    with pytest.warns(McuWarning, match="averaged"):
        np.testing.assert_array_equal(read(path, spec(1, 40))[0], [TONE / 2])


@pytest.mark.parametrize(
    ("samples", "model", "cause"),
    [
        (TONE, spec(1, 40, sample_rate=8000), "16000 Hz, and the build was calibrated on 8000 Hz"),
        (TONE, spec(1, 49, 10), "If it takes features"),
        (TONE, spec(1, 40, dtype="int8"), "cannot hold sound"),
        (TONE[:0], spec(1, 40), "holds no sound"),
        (TONE * np.nan, spec(1, 40), "NaN"),
    ],
)
def test_sound_that_does_not_fit_names_the_cause(tmp_path, samples, model, cause):
    with pytest.raises(mcu.McuError, match=cause):
        read(write(tmp_path / "a.wav", samples, subtype="FLOAT"), model)


def test_the_file_with_another_rate_is_named(tmp_path):
    for name, rate in (("a", 44100), ("b", 16000), ("c", 16000)):
        write(tmp_path / f"{name}.wav", TONE, rate)
    with pytest.raises(mcu.McuError, match=r"a.wav has a sample rate of 44100 Hz.*have 16000 Hz"):
        read(tmp_path, spec(1, 40))
