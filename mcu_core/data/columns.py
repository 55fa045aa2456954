"""The rows of one input, from arrays, images or sounds."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, unknown_name, warn
from mcu_core.data import images, sounds
from mcu_core.data.arrays import StoredArray
from mcu_core.data.fitting import arrange, batch_size, convert, row_shape
from mcu_core.data.sources import Source
from mcu_core.model.memory_format import TensorSpec


@dataclass(frozen=True)
class Column:
    """Each file holds `counts` rows. `read` takes a file's index, and a row's within it."""

    spec: TensorSpec
    counts: list[int]
    read: Callable[[int, int], Array]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.counts)]

    @property
    def rows(self) -> int:
        return self._starts[-1]

    @property
    def samples(self) -> int:
        return -(-self.rows // batch_size(self.spec))

    def row(self, index: int) -> Array:
        file = bisect.bisect_right(self._starts, index) - 1
        return self.read(file, index - self._starts[file])


def _chosen_preset(spec: TensorSpec, given: str | None, known: Collection[str]) -> str | None:
    """The one that is given, or else the one that the build was compiled with."""
    preset = given or spec.preprocess
    if preset is not None and preset not in known:
        raise DataError(unknown_name("preprocessing", preset, known))
    if spec.preprocess not in (None, preset):
        warn(f"The build was compiled with --preprocess {spec.preprocess}, and now gets {preset}.")
    return preset


def array_column(parts: list[StoredArray], spec: TensorSpec, preprocess: str | None) -> Column:
    """Arrays are never preprocessed, so `preprocess` only says how they were made."""
    notes: list[str] = []
    arrangements = [
        arrange(part.shape, spec, part.where, notes.append, part.flat) for part in parts
    ]
    if notes:
        warn(notes[0])
    size = math.prod(row_shape(spec))

    def read(part: int, row: int) -> Array:
        where = f"Sample {row} of {parts[part].where}"
        values = convert(parts[part].read(row * size, size), spec, where)
        return np.asarray(arrangements[part].to_rows(values, spec)[0])

    preset = _chosen_preset(spec, preprocess, images.DESCRIPTIONS)
    return Column(replace(spec, preprocess=preset), [each.rows for each in arrangements], read)


def image_column(source: Source, spec: TensorSpec, preprocess: str | None) -> Column:
    preset = _chosen_preset(spec, preprocess, images.DESCRIPTIONS)
    if preset is None:
        preset = images.default_preset(spec)
        warn(f"Pixels were {images.DESCRIPTIONS[preset]}. Choose otherwise with --preprocess.")
    reader = images.ImageReader.for_input(spec, cast(images.Preset, preset))
    pages = [images.pages_of(path) for path in source.images]
    if stacks := [index for index, each in enumerate(pages) if len(each) > 1]:
        warn(f"{source.images[stacks[0]]} has {len(pages[stacks[0]])} pages, each a sample.")
    noted: set[str] = set()

    def read(file: int, row: int) -> Array:
        path = source.images[file]

        def note(choice: str) -> None:
            if choice not in noted:
                noted.add(choice)
                warn(f"{path} {choice}. Others like it are read alike.")

        return convert(reader.read(path, pages[file][row], note), spec, str(path))

    return Column(replace(spec, preprocess=preset), list(map(len, pages)), read)


def sound_column(source: Source, spec: TensorSpec, preprocess: str | None) -> Column:
    found = [sounds.describe(path) for path in source.sounds]
    rate = _common_rate(found, spec)
    preset = _chosen_preset(spec, preprocess, sounds.DESCRIPTIONS)
    if preset is None:
        preset = sounds.default_preset(spec)
        if preset == "raw":
            warn(f"Sound was {sounds.DESCRIPTIONS[preset]}. Choose otherwise with --preprocess.")
    reader = sounds.SoundReader.for_input(spec, found[0], preset)
    counts = [reader.clips_in(sound) for sound in found]
    if source.is_stream:
        counts = [sound.length // reader.length for sound in found]
        if not any(counts):
            raise DataError(f"{source.where} is shorter than one hop. Give a longer recording.")
        if left := sum(sound.length % reader.length for sound in found):
            warn(f"{left} sample(s) of {source.where} do not fill a hop, and were left out.")
    elif unlike := [sound for sound in found if sound.length != reader.length]:
        warn(
            f"The input '{spec.name}' takes {reader.length} samples, and {len(unlike)} sound(s) "
            f"have another length: {unlike[0].path} has {unlike[0].length}, at {rate} Hz. "
            "Long ones were cut up and short ones filled with silence, "
            f"which gave {sum(counts)} clip(s)."
        )
    if mixed := [sound for sound in found if sound.channels > reader.channels]:
        warn(f"The channels of {len(mixed)} sound(s), such as {mixed[0].path}, were averaged.")

    def read(file: int, clip: int) -> Array:
        return convert(reader.read(found[file], clip), spec, str(found[file].path))

    return Column(replace(spec, preprocess=preset, sample_rate=rate), counts, read)


def _common_rate(found: list[sounds.Sound], spec: TensorSpec) -> int:
    rate = spec.sample_rate or Counter(sound.rate for sound in found).most_common(1)[0][0]
    if odd := [sound for sound in found if sound.rate != rate]:
        wanted = "the build was calibrated on" if spec.sample_rate else "the other sounds have"
        raise DataError(
            f"{odd[0].path} has a sample rate of {odd[0].rate} Hz, and {wanted} {rate} Hz. "
            f"Resample it, for example with `sox IN.wav -r {rate} OUT.wav`."
        )
    if spec.sample_rate is None and spec.scale is not None:
        warn(
            f"The sound has {rate} Hz. This build was not calibrated on sound files, so check "
            "that the model takes that sample rate."
        )
    return rate
