"""The MLPerf Tiny models on emulated cores, beside TFLite Micro with CMSIS-NN.

With MCU_CMSIS_NN set, also beside the `cmsis-nn` backend, which runs the same integer graph.
With --files, the models are the official int8 files, found anywhere under that folder.
"""

import json
import sys
from pathlib import Path

import pytest

import mcu_core as mcu
from tests.benchmarks import comparison
from tests.benchmarks.comparison import ratio
from tests.support import mlperf

_FIGURES = ("instructions", "ram_bytes", "flash_bytes")
# As in mlcommons/tiny, and as in the corpus under MCU_DATA.
_OFFICIAL_NAMES = {
    "ds_cnn": ("kws_ref_model.tflite", "mlperf_kws_int8.tflite"),
    "resnet8": ("pretrainedResnet_quant.tflite", "mlperf_ic_int8.tflite"),
    "mobilenet": ("vww_96_int8.tflite", "mlperf_vww_int8.tflite"),
    "autoencoder": ("ad01_int8.tflite", "mlperf_ad_int8.tflite"),
}


def lower(name):
    import torch

    samples = mlperf.calibration(name)
    example = samples[0]
    if example.dim() == 4:
        example = example.contiguous(memory_format=torch.channels_last)
    return mcu.Pipeline(mlperf.model(name), (example,), calibration=samples).lowered


def official_file(name, folder):
    found = [path for each in _OFFICIAL_NAMES[name] for path in sorted(folder.rglob(each))]
    if not found:
        sys.exit(f"{folder} has no {_OFFICIAL_NAMES[name][0]}. Give a checkout of mlcommons/tiny.")
    return found[0]


def recorded_peers():
    return json.loads((mlperf.folder() / "tflm_cmsis_nn.json").read_text())


def beside_peer(ours, peer):
    instructions, ram, flash = (peer.get(figure) for figure in _FIGURES)
    return [
        *(ours.instructions, instructions, ratio(instructions, ours.instructions)),
        *(ours.ram_bytes, ram, ratio(ours.ram_bytes, ram)),
        *(ours.flash_bytes, flash, ratio(ours.flash_bytes, flash)),
        ours.estimated_cycles,
    ]


def beside_library(ours, theirs):
    return [
        *(theirs.instructions, ratio(theirs.instructions, ours.instructions)),
        *(theirs.estimated_cycles, ratio(theirs.estimated_cycles, ours.estimated_cycles)),
        *(theirs.ram_bytes, theirs.flash_bytes),
    ]


def main():
    parser = comparison.parser(__doc__, mlperf.NAMES)
    parser.add_argument("--files", type=Path, help="a folder that holds the official .tflite files")
    arguments = parser.parse_args()
    try:
        peers = recorded_peers()
    except pytest.skip.Exception as reason:
        if not arguments.files:
            sys.exit(f"{reason}, or give the official files with `make bench FILES=folder`")
        peers = {}
    if arguments.files:
        paths = {name: official_file(name, arguments.files) for name in arguments.model}
        graphs = {name: mcu.Pipeline(path).lowered for name, path in paths.items()}
    else:
        graphs = {n: comparison.integer_graph(n, lower, arguments.graphs) for n in arguments.model}
    for target in arguments.target:
        with_peer, with_library = [], []
        for name, graph in graphs.items():
            ours = comparison.profile(graph, target, arguments)
            with_peer.append([name, *beside_peer(ours, peers.get(f"{name}/{target}", {}))])
            if arguments.layers:
                comparison.print_layers(f"{name} on {target}", ours)
            if comparison.has_cmsis_nn():
                theirs = comparison.profile(graph, target, arguments, "cmsis-nn")
                with_library.append([name, *beside_library(ours, theirs)])
        headings = ["model", "instructions", "peer", "peer / ours", "RAM", "peer", "ours / peer"]
        headings += ["flash", "peer", "ours / peer", "est. cycles"]
        title = f"{target}, beside TFLite Micro with CMSIS-NN" if peers else target
        comparison.print_table(title, headings, with_peer, means=bool(peers))
        if with_library:
            headings = ["model", "instructions", "over ours", "est. cycles", "over ours"]
            title = f"{target}, the cmsis-nn backend"
            comparison.print_table(title, [*headings, "RAM", "flash"], with_library, means=True)
    if not comparison.has_cmsis_nn():
        print("Set MCU_CMSIS_NN to a built CMSIS-NN to measure the cmsis-nn backend too.")


if __name__ == "__main__":
    try:
        main()
    except mcu.McuError as error:
        sys.exit(str(error))
