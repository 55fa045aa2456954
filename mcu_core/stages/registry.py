"""Everything that plugins contribute, by name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, TypeVar

import pluggy

from mcu_core.base.errors import McuError, unknown_name, warn
from mcu_core.ir.storage import allow_in_graphs
from mcu_core.model.chips import Chip, read_chip
from mcu_core.model.targets import Target
from mcu_core.stages import hooks
from mcu_core.stages.backend import Backend
from mcu_core.stages.evaluator import Evaluator
from mcu_core.stages.importer import Importer
from mcu_core.stages.kernels import KernelLibrary
from mcu_core.stages.operator import Lowering, Operator
from mcu_core.stages.passes import Pass
from mcu_core.stages.quantizer import Quantizer
from mcu_core.stages.simulation import Simulator
from mcu_core.stages.timing import TimingModel

T = TypeVar("T")

# Each is a catalogue of the registry, and has a hook named `mcu_<kind>`.
KINDS = (
    *("targets", "chips", "backends", "importers", "quantizers", "passes", "operators"),
    *("kernel_libraries", "simulators", "timing_models", "evaluators"),
)


class Catalogue(Mapping[str, T], Generic[T]):
    """Plugin objects of one kind. Looking up an unknown name raises an McuError."""

    def __init__(self, kind: str, base: type[Any], failures: Mapping[str, str]) -> None:
        self.kind = kind
        self.base = base
        self._failures = failures
        self._items: dict[str, T] = {}
        self._owners: dict[str, str] = {}

    def add(self, item: Any, plugin: str) -> None:
        if item.name in self._items:
            raise McuError(
                f"The plugins '{self._owners[item.name]}' and '{plugin}' both provide the "
                f"{self.kind} '{item.name}'. Uninstall or rename one of them."
            )
        self._items[item.name], self._owners[item.name] = item, plugin

    def __getitem__(self, name: str) -> T:
        if name in self._items:
            return self._items[name]
        raise self.unknown(name, self._items)

    def unknown(self, name: str, known: Iterable[str]) -> McuError:
        failed = [
            f" The plugin '{key}' failed to load: {why}" for key, why in self._failures.items()
        ]
        return McuError(unknown_name(self.kind, name, known) + "".join(failed))

    def by_priority(self) -> list[T]:
        """Highest first, and by name among equals."""
        items: list[Any] = list(self._items.values())
        return sorted(items, key=lambda item: (-item.priority, item.name))

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def get(self, name: str, default: Any = None) -> Any:
        return self._items.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class Targets(Catalogue[Target]):
    """Lists the cores and NPUs. A chip's name, or the path of its TOML file, finds a target too."""

    def __init__(self, chips: Catalogue[Chip], failures: Mapping[str, str]) -> None:
        super().__init__("target", Target, failures)
        self._chips = chips

    def __getitem__(self, name: str | os.PathLike[str]) -> Target:
        name = os.fspath(name) if isinstance(name, os.PathLike) else name
        if name in self._items:
            return self._items[name]
        if str(name).lower().endswith(".toml"):
            chip = read_chip(Path(name))
        elif (chip := self._chips.get(str(name).lower())) is None:
            raise self.unknown(name, [*self._items, *self._chips])
        for part in filter(None, (chip.core, chip.npu)):
            if part not in self._items:
                raise McuError(f"In the chip '{chip.name}': {self.unknown(part, self._items)}")
        return self._items[chip.npu or chip.core].in_chip(chip)


class Registry:
    """`failures` says, by plugin name, why a plugin could not be loaded."""

    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        self.backends = Catalogue[Backend[Any]]("backend", Backend, self.failures)
        self.chips = Catalogue[Chip]("chip", Chip, self.failures)
        self.targets = Targets(self.chips, self.failures)
        self.kernel_libraries = Catalogue[KernelLibrary](
            "kernel library", KernelLibrary, self.failures
        )
        self.simulators = Catalogue[Simulator]("simulator", Simulator, self.failures)
        self.timing_models = Catalogue[TimingModel]("timing model", TimingModel, self.failures)
        self.evaluators = Catalogue[Evaluator]("evaluator", Evaluator, self.failures)
        self.importers = Catalogue[Importer]("importer", Importer, self.failures)
        self.quantizers = Catalogue[Quantizer]("quantizer", Quantizer, self.failures)
        self.operators = Catalogue[Operator]("operator", Operator, self.failures)
        self.passes = Catalogue[Pass]("pass", Pass, self.failures)
        self._lowerings: dict[str, Lowering] | None = None
        self._plugins: set[str] = set()

    def register(self, plugin: object, name: str) -> None:
        """Adds a module or object with hooks."""
        self.load(lambda: plugin, name)

    def load(self, loader: Callable[[], object], name: str) -> None:
        """Adds the plugin that `loader` returns, or records why that failed."""
        if name in self._plugins:
            raise McuError(f"Two plugins are named '{name}'. Uninstall or rename one of them.")
        self._plugins.add(name)
        try:
            contributions = self._contributions(loader())
        except (Exception, SystemExit) as error:  # A plugin may raise anything.
            self.failures[name] = f"{type(error).__name__}: {error}"
            message = f"The plugin '{name}' failed to load: {self.failures[name]}"
            warn(message)
            return
        for catalogue, item in contributions:
            catalogue.add(item, name)
        self._lowerings = None

    def _contributions(self, plugin: object) -> list[tuple[Catalogue[Any], Any]]:
        # A manager for each plugin, so that one that fails halfway leaves nothing behind.
        manager = pluggy.PluginManager(hooks.GROUP)
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        found = []
        for kind in KINDS:
            catalogue = getattr(self, kind)
            for items in getattr(manager.hook, f"mcu_{kind}")():
                for item in items:
                    if not isinstance(item, catalogue.base) or not getattr(item, "name", None):
                        expected = catalogue.base.__name__
                        raise TypeError(f"mcu_{kind} gave {item!r}, not a named {expected} object")
                    if isinstance(item, Operator):
                        allow_in_graphs(item.op)
                    found.append((catalogue, item))
        return found

    def backend_for(self, target: Target, name: str | None = None) -> Backend[Any]:
        backend = self.backends[name or target.default_backend]
        if not backend.supports(target):
            fitting = [other.name for other in self.backends.values() if other.supports(target)]
            raise McuError(
                f"The backend '{backend.name}' does not support {target.name}. "
                f"Use one of: {', '.join(fitting)}."
            )
        return backend

    def timing_model_for(self, target: Target) -> TimingModel | None:
        models = (self.timing_models[name] for name in sorted(self.timing_models))
        return next((each for each in models if each.supports(target)), None)

    def kernel_libraries_for(self, target: Target) -> tuple[KernelLibrary, ...]:
        return tuple(each for each in self.kernel_libraries.by_priority() if each.supports(target))

    def operators_by_name(self) -> list[Operator]:
        return [self.operators[name] for name in sorted(self.operators)]

    def lowerings(self) -> Mapping[str, Lowering]:
        """By the name of the torch operator. This imports torch."""
        if self._lowerings is None:
            found: dict[str, Lowering] = {}
            for operator in self.operators_by_name():
                for lowering in operator.lowerings():
                    if found.setdefault(lowering.name, lowering) is not lowering:
                        raise McuError(
                            f"'{operator.name}' and another operator both lower {lowering.name}. "
                            "Uninstall the plugin that provides one of them."
                        )
            self._lowerings = found
        return self._lowerings


@cache
def registry() -> Registry:
    """The registry of every installed plugin."""
    result = Registry()
    for entry_point in sorted(metadata.entry_points(group=hooks.GROUP), key=lambda e: e.name):
        result.load(entry_point.load, entry_point.name)
    return result
