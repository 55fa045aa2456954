"""Writes the piece of a graph that a kernel got wrong as a test that runs on its own."""

import io

import numpy as np

from mcu_core import ir
from mcu_core.debug.integer_layers import FailingPiece
from mcu_core.ir.storage import graph_artifact
from mcu_core.runtime.build import Build

_TEST = '''"""A kernel's bytes differ from the reference's on these inputs. Run this with pytest."""

from pathlib import Path

import numpy as np

from mcu_core import Artifact
from mcu_core.ir.storage import KIND, load_graph
from mcu_core.pipeline import build_graph

HERE = Path(__file__).parent


def test_kernel_gives_the_bytes_of_the_reference():
    files = {{f"graphs/{{path.name}}": path.read_bytes() for path in (HERE / "graphs").iterdir()}}
    graph = load_graph(Artifact(KIND, files))
    build = build_graph(graph, {target!r}, {backend!r}, options={options!r})
    inputs = list(np.load(HERE / "inputs.npz").values())
    actual = build.run(*inputs, simulator={simulator!r}, options={simulator_options!r})
    np.testing.assert_equal(actual, build.run(*inputs, simulator="reference"))
'''


def reproducer_files(
    piece: FailingPiece, build: Build, simulator: str, simulator_options: dict[str, object]
) -> dict[str, bytes]:
    graph = ir.Graph.of(piece.ops, list(piece.inputs), piece.ops[-1].outputs)
    inputs = io.BytesIO()
    np.savez(inputs, *piece.inputs.values())
    test = _TEST.format(
        target=build.target.name,
        backend=build.backend,
        options=dict(build.options),
        simulator=simulator,
        simulator_options={key: str(value) for key, value in simulator_options.items()},
    )
    files = {"test_kernel.py": test.encode(), "inputs.npz": inputs.getvalue()}
    return files | dict(graph_artifact(graph).files)
