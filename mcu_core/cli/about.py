"""`mcu list` and `mcu doctor`."""

import platform
from importlib import metadata
from typing import Any

import typer

from mcu_core.cli import output
from mcu_core.cli.arguments import Json, Verbose

_PACKAGES = ("mcuflow", "torch", "torchao", "executorch", "tosa-tools", "ethos-u-vela", "numpy")


def list_plugins(as_json: Json = False, verbose: Verbose = False) -> None:
    """List the targets, backends, passes and other plugins, with their options."""
    from mcu_core.base.options import NoOptions, describe_options
    from mcu_core.compiler.integer_backend import IntegerBackend
    from mcu_core.stages.context import CompileOptions
    from mcu_core.stages.registry import KINDS, registry

    known = registry()
    targets: list[dict[str, Any]] = [
        {
            "name": target.name,
            "description": target.description,
            "instruction_set": target.instruction_set,
            "default_backend": target.default_backend,
            "backends": [name for name, b in known.backends.items() if b.supports(target)],
            "chip": target.chip,
        }
        for target in map(known.targets.__getitem__, (*known.targets, *known.chips))
    ]
    plugins: dict[str, list[dict[str, Any]]] = {
        kind: [
            {
                "name": name,
                "description": item.description or getattr(item, "note", ""),
                "options": describe_options(getattr(item, "Options", NoOptions)),
            }
            for name, item in getattr(known, kind).items()
        ]
        for kind in KINDS[2:]
    }
    shared = [each.name for each in known.passes.by_priority()]
    for listed, backend in zip(plugins["backends"], known.backends.values(), strict=True):
        listed["options"] += describe_options(CompileOptions)
        if isinstance(backend, IntegerBackend):
            listed["passes"] = [*shared, *(each.name for each in backend.graph_passes)]
    if as_json:
        output.print_json({"targets": targets, **plugins, "failed_plugins": known.failures})
        return
    rows = (
        (t["name"], ", ".join(t["backends"]), t["description"]) for t in targets if not t["chip"]
    )
    output.table(("name", "backends", "description"), rows, "Targets")
    chips = (
        (
            x.name,
            x.npu or x.core,
            x.clock_mhz,
            x.rams[0].kilobytes,
            x.flash.kilobytes,
            x.description,
        )
        for x in known.chips.values()
    )
    output.table(("name", "core", "MHz", "RAM (KB)", "flash (KB)", ""), chips, "Chips")
    operators = ", ".join(sorted(item["name"] for item in plugins.pop("operators")))
    for kind, items in plugins.items():
        lines = []
        for item in items:
            lines.append((item["name"], item["description"]))
            if "passes" in item:
                lines.append(("  passes, in order", ", ".join(item["passes"])))
            for option in item["options"]:
                choices = (
                    f" ({', '.join(map(str, option['choices']))})" if option["choices"] else ""
                )
                lines.append((f"  {option['name']}={option['default']}", option["help"] + choices))
        output.table(
            ("name and options", "description"), lines, kind.replace("_", " ").capitalize()
        )
    output.facts([("Integer operators", operators)])


def doctor(as_json: Json = False, verbose: Verbose = False) -> None:
    """Check packages, compilers and emulators, and say how to get what is missing."""
    from mcu_core.base.systems import install_lines
    from mcu_core.stages.registry import registry
    from mcu_core.stages.simulation import Tool

    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    known = registry()
    tools = [Tool("python", platform.python_version(), "")]
    tools += [Tool(name, version(name), "Install mcuflow again.") for name in _PACKAGES]
    tools += [tool for simulator in known.simulators.values() for tool in simulator.tools()]
    tools += [Tool(f"plugin {name}", None, why) for name, why in known.failures.items()]
    tools = list({tool.name: tool for tool in tools}.values())
    parts = (part for x in known.targets.values() for part in (x.toolchain, x.board) if part)
    install = install_lines(list(dict.fromkeys(name for part in parts for name in part.packages)))
    ready = all(tool.found or tool.optional for tool in tools)
    if as_json:
        output.print_json({"ready": ready, "tools": tools, "install": install})
    else:
        rows = (
            (t.name, "found" if t.found else "optional, not found" if t.optional else "MISSING",
             t.found or t.fix)
            for t in tools
        )  # fmt: skip
        output.table(("tool", "status", ""), rows)
        output.table(("system", "command"), install.items(), "To install the compiler and QEMU")
        output.verdict(ready, "everything needed is here" if ready else "something is missing")
    raise typer.Exit(0 if ready else 2)
