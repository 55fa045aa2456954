"""A "c" artifact as the firmware sees it."""

from dataclasses import replace
from importlib.resources import files

from mcu_core.base.errors import SimulationError
from mcu_core.codegen.layout import BundleLayout
from mcu_core.ir import Tensor, storage
from mcu_core.model.artifacts import Artifact
from mcu_core.model.build_data import BuildData
from mcu_core.model.targets import Target
from mcu_core.stages.registry import registry
from mcu_simulators.firmware.npu import AttachedNpu

_FUNCTIONS = ("init", "input", "output", "invoke")


def harness_files(*names: str) -> dict[str, bytes]:
    """The named sources of this package, with the headers that they share."""
    package = files(__package__)
    return {name: package.joinpath(name).read_bytes() for name in ("board.h", "harness.h", *names)}


def graph_tensors(build: BuildData) -> list[Tensor]:
    """The tensors that a trace may name."""
    graph = build.artifact(storage.KIND)
    return storage.load_graph(graph).tensors() if graph else []


def core_of(build: BuildData) -> Target:
    """The processor that runs the C bundle: the target itself, or an NPU's host core."""
    artifact = build.artifact("c")
    if artifact is None or "npu" not in artifact.details:
        return build.target
    core = registry().targets[artifact.details["npu"]["host_core"]]
    if chip := build.target.chip:
        return replace(core, properties=core.in_chip(chip).properties)
    return core


def why_no_bundle(build: BuildData) -> str | None:
    if build.artifact("c") is not None:
        return None
    causes = [x.details["why_no_c"] for x in build.artifacts if x.details.get("why_no_c")]
    return "".join(["it has no C bundle", *(f", because {cause}" for cause in causes[:1])])


class Bundle:
    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.layout = BundleLayout.of(artifact)
        self.npu = AttachedNpu(artifact.details.get("npu", {}))
        self.harness_sources = ("harness.c", "npu_driver.c") if self.npu.system else ("harness.c",)
        self.functions = [f"{self.layout.name}_{function}" for function in _FUNCTIONS]

    def binding_files(self) -> dict[str, bytes]:
        """`binding.c`, which sizes memory by the bundle's public header as a user's code would."""
        name, artifact = self.layout.name, self.artifact
        header = next((h for h in (f"c/{name}.h", "c/model.h") if h in artifact.files), None)
        if header is None:
            raise SimulationError(f"The C bundle has no header c/{name}.h. Compile it again.")
        macro = name.upper()
        sizes = [f"{macro}_INPUT{index}_BYTES" for index in range(len(artifact.inputs))]
        sizes += [f"{macro}_OUTPUT{index}_BYTES" for index in range(len(artifact.outputs))]
        binding = f"""\
#include "harness.h"
#include "{header}"

static uint8_t arena[{macro}_ARENA_BYTES + 2 * GUARD_BYTES] __attribute__((aligned(16)));
static uint8_t state[{macro}_STATE_BYTES + 2 * GUARD_BYTES] __attribute__((aligned(16)));
static const uint32_t sizes[] = {{{", ".join([*sizes, "0"])}}};

const struct binding harness_binding = {{
    {{arena, {macro}_ARENA_BYTES}}, {{state, {macro}_STATE_BYTES}},
    {macro}_INPUT_COUNT, {macro}_OUTPUT_COUNT, sizes,
    {", ".join(self.functions)},
}};
"""
        return {**artifact.files, **harness_files(), "binding.c": binding.encode()}

    def describe_layer(self, index: int) -> str:
        if index >= len(self.layout.layers):
            return "after the last layer"
        layer = self.layout.layers[index]
        modules = "".join(f", module {module}" for module in layer.modules[-1:] if module)
        return f"in layer '{layer.name}' ({layer.operator}, kernel {layer.kernel}{modules})"
