"""How much of each real model runs as portable C, for lack of a tuned kernel.

It takes the files of the corpus and the pretrained tasks under MCU_DATA, and fails if a layer in
portable C has over a tenth of its model's instructions.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import pytest

import mcu_core as mcu
from mcu_core.codegen.layout import BundleLayout
from mcu_core.compiler.pipeline import build_graph
from tests.benchmarks import comparison
from tests.support import real
from tests.support.onnx_models import shared_file

_MOST_SHARE = 0.1
# The denoiser is a file of the corpus, and quiet_voice is the same build as voice.
_TASKS = [name for name in real.AIMS if name != "quiet_voice"]
_ARGUMENTS = {"silero_vad_16k": {"state": {"state": "stateN"}, "constants": {"sr": 16000}}}


def corpus_files():
    paths = sorted(shared_file("corpus/README.md").parent.iterdir())
    models = [path for path in paths if path.suffix in (".tflite", ".onnx")]
    return {path.stem: path for path in models if path.stem != "gtcrn_stream"}


def lower(name):
    if name in _TASKS:
        task = real.task(name)
        samples = task.calibration
        return mcu.Pipeline(task.model, samples[0], calibration=samples, state=task.state).lowered
    if name == "blazeface":
        pixels = np.random.default_rng(0).uniform(-1, 1, (4, 1, 3, 128, 128)).astype(np.float32)
        return mcu.Pipeline(shared_file("real/blazeface.onnx"), calibration=list(pixels)).lowered
    path = corpus_files()[name]
    # An integer file ignores these. In the others, any further input is state or a constant.
    samples = list(np.load(path.with_suffix(".expected.npz"))["in0"])
    return mcu.Pipeline(path, calibration=samples, **_ARGUMENTS.get(name, {})).lowered


def measure(name, graph, target, arguments):
    """A row of the table, and the share of the costliest layer in portable C."""
    build = build_graph(graph, target, options={"optimize": arguments.optimize})
    profile = build.profile("qemu", {"cycles": False})
    if arguments.layers:
        comparison.print_layers(f"{name} on {target}", profile)
    planned = BundleLayout.of(build.artifact("c")).layers
    # A layer that runs in bands appears once for each.
    portable = Counter()
    for layer, measured in zip(planned, profile.layers, strict=True):
        if layer.library == "portable" and layer.kernel != "alias":
            portable[layer.name, layer.operator] += measured.instructions / profile.instructions
    (_, operator), share = max(portable.items(), key=lambda item: item[1], default=(("", ""), 0))
    row = [name, profile.instructions, profile.ram_bytes, profile.flash_bytes]
    return [*row, f"{portable.total():.1%}", operator, f"{share:.1%}"], share


def main():
    parser = comparison.parser(__doc__, [*corpus_files(), *_TASKS, "blazeface"])
    parser.set_defaults(target=comparison.CORES[:2])
    arguments, faults = parser.parse_args(), []
    # The corpus has few samples, which changes the scales but not the kernels.
    warnings.simplefilter("ignore", mcu.McuWarning)
    graphs = {n: comparison.integer_graph(n, lower, arguments.graphs) for n in arguments.model}
    headings = ["model", "instructions", "RAM", "flash", "portable", "its worst layer", "share"]
    for target in arguments.target:
        results = [measure(name, graph, target, arguments) for name, graph in graphs.items()]
        comparison.print_table(target, headings, [row for row, _ in results])
        faults += [f"{row[0]} on {target}" for row, share in results if share > _MOST_SHARE]
    return f"Over a tenth in one portable layer: {', '.join(faults)}." if faults else None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (mcu.McuError, pytest.skip.Exception) as error:
        sys.exit(str(error))
