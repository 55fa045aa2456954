"""The outputs of whole runs."""

from __future__ import annotations

import io
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

from mcu_core.base.errors import DataError, unknown_name
from mcu_core.base.paths import given_path
from mcu_core.data.sources import in_natural_order
from mcu_core.results import polygraphy_format as polygraphy
from mcu_core.results.iteration import IterationResult
from mcu_core.storage import atomic

Entry: TypeAlias = tuple[str, list[IterationResult]]
Location: TypeAlias = str | os.PathLike[str]


class UnknownRunnerError(DataError, KeyError):
    __str__ = Exception.__str__


class RunResults:
    """Runner names to lists of iterations. Ordered, and a name may appear twice."""

    def __init__(self, entries: Iterable[Entry] | Mapping[str, list[IterationResult]] = ()) -> None:
        self._entries = list(entries.items() if isinstance(entries, Mapping) else entries)

    def add(
        self,
        outputs: Iterable[Mapping[str, Any]],
        runtime: float | None = None,
        runner_name: str | None = None,
    ) -> None:
        """Appends a runner, with one dict of outputs for each iteration."""
        name = runner_name or "runner"
        self.append((name, [IterationResult(each, runtime, name) for each in outputs]))

    def append(self, entry: Entry) -> None:
        self._entries.append(entry)

    def update(self, other: RunResults | Mapping[str, list[IterationResult]]) -> RunResults:
        for name, iterations in other.items():
            self[name] = iterations
        return self

    def keys(self) -> list[str]:
        return [name for name, _ in self._entries]

    def values(self) -> list[list[IterationResult]]:
        return [iterations for _, iterations in self._entries]

    def items(self) -> list[Entry]:
        return list(self._entries)

    def __getitem__(self, key: str | int) -> Any:
        """A name gives its first list of iterations, and a position gives the pair."""
        if isinstance(key, int):
            return self._entries[key]
        if key not in self:
            raise UnknownRunnerError(unknown_name("runner", key, self.keys()))
        return self._entries[self.keys().index(key)][1]

    def __setitem__(self, name: str, iterations: list[IterationResult]) -> None:
        if name in self:
            self._entries[self.keys().index(name)] = (name, iterations)
        else:
            self.append((name, iterations))

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunResults) and self._entries == other._entries

    def __repr__(self) -> str:
        return f"RunResults({', '.join(f'{name}: {len(runs)}' for name, runs in self)})"

    def split(self) -> Iterator[RunResults]:
        """One RunResults for each iteration. A runner that has run out is left out."""
        return _in_lockstep(self.keys(), self.values())

    @staticmethod
    def concat(runs: Iterable[RunResults]) -> RunResults:
        """The inverse of `split`. The nth runner of a name continues the nth of that name."""
        joined: dict[tuple[str, int], list[IterationResult]] = {}
        for run in runs:
            seen: Counter[str] = Counter()
            for name, iterations in run:
                joined.setdefault((name, seen[name]), []).extend(iterations)
                seen[name] += 1
        return RunResults((name, iterations) for (name, _), iterations in joined.items())

    def write(self, file: IO[bytes]) -> None:
        polygraphy.write(
            file, ((name, map(polygraphy.encode_iteration, runs)) for name, runs in self)
        )

    def to_json(self) -> str:
        buffer = io.BytesIO()
        self.write(buffer)
        return buffer.getvalue().decode()

    @staticmethod
    def from_json(text: str) -> RunResults:
        return _read(partial(io.BytesIO, text.encode()), "The text")

    def save(self, path: Location) -> None:
        """Writes one file, atomically. `ResultWriter` writes a folder."""
        with atomic.replacing(Path(path)) as file:
            self.write(file)

    @staticmethod
    def load(path: Location) -> RunResults:
        """Reads a file, or a folder of them."""
        return RunResults.concat(_read(_opener(file), str(file)) for file in _files(Path(path)))

    @staticmethod
    def load_streaming(paths: Location | Sequence[Location]) -> Iterator[RunResults]:
        """One iteration at a time from a file, a folder or a list of either, in constant memory."""
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            for file in _files(Path(path)):
                yield from _in_lockstep(*_runners(_opener(file), str(file)))


def _opener(path: Path) -> polygraphy.Opener:
    return lambda: path.open("rb")


def _runners(
    opener: polygraphy.Opener, where: str
) -> tuple[list[str], list[Iterator[IterationResult]]]:
    names = polygraphy.runner_names(opener, where)
    return names, [polygraphy.read_runner(opener, at, where) for at in range(len(names))]


def _read(opener: polygraphy.Opener, where: str) -> RunResults:
    names, runners = _runners(opener, where)
    return RunResults(zip(names, map(list, runners), strict=True))


def _files(path: Path) -> Iterator[Path]:
    if not given_path(path, DataError).is_dir():
        return iter([path])
    names = in_natural_order(file.name for file in path.glob("[!.]*.json"))
    if not names:
        raise DataError(f"{path} holds no .json results. Save some with `mcu run --save`.")
    return (path / name for name in names)


def _in_lockstep(
    names: Sequence[str], runners: Sequence[Iterable[IterationResult]]
) -> Iterator[RunResults]:
    for row in itertools.zip_longest(*runners):
        # An empty entry holds the place of a runner whose namesake goes on.
        going = [name if each is not None else None for name, each in zip(names, row, strict=True)]
        yield RunResults(
            (name, [] if each is None else [each])
            for position, (name, each) in enumerate(zip(names, row, strict=True))
            if name in going[position:]
        )
