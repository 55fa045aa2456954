"""Compiles and links sources held in memory, through the cache."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mcu_core.base.errors import MissingToolError, SimulationError
from mcu_simulators.firmware.cache import cached, digest

_SOURCE_SUFFIXES = (".c", ".S", ".s")
_INCLUDE = re.compile(rb'(?:include|incbin)\s*["<]([^">\n]+)[">]')
_MESSAGE_LINES = 20


@dataclass(frozen=True)
class Compiler:
    """`stamp` stands for files outside the sources that the result depends on."""

    command: str
    flags: tuple[str, ...]
    stamp: str = ""

    def with_flags(self, *flags: str) -> "Compiler":
        return Compiler(self.command, (*self.flags, *flags), self.stamp)

    def compile(self, files: Mapping[str, bytes]) -> list[bytes]:
        """An object for each source among the files. Every folder is searched for headers."""
        sources = sorted(name for name in files if name.endswith(_SOURCE_SUFFIXES))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(lambda source: self.compile_one(source, files), sources))

    def compile_one(self, source: str, files: Mapping[str, bytes]) -> bytes:
        needed = _with_includes(source, files)
        folders = sorted({f"-I{PurePosixPath(name).parent}" for name in needed})
        sections = ("-ffunction-sections", "-fdata-sections")
        arguments = [*sections, *folders, "-c", f"./{source}"]
        return self._run(f"compile {source}", arguments, needed)

    def link(
        self, objects: Sequence[bytes], arguments: Sequence[str], script: bytes | None = None
    ) -> bytes:
        files = {f"{index}.o": data for index, data in enumerate(objects)}
        arguments = [*files, *arguments]
        if script is not None:
            files["board.ld"] = script
            arguments += ["-T", "board.ld"]
        return self._run("link the firmware", arguments, files)

    def _run(self, job: str, arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
        program = shutil.which(self.command)
        if program is None:
            raise MissingToolError(f"The compiler {self.command} is not on PATH. Install it.")
        command = [str(Path(program).absolute()), *self.flags, *arguments, "-o", "result"]

        def make() -> bytes:
            with tempfile.TemporaryDirectory(prefix="mcuflow-") as folder:
                for name, data in files.items():
                    _write_inside(Path(folder), name, data)
                done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
                if done.returncode:
                    lines = done.stderr.decode(errors="replace").splitlines()[:_MESSAGE_LINES]
                    raise SimulationError("\n".join([f"{self.command} could not {job}:", *lines]))
                return Path(folder, "result").read_bytes()

        contents = (part for name in sorted(files) for part in (name, files[name]))
        return cached(digest([file_stamp(Path(program)), self.stamp, *command, *contents]), make)


def file_stamp(path: Path) -> str:
    """Changes whenever the file is replaced."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"


def _write_inside(folder: Path, name: str, data: bytes) -> None:
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise SimulationError(f"The build names a file outside itself: {name}. Compile it again.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _with_includes(source: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A source and the files that it may include. The compiler sees no others."""
    found, waiting = {}, [source]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found[name] = files[name]
            wanted = {os.fsdecode(path).split("/")[-1] for path in _INCLUDE.findall(files[name])}
            waiting += [other for other in files if other.split("/")[-1] in wanted]
    return found
