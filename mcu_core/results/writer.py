"""Saves results as they are made."""

import os
import tempfile
from contextlib import ExitStack
from typing import IO, Self

from mcu_core.base.errors import DataError
from mcu_core.base.paths import given_path
from mcu_core.results import polygraphy_format as polygraphy
from mcu_core.results.runs import Location, RunResults
from mcu_core.storage import atomic


class ResultWriter:
    """Takes one iteration at a time, in a `with` block.

    A folder (an existing one, a path that ends in a slash, or one without a suffix) gets a file
    for each iteration at once. A file is replaced only when the block ends well.
    """

    def __init__(self, path: Location) -> None:
        self._path = given_path(path, DataError)
        self._is_folder = self._path.is_dir() or (
            not self._path.exists()
            and (os.fspath(path).endswith(("/", os.sep)) or not self._path.suffix)
        )
        self._count = 0
        self._spools: list[tuple[str, IO[bytes]]] = []
        self._stack = ExitStack()
        if self._is_folder and any(self._path.glob("*.json")):
            raise DataError(f"{path} already holds results. Name a new or empty folder.")
        if self._path.is_file() and self._path.stat().st_size:
            try:
                polygraphy.runner_names(lambda: self._path.open("rb"), str(path))
            except DataError:
                message = f"{path} exists and does not hold run results. Choose another name."
                raise DataError(message) from None

    def __enter__(self) -> Self:
        if self._is_folder:
            atomic.remove_abandoned_drafts(self._path)
        else:
            self._file = self._stack.enter_context(atomic.replacing(self._path))
        return self

    def append(self, results: RunResults) -> None:
        """Every call brings the same runners, in the same order."""
        if self._is_folder:
            file = self._path / f"{self._count:010d}.json"
            with atomic.replacing(file, exclusive=True) as opened:
                results.write(opened)
        else:
            if not self._spools:
                self._spools = [(name, self._spool()) for name, _ in results]
            for (_, spool), iterations in zip(self._spools, results.values(), strict=True):
                spool.writelines(polygraphy.encode_iteration(each) + b"\n" for each in iterations)
        self._count += 1

    def _spool(self) -> IO[bytes]:
        return self._stack.enter_context(tempfile.TemporaryFile())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        with self._stack:
            if error is not None:
                raise error
            if not self._is_folder:
                for _, spool in self._spools:
                    spool.seek(0)
                lines = ((name, map(bytes.rstrip, spool)) for name, spool in self._spools)
                polygraphy.write(self._file, lines)
