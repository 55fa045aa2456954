"""Numbers the names of classes."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.data.fitting import Notify


def _key(name: str) -> str:
    """What spellings of one class share. Single letters keep their case, as in handwriting."""
    plain = " ".join(unicodedata.normalize("NFKC", name).strip("\0.").split())
    return plain.casefold() if len(plain) > 1 else plain


def number_classes(
    names: Sequence[str], where: str, notify: Notify
) -> tuple[Array, tuple[str, ...]]:
    """The number of each name, and the classes in order."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(set(names)):
        spellings.setdefault(_key(name), []).append(name)
    keys = list(spellings)
    if mixed := [" and ".join(map(repr, each)) for each in spellings.values() if len(each) > 1]:
        keys.sort()
        notify(
            f"In {where}, {mixed[0]} were taken as one class. If they are not, give them "
            "different names or numbers."
        )
    numbers = {name: number for number, key in enumerate(keys) for name in spellings[key]}
    return np.array([numbers[name] for name in names]), tuple(spellings[key][-1] for key in keys)


def number_labels(
    names: Sequence[str], where: str, notify: Notify
) -> tuple[Array, tuple[str, ...]]:
    """The same for labels inside a file, whose order a user may not expect."""
    labels, classes = number_classes(names, where, notify)
    notify(f"The labels in {where} were numbered in alphabetical order: {', '.join(classes[:10])}.")
    return labels, classes
