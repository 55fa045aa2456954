"""Arguments that several commands take."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mcu_core.base.errors import McuError
from mcu_core.base.upstream_logs import VERBOSE
from mcu_core.model.stream import Stream

if TYPE_CHECKING:
    from mcu_core.data.dataset import Dataset
    from mcu_core.runtime.build import Build

DATA = "a .npy, a .npz, a CSV table, a WAV file, or a folder of arrays, images or sounds"


def _set_verbose(verbose: bool) -> bool:
    if verbose:
        os.environ[VERBOSE] = "1"
    return verbose


Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", callback=_set_verbose, help="Show upstream's warnings."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a summary.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A build's folder.")]
Options = Annotated[
    list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="See `mcu list`.")
]
SimulatorName = Annotated[
    str | None, typer.Option("--simulator", help="By default, the first that can run here.")
]
Inputs = Annotated[Path, typer.Option(metavar="DATA", help=f"Samples: {DATA}.")]
Data = Annotated[Path | None, typer.Option(metavar="DATA", help=f"Samples: {DATA}.")]
Preprocess = Annotated[
    str | None,
    typer.Option(help="For images and sound: unit, raw or imagenet. By default, the build's own."),
]
Subset = Annotated[int | None, typer.Option(min=1, help="Use this many samples, chosen by --seed.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of --subset.")]
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, help="Simulator processes.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers share the samples."),
]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .tflite, .onnx or .pt2 file, or file.py:function.")
]
Calibration = Annotated[Path | None, typer.Option(metavar="DATA", help=f"Typical inputs: {DATA}.")]
ChannelsLast = Annotated[
    bool, typer.Option("--channels-last", help="Firmware supplies 4-D inputs as NHWC.")
]
State = Annotated[
    list[str] | None,
    typer.Option(metavar="IN=OUT", help="Keep an output as state, and feed it to this input."),
]
Constants = Annotated[
    list[str] | None, typer.Option(metavar="IN=VALUE", help="Fix an input of a file to a number.")
]
StreamText = Annotated[
    str | None, typer.Option(metavar="AXIS:HOP", help="Take HOP new frames a call, not a window.")
]


def key_values(pairs: Sequence[str] | None) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise McuError(f"The option '{pair}' has no value. Write it as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs or ())


def parse_numbers(pairs: Sequence[str] | None) -> dict[str, Any]:
    numbers = {}
    for name, text in key_values(pairs).items():
        try:
            numbers[name] = json.loads(text)
        except ValueError:
            raise McuError(f"The constant '{name}' must be a number, not '{text}'.") from None
    return numbers


def parse_stream(text: str | None) -> Stream | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"(-?\d+):(\d+)", text)):
        raise McuError(f"--stream must be AXIS:HOP, as in 2:4, not '{text}'.")
    return Stream(int(parts[1]), int(parts[2]))


def open_data(
    path: Path, build: Build, preprocess: str | None, subset: int | None = None, seed: int = 0
) -> Dataset:
    from mcu_core.data.recordings import samples_for

    dataset = samples_for(build, path, preprocess)
    if subset and build.stateful:
        raise McuError("A stateful model needs its samples in sequence. Leave out --subset.")
    return dataset.subset(subset, seed) if subset else dataset
