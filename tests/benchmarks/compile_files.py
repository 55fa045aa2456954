"""CPU seconds of `mcu compile` on MLPerf Tiny's integer files, start-up included.

Each is the median of three runs, on an otherwise idle machine. It fails at 3 seconds or more.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.benchmarks import comparison
from tests.benchmarks.mlperf import official_file
from tests.support import mlperf

_MOST_SECONDS = 3
_MCU = (sys.executable, "-c", "import sys; from mcu_core.cli import main; sys.exit(main())")


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(path, target):
    with tempfile.TemporaryDirectory() as folder:
        command = [*_MCU, "compile", path, "--target", target, "-o", Path(folder, "out")]
        start = children_seconds()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return children_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, help="a folder that holds the official .tflite files")
    folder = parser.parse_args().files or mlperf.folder().parent
    targets, rows = comparison.CORES[:2], []
    for name in mlperf.NAMES:
        path = official_file(name, folder)
        times = (statistics.median(seconds(path, core) for _ in range(3)) for core in targets)
        rows.append([name, *(round(each, 2) for each in times)])
    comparison.print_table("mcu compile, in CPU seconds", ["model", *targets], rows)
    slow = [name for name, *times in rows if max(times) >= _MOST_SECONDS]
    return f"{_MOST_SECONDS} seconds or more: {', '.join(slow)}." if slow else None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pytest.skip.Exception as missing:
        sys.exit(f"{missing}, or give the official files with FILES=folder")
