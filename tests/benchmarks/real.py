"""Pretrained models on real sound and pictures: each task's score, and what its build costs."""

import argparse
import sys
import time

import pytest

from tests.benchmarks import comparison
from tests.support import real


def measure(name, target, simulator, options):
    task = real.task(name)
    start = time.process_time()
    build = real.compile_task(task, target, **options)
    seconds = time.process_time() - start
    profile = build.profile("qemu", {"cycles": False})
    score = real.score(task, build, simulator)
    print(f"{name}: {score:.4g}", file=sys.stderr)
    return [
        *(name, f"{score:.4g}", str(real.AIMS[name])),
        len(build.findings.get("Widened to int16", ())),
        *(profile.instructions, profile.ram_bytes, profile.flash_bytes, f"{seconds:.0f}"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", nargs="+", choices=real.AIMS, default=real.AIMS)
    parser.add_argument("--target", default="cortex-m55", help="a core or an NPU")
    parser.add_argument("--simulator", default="host", help="where the test samples run")
    parser.add_argument("--activations", choices=("auto", "int8", "int16"), default="auto")
    arguments = parser.parse_args()
    options = {"activations": arguments.activations}
    try:
        rows = [measure(x, arguments.target, arguments.simulator, options) for x in arguments.task]
    except pytest.skip.Exception as missing:
        sys.exit(str(missing))
    headings = ["task", "score", "aim", "int16 tensors", "instructions", "RAM", "flash"]
    comparison.print_table(arguments.target, [*headings, "compile (CPU s)"], rows)


if __name__ == "__main__":
    main()
