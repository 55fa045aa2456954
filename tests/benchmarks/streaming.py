"""What `stream` saves: instructions for each call and RAM, beside the build on whole windows.

It fails unless every call gives the windowed build's bytes, and each model reaches its aim.
"""

import argparse
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import mcu_core as mcu
from tests.benchmarks import comparison
from tests.benchmarks.comparison import ratio
from tests.support import mlperf
from tests.support.onnx_models import shared_file

# The least gain in instructions. A model that has an aim must also take less RAM.
_AIMS = {"ds_cnn_unpadded": 14}
_CALLS_AFTER_WARMUP = 4


@dataclass(frozen=True)
class Case:
    model: Any
    stream: mcu.Stream
    calibration: list[Any] | None = None

    def compile(self, target, stream=None):
        example = self.calibration[0] if self.calibration else None
        return mcu.compile(self.model, example, target, self.calibration, stream=stream)


def ds_cnn():
    return Case(mlperf.model("ds_cnn"), mcu.Stream(2, 2), mlperf.calibration("ds_cnn"))


def ds_cnn_unpadded():
    """The same weights on 50 frames, with padding only along the features."""
    import torch

    model = mlperf.model("ds_cnn")
    for layer in model.modules():
        if isinstance(layer, torch.nn.ZeroPad2d):
            layer.padding = (*layer.padding[:2], 0, 0)
        elif isinstance(layer, torch.nn.Conv2d):
            layer.padding = (0, layer.padding[1])
    windows = [torch.cat([x, x[:, :, -1:]], 2) for x in mlperf.calibration("ds_cnn")]
    return Case(model, mcu.Stream(2, 2), windows)


def streaming_wake_word():
    return Case(shared_file("corpus/mlperf_sww_int8.tflite"), mcu.Stream(1, 1))


CASES = {case.__name__: case for case in (ds_cnn_unpadded, streaming_wake_word, ds_cnn)}


def gives_the_same_bytes(windowed, streamed, stream):
    """On noise, for the first whole window and a few more."""
    (spec,), hop = windowed.inputs, stream.hop
    shape, window = list(spec.shape), spec.shape[stream.axis]
    shape[stream.axis] = frames = (-(-window // hop) + _CALLS_AFTER_WARMUP) * hop
    signal = np.random.default_rng(0).integers(-128, 128, shape).astype(np.int8)
    if windowed.signature.inputs[0].dtype != "int8":
        signal = (signal.astype(np.float32) - spec.zero_point) * np.float32(spec.scale)
    with windowed.runner("qemu") as whole, streamed.runner("qemu") as hops:
        for end in range(hop, frames + 1, hop):
            found = hops.run(signal.take(range(end - hop, end), stream.axis))
            if end >= window:
                expected = whole.run(signal.take(range(end - window, end), stream.axis))
                if not np.array_equal(found, expected):
                    return False
    return True


def measure(name, target, arguments):
    """A row of the table, and what is wrong with it."""
    case = CASES[name]()
    builds = case.compile(target), case.compile(target, case.stream)
    whole, hop = (build.profile("qemu", {"cycles": False}) for build in builds)
    if arguments.layers:
        comparison.print_layers(f"{name} on {target}", hop)
    gain = ratio(whole.instructions, hop.instructions)
    faults = [] if gives_the_same_bytes(*builds, case.stream) else ["its bytes differ"]
    if name in _AIMS:
        faults += [f"it gains less than {_AIMS[name]} times"] * (gain < _AIMS[name])
        faults += ["it takes no less RAM"] * (hop.ram_bytes >= whole.ram_bytes)
    row = [name, case.stream.hop, whole.instructions, hop.instructions, gain]
    row += [whole.ram_bytes, hop.ram_bytes, whole.flash_bytes, hop.flash_bytes]
    return row, [f"{name} on {target}: {fault}." for fault in faults]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--target", nargs="+", choices=comparison.CORES, default=comparison.CORES[:2]
    )
    parser.add_argument("--layers", action="store_true", help="also print every streamed layer")
    arguments, faults = parser.parse_args(), []
    headings = ["model", "hop", "instructions a window", "a call", "gain"]
    headings += ["RAM", "streamed", "flash", "streamed"]
    for target in arguments.target:
        results = [measure(name, target, arguments) for name in arguments.model]
        comparison.print_table(target, headings, [row for row, _ in results])
        faults += [fault for _, found in results for fault in found]
    return "\n".join(faults) or None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (mcu.McuError, pytest.skip.Exception) as error:
        sys.exit(str(error))
