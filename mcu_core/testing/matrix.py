"""Which checks make up a conformance run, and which of them a backend expects to fail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.options import parse_options
from mcu_core.compiler.integer_backend import IntegerBackend
from mcu_core.runtime.build import Build
from mcu_core.stages.registry import registry

# The two checks of a case that need no simulator.
STAGES, PLACEMENT = "stages", "placement"
KERNEL = "kernel."


@dataclass(frozen=True)
class Check:
    """`step` is "stages", "placement" or a simulator. `missing` says why it cannot run here."""

    case: str
    backend: str
    target: str
    step: str
    missing: str | None = None
    options: tuple[tuple[str, str], ...] = ()  # the simulator's

    def __str__(self) -> str:
        return f"{self.case}-{self.backend}-{self.target}-{self.step}"

    @property
    def unsupported(self) -> str | None:
        """Why the backend refuses this case or lists a fallback for it, if it says so."""
        return self._declared(with_step=False)

    @property
    def known_fault(self) -> str | None:
        """Why this step gives wrong results, if the backend says so."""
        return self._declared(with_step=True)

    def _declared(self, with_step: bool) -> str | None:
        for key, reason in registry().backends[self.backend].expected_failures.items():
            case, _, where = key.partition("@")
            target, _, step = where.partition("/")
            patterns = ((self.case, case), (self.target, target), (self.step, step))
            if bool(step) == with_step and all(fnmatchcase(x, p or "*") for x, p in patterns):
                return reason
        return None


@dataclass(frozen=True)
class Selection:
    """An empty filter selects everything, except that one target stands for each instruction set.

    `cases` are glob patterns, or parts of names.
    """

    backends: Sequence[str] = ()
    targets: Sequence[str] = ()
    simulators: Sequence[str] = ()
    cases: Sequence[str] = ()
    all_targets: bool = False
    options: tuple[tuple[str, str], ...] = ()  # for the simulators, which must then be named

    def combinations(self) -> list[tuple[str, str]]:
        """Pairs of backend and target. Raises McuError for a wrong name, without loading torch."""
        known = registry()
        for name in self.simulators:
            known.simulators[name]
        if self.options and not self.simulators:
            raise McuError("Options are for a simulator. Name it with --simulator.")
        targets = {name: known.targets[name] for name in self.targets or known.targets}
        pairs = []
        for name in dict.fromkeys(self.backends or known.backends):
            seen = set()
            for given, target in targets.items():
                if not known.backends[name].supports(target):
                    continue
                if self.targets or self.all_targets or target.instruction_set not in seen:
                    pairs.append((name, given))
                seen.add(target.instruction_set)
        if not pairs:
            raise McuError("No chosen backend supports a chosen target. See `mcu list`.")
        return pairs

    def checks(self) -> list[Check]:
        """Ordered by case, so that neighbours share a compile."""
        names = self.case_names()
        columns = [(*pair, self._simulators(*pair)) for pair in self.combinations()]
        columns = [column for column in columns if column[2] or not self.simulators]
        checks = [check for name in names for column in columns for check in _checks(name, *column)]
        if not checks:
            raise McuError("The chosen simulators run none of these cases. See `mcu list`.")
        return [replace(check, options=self.options) for check in checks]

    def case_names(self) -> list[str]:
        names = all_cases()
        chosen = set()
        for pattern in self.cases or ["*"]:
            exact = [name for name in names if fnmatchcase(name, pattern)]
            if not (found := exact or [name for name in names if pattern in name]):
                raise McuError(unknown_name("case", pattern, names).partition(" Choices:")[0])
            chosen.update(found)
        return [name for name in names if name in chosen]

    def _simulators(self, backend: str, target: str) -> dict[str, str | None]:
        """Those that fit, the backend's own first, each with what it misses on this machine."""
        known = registry()
        own = known.backends[backend].simulators
        names = [
            name for name in dict.fromkeys((*own, *known.simulators)) if name in known.simulators
        ]
        unnamed = [name for name in names if not known.simulators[name].is_hardware]
        names = [name for name in names if name in (self.simulators or unnamed)]
        build = _probe(backend, target)
        if build is None:
            return {name: None for name in names if name in own}
        fitting = (known.simulators[name] for name in names)
        return {
            each.name: each.missing(
                build, parse_options(each.Options, dict(self.options), each.name)
            )
            for each in fitting
            if not each.why_not(build)
        }


def all_cases() -> list[str]:
    from mcu_core.testing.cases import CASES
    from mcu_core.testing.kernels import KINDS

    return [*(KERNEL + kind for kind in KINDS), *CASES]


@cache
def _probe(backend: str, target: str) -> Build | None:
    """A small build, to ask simulators whether this backend's output is for them."""
    from mcu_core.testing.cases import CASES

    try:
        return CASES["operator.linear"].tester(target, backend).pipeline.build
    except Exception:  # The checks themselves will report it.
        return None


def _checks(
    name: str, backend: str, target: str, simulators: dict[str, str | None]
) -> Iterator[Check]:
    from mcu_core.testing.cases import CASES

    stages, core = registry().backends[backend], registry().targets[target]
    if name.startswith(KERNEL):
        # Kernel libraries belong to the target, and run on the simulator of its own backend.
        # An NPU has none: its host core is a target of its own.
        own = isinstance(stages, IntegerBackend) and core.default_backend == backend
        own &= not hasattr(stages.Options, "host_core")
        steps = [step for step in stages.simulators[:1] if own and step in simulators]
    elif CASES[name].scenario:
        steps = sorted(simulators, key=lambda step: simulators[step] is not None)[:1]
    else:
        steps = [STAGES, PLACEMENT, *simulators]
    return (Check(name, backend, target, step, simulators.get(step)) for step in steps)
