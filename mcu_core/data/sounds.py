"""Sound files as model inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.fitting import row_shape
from mcu_core.model.memory_format import TensorSpec

SUFFIXES = (".flac", ".wav", ".wave")
DESCRIPTIONS = {"unit": "scaled to -1..1", "raw": "read as 16-bit integers"}
_FULL_SCALE = 32768


@dataclass(frozen=True)
class Sound:
    path: Path
    rate: int
    channels: int
    length: int


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(bytes(path)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise DataError(f"Cannot read the sound {path}: {cause}. Remove or replace it.") from None


def describe(path: Path) -> Sound:
    with _opened(path) as file:
        if not file.frames:
            raise DataError(f"{path} holds no sound. Remove or replace it.")
        return Sound(path, file.samplerate, file.channels, file.frames)


def default_preset(spec: TensorSpec) -> str:
    """What the input's type, or else its calibrated range, says about the size of samples."""
    is_large = spec.value_range is not None and spec.value_range[1] > 16
    return "raw" if np.dtype(spec.dtype).kind != "f" or is_large else "unit"


@dataclass(frozen=True)
class SoundReader:
    """Cuts sounds into clips of the input's length."""

    spec: TensorSpec
    length: int
    channels: int
    channels_first: bool
    is_raw: bool

    @classmethod
    def for_input(cls, spec: TensorSpec, first: Sound, preset: str) -> "SoundReader":
        sizes = [size for size in row_shape(spec) if size > 1] or [1]
        is_integer = np.dtype(spec.dtype).kind != "f"
        if len(sizes) > 2 or (len(sizes) == 2 and min(sizes) != first.channels):
            raise DataError(
                f"The input '{spec.name}' of shape {spec.shape} does not take sound of "
                f"{first.channels} channel(s), as {first.path} has. If it takes features, give "
                "them as arrays, or compute them in the model."
            )
        if is_integer and (preset != "raw" or np.iinfo(spec.dtype).min > -_FULL_SCALE):
            raise DataError(
                f"The input '{spec.name}' is {spec.dtype}, which cannot hold sound that is "
                f"{DESCRIPTIONS[preset]}. Give arrays instead."
            )
        channels = min(sizes) if len(sizes) == 2 else 1
        return cls(spec, max(sizes), channels, sizes[0] == channels, preset == "raw")

    def clips_in(self, sound: Sound) -> int:
        """An end of less than half a clip is left out, unless it is all that there is."""
        if self.channels not in (1, sound.channels):
            raise DataError(
                f"{sound.path} has {sound.channels} channel(s), and the input '{self.spec.name}' "
                f"takes {self.channels}. Remove or replace it."
            )
        return max((sound.length + self.length // 2) // self.length, 1)

    def read(self, sound: Sound, clip: int) -> Array:
        with _opened(sound.path) as file:
            file.seek(clip * self.length)
            samples = file.read(self.length, always_2d=True, fill_value=0)
        if self.channels == 1:
            samples = samples.mean(1)
        if self.is_raw:
            samples = np.rint(samples * _FULL_SCALE)
            samples[samples == _FULL_SCALE] -= 1
        return np.reshape(samples.T if self.channels_first else samples, row_shape(self.spec))
