"""Runs Vela, Arm's compiler from TOSA to an NPU command stream."""

from __future__ import annotations

import configparser
import csv
import importlib.resources
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mcu_core import ir
from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.upstream_logs import is_verbose
from mcu_core.model.targets import Target
from mcu_ethos_u.blob import Placement, pack_blob
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.options import EthosUOptions
from mcu_ethos_u.targets import accelerator
from mcu_ethos_u.tosa import to_tosa

_SECONDS = 900
_PROBLEM = re.compile(r"error|exception|assert|unsupported|not supported|fail", re.IGNORECASE)
_EXCEPTION = re.compile(r"^[\w.]+Error: ")


@dataclass(frozen=True)
class LayerEstimate:
    tensor: str  # the TOSA tensor that the layer writes, perhaps with a suffix of Vela's
    operator: str
    macs: int
    cycles: int
    sram_bytes: int


@dataclass(frozen=True)
class VelaResult:
    commands: bytes = field(repr=False)  # the payload for Arm's driver
    weights: bytes = field(repr=False)
    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    cycles: int
    clock_mhz: float
    scratch_bytes: int
    fast_scratch_bytes: int  # a separate cache, in the memory modes that have one
    sram_bytes: int
    layers: tuple[LayerEstimate, ...]

    @property
    def blob(self) -> bytes:
        return pack_blob(self.commands, self.weights, self.scratch_bytes, self.inputs, self.outputs)


class Area(NamedTuple):
    """Where one kind of data lies: behind port 0 or 1 of the NPU, in a memory that Vela names."""

    port: int
    memory: str


@dataclass(frozen=True)
class Vela:
    """Vela set up for one NPU and system. `config` is the text of its .ini file."""

    accelerator: str
    system_config: str
    memory_mode: str
    optimize: str
    config: str = field(repr=False)
    scratch_limit: int | None = None
    fastest_mhz: float = math.inf  # an NPU is clocked no faster than its chip

    @classmethod
    def configure(cls, target: Target, options: EthosUOptions) -> Vela:
        text, sections = _read_config(options.vela_config)
        # A chip keeps its constants in flash, and has no DRAM.
        defaults = target.properties | ({"memory_mode": "Shared_Sram"} if target.chip else {})

        def choose(name: str, prefix: str, given: str | None) -> str:
            known = [part.removeprefix(prefix) for part in sections if part.startswith(prefix)]
            default = known[0] if len(known) == 1 else str(defaults.get(name, ""))
            if not known:
                raise McuError(f"{options.vela_config} has no [{prefix}NAME] section. Add one.")
            if given is None and default not in known:
                raise McuError(f"Set the ethos-u option {name} to one of: {', '.join(known)}.")
            if given is not None and given not in known:
                raise McuError(unknown_name(name, given, known))
            return given or default

        return cls(
            accelerator(target),
            choose("system_config", "System_Config.", options.system_config),
            choose("memory_mode", "Memory_Mode.", options.memory_mode),
            "Size" if options.optimize == "size" else "Performance",
            text,
            fastest_mhz=target.chip.clock_mhz if target.chip else math.inf,
        )

    @property
    def is_u85(self) -> bool:
        return self.accelerator.startswith("ethos-u85")

    @property
    def areas(self) -> tuple[Area, ...]:
        """Those of the constants, the arena and the cache."""
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(self.config)

        def setting(section: str, key: str, default: str) -> str:
            for _ in parser.sections():
                if parser.has_option(section, key):
                    return parser.get(section, key)
                section = parser.get(section, "inherit", fallback="")
            return default

        mode, system = f"Memory_Mode.{self.memory_mode}", f"System_Config.{self.system_config}"
        ports = (setting(mode, f"{x}_mem_area", "Axi0") for x in ("const", "arena", "cache"))
        return tuple(Area(int(x == "Axi1"), setting(system, f"{x}_port", "Sram")) for x in ports)

    @property
    def has_constants_in_sram(self) -> bool:
        return self.areas[0].memory == "Sram"

    @property
    def flags(self) -> list[str]:
        return [
            f"--accelerator-config={self.accelerator}",
            f"--system-config={self.system_config}",
            f"--memory-mode={self.memory_mode}",
            f"--optimise={self.optimize}",
            "--output-format=raw",
            *([f"--arena-cache-size={self.scratch_limit}"] if self.scratch_limit else []),
        ]

    def compile(self, tosa: bytes) -> VelaResult:
        """Vela prints from C++ and may abort, so it gets a process and a folder of its own."""
        with tempfile.TemporaryDirectory(prefix="mcuflow-vela-") as name:
            folder = Path(name)
            (folder / "graph.tosa").write_bytes(tosa)
            (folder / "system.ini").write_text(self.config, encoding="utf-8")
            command = [sys.executable, "-m", "ethosu.vela", "graph.tosa", *self.flags]
            command += ["--config=./system.ini", "--output-dir=.", "--verbose-performance"]
            try:
                done = subprocess.run(
                    command,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    timeout=_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise McuError(
                    f"Vela did not finish in {_SECONDS} seconds. Try a smaller model."
                ) from None
            log = done.stdout.decode(errors="replace")
            if is_verbose():
                sys.stderr.write(log)
            if done.returncode == 0 and (folder / "graph_vela.npz").exists():
                return _read_results(folder)
        raise RefusalError(f"Vela refuses it: {_reason(log, done.returncode)}")

    def check_settings(self) -> None:
        """Tells a fault in the settings from one in the model, by a graph that cannot have any."""
        x, y = ir.Tensor("x", (4, 4)), ir.Tensor("y", (4, 4))
        op = ir.Transpose(name="turn", inputs=(x,), outputs=(y,), permutation=(1, 0))
        try:
            self.compile(to_tosa([op], [x], [y], self.is_u85).data)
        except RefusalError as refusal:
            raise McuError(
                f"{self.system_config} with {self.memory_mode} does not work on "
                f"{self.accelerator}. {refusal}. Change system_config, memory_mode or vela_config."
            ) from None


def _read_config(path: str | None) -> tuple[str, list[str]]:
    arms = importlib.resources.files("ethosu.vela").joinpath("..", "config_files", "Arm")
    parser = configparser.ConfigParser()
    try:
        source = arms.joinpath("vela.ini") if path is None else Path(path).expanduser()
        text = source.read_text(encoding="utf-8-sig")
        parser.read_string(text)
    except (OSError, UnicodeError, configparser.Error) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise McuError(
            f"Cannot read the Vela file {path}: {cause.rstrip('.')}. Set vela_config to an .ini "
            "file with System_Config and Memory_Mode sections."
        ) from None
    return text, parser.sections()


def _reason(log: str, status: int) -> str:
    """The lines of Vela's log that name a problem, without its traceback."""
    lines = [line for line in log.splitlines() if not line.startswith(("  File ", "    "))]
    first = next((index for index, line in enumerate(lines) if _PROBLEM.search(line)), len(lines))
    plain = (_EXCEPTION.sub("", " ".join(line.split())).strip('":') for line in lines[first:])
    problems = dict.fromkeys(line for line in plain if line and not line.startswith("Traceback"))
    return "; ".join(list(problems)[:3]).rstrip(".") or f"it stopped with status {status}"


def _read_results(folder: Path) -> VelaResult:
    def rows(path: Path) -> list[dict[str, str]]:
        return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))

    (summary,) = rows(next(folder.glob("graph_summary_*.csv")))
    with np.load(folder / "graph_vela.npz") as raw:

        def placements(side: str) -> tuple[Placement, ...]:
            columns = [raw[f"{side}_{key}"].tolist() for key in Placement._fields]
            return tuple(Placement(*entry) for entry in zip(*columns, strict=True))

        inputs, outputs = placements("input"), placements("output")
        commands, weights = raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()
        scratch, fast_scratch = int(raw["scratch_size"]), int(raw["scratch_fast_size"])
    layers = tuple(
        LayerEstimate(
            row["Name"],
            row["NNG Operator"],
            *(int(row[key]) for key in ("MAC Count", "Op Cycles", "Staging Usage")),
        )
        for row in rows(folder / "graph_per-layer.csv")
    )
    return VelaResult(
        commands=commands,
        weights=weights,
        inputs=inputs,
        outputs=outputs,
        cycles=round(float(summary["cycles_total"])),
        clock_mhz=float(summary["core_clock"]) / 1e6,
        scratch_bytes=scratch,
        fast_scratch_bytes=fast_scratch,
        sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
        layers=layers,
    )
