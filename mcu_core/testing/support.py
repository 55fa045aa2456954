"""The operator support table. `python -m mcu_core.testing.support PAGE` updates a Markdown page.

It is read from the cases and the backends' expected failures. Those are strict, so a passing
conformance run proves every cell.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from mcu_core.stages.registry import registry
from mcu_core.testing.cases import CASES
from mcu_core.testing.matrix import PLACEMENT, Check, Selection

_MARK = "<!-- generated from here on -->\n"


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    cells = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _reasons(case: str, backend: str, target: str) -> list[str]:
    steps = registry().backends[backend].simulators
    faults = {step: Check(case, backend, target, step).known_fault for step in steps}
    reasons = [f"Fails on `{step}`: {reason}" for step, reason in faults.items() if reason]
    unsupported = Check(case, backend, target, PLACEMENT).unsupported
    return [unsupported, *reasons] if unsupported else reasons


def support_table() -> str:
    targets = defaultdict(list)
    for backend, target in sorted(Selection().combinations()):
        targets[backend].append(target)
    features = defaultdict(list)
    for case in CASES.values():
        features[case.feature].append(case.name)

    def cell(names: Sequence[str], backend: str) -> str:
        sound = [sum(not _reasons(n, backend, t) for n in names) for t in targets[backend]]
        if min(sound) == len(names):
            return "yes"
        counts = " to ".join(map(str, sorted({min(sound), max(sound)})))
        return f"{counts} of {len(names)}" if max(sound) else "no"

    rows = [
        (feature, len(names), *(cell(names, backend) for backend in targets))
        for feature, names in features.items()
    ]
    text = _table(["Feature", "Cases", *(f"`{backend}`" for backend in targets)], rows)
    for backend, cores in targets.items():
        exceptions = defaultdict(list)
        for name in CASES:
            affected = defaultdict(list)
            for target in cores:
                for reason in _reasons(name, backend, target):
                    affected[reason].append(registry().targets[target].instruction_set)
            for reason, sets in affected.items():
                where = "all" if len(sets) == len(cores) else ", ".join(sets)
                exceptions[reason, where].append(f"`{name}`")
        if exceptions:
            listed = ((why, where, ", ".join(names)) for (why, where), names in exceptions.items())
            text += f"\n### Exceptions on `{backend}`\n\n"
            text += _table(["Reason", "Instruction sets", "Cases"], listed)
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help=f"all that follows {_MARK.strip()} is replaced")
    page = parser.parse_args().page
    head = page.read_text("utf-8").partition(_MARK)[0] if page.exists() else ""
    page.write_text(head + _MARK + support_table(), "utf-8")
