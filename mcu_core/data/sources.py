"""Opens a data file or folder, before anything is known about the model."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data import images, sounds
from mcu_core.data.arrays import StoredArray, open_npy, open_npz
from mcu_core.data.fitting import Notify
from mcu_core.data.labels import number_classes
from mcu_core.data.tables import open_table

Name = TypeVar("Name", str, Path)

_LABEL_KEYS = ("labels", "label")
_FORMATS = "Give a .npy, a .npz, a CSV table, a WAV file, or a folder of arrays, images or sounds."


@dataclass
class Source:
    """One of `arrays`, as consecutive parts by key, `images` and `sounds`.

    `labels` has one entry for each row, or with `labels_by_file` one for each file.
    """

    where: str
    arrays: dict[str, list[StoredArray]] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)
    sounds: list[Path] = field(default_factory=list)
    labels: Array | None = None
    labels_by_file: bool = False
    classes: tuple[str, ...] = ()
    is_stream: bool = False  # its sounds are cut into a stream's hops, with nothing filled in

    @classmethod
    def of(cls, arrays: Mapping[str, StoredArray], where: str) -> "Source":
        labels = next((arrays[key].read_all() for key in _LABEL_KEYS if key in arrays), None)
        inputs = {key: [array] for key, array in arrays.items() if key not in _LABEL_KEYS}
        if not inputs:
            raise DataError(f"{where} holds only labels. Add an array for each input.")
        return cls(where, inputs, labels=labels)


def open_source(location: str | os.PathLike[str], notify: Notify) -> Source:
    path = Path(location)
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            return _open_folder(path, notify)
        if not path.is_file():
            raise DataError(f"{path} does not exist. {_FORMATS}")
        if suffix == ".npy":
            return Source.of({"": open_npy(path)}, str(path))
        if suffix == ".npz":
            return Source.of(open_npz(path), str(path))
        if suffix in (".csv", ".tsv", ".txt"):
            table, labels, classes = open_table(path, notify)
            return Source(str(path), {"": [table]}, labels=labels, classes=classes)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if suffix in images.SUFFIXES:
        return Source(str(path), images=[path])
    if suffix in sounds.SUFFIXES:
        return Source(str(path), sounds=[path])
    raise DataError(f"{path} is not a kind of data that mcuflow reads. {_FORMATS}")


def in_natural_order(paths: Iterable[Name]) -> list[Name]:
    """Sorted so that 2.npy comes before 10.npy."""

    def key(path: Name) -> list[str | int]:
        pieces = re.split(r"([0-9]+)", str(path))
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    return sorted(paths, key=key)


def _visible_files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return in_natural_order(found)


def _open_folder(folder: Path, notify: Notify) -> Source:
    files = _visible_files(folder)
    pictures = [path for path in files if path.suffix.lower() in images.SUFFIXES]
    arrays = [path for path in files if path.suffix.lower() in (".npy", ".npz")]
    labels = next((path for path in arrays if path == folder / "labels.npy"), None)
    arrays = [path for path in arrays if path != labels]
    recordings = [path for path in files if path.suffix.lower() in sounds.SUFFIXES]
    samples = max(arrays, pictures, recordings, key=len)
    if not samples:
        raise DataError(f"{folder} holds no arrays, images or sounds. {_FORMATS}")
    if samples is arrays:
        source = _join(arrays, folder)
    elif samples is pictures:
        source = Source(str(folder), images=pictures)
    else:
        source = Source(str(folder), sounds=recordings)
    nested = [path for path in samples if path.parent != folder]
    if labels:
        source.labels = open_npy(labels).read_all()
    elif len(nested) == len(samples) and source.labels is None:
        # Class folders are numbered as torchvision's ImageFolder numbers them.
        visible = (p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))
        names = [path.name for path in visible]
        numbers, source.classes = number_classes(names, str(folder), notify)
        index = dict(zip(names, numbers, strict=True))
        source.labels = np.array([index[path.relative_to(folder).parts[0]] for path in samples])
        source.labels_by_file = True
    elif nested and source.labels is None:
        notify(f"{folder} has samples outside its subfolders, so those were not taken as classes.")
    if stray := len(files) - len(samples) - bool(labels):
        notify(f"{stray} other file(s) in {folder} were ignored.")
    return source


def _join(paths: Sequence[Path], folder: Path) -> Source:
    parts = []
    for path in paths:
        if path.suffix.lower() == ".npy":
            parts.append(Source.of({"": open_npy(path)}, str(path)))
        else:  # Read now: a folder may hold more archives than can stay open.
            loaded = {k: StoredArray.of(a.read_all(), a.where) for k, a in open_npz(path).items()}
            parts.append(Source.of(loaded, str(path)))
    first = parts[0]
    for part in parts:
        if set(part.arrays) != set(first.arrays) or (part.labels is None) != (first.labels is None):
            raise DataError(f"{part.where} holds other arrays than {first.where}. Remove one.")
    arrays = {key: [part.arrays[key][0] for part in parts] for key in first.arrays}
    labels = [np.ravel(part.labels) for part in parts if part.labels is not None]
    return Source(str(folder), arrays, labels=np.concatenate(labels) if labels else None)
