"""A build made straight from C statements, for testing kernels and simulators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mcu_core.codegen.layout import BundleLayout, Layer
from mcu_core.model.artifacts import Artifact
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.signature import Signature, Structure
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build


@dataclass(frozen=True)
class Statements:
    """One layer. Its `code` sees `arena` and `state` as `uint8_t *`."""

    name: str
    code: str
    operator: str = "statements"
    kernel: str = "inline"


def raw_build(
    target: Target,
    layers: Sequence[Statements],
    arena_bytes: int,
    *,
    state_bytes: int = 0,
    declarations: str = "",
    sources: Mapping[str, str] | None = None,
    requires: Sequence[str] = (),
    output_start: int = 0,
) -> Build:
    """The one input and output are both the whole arena, or its parts around `output_start`."""
    output = range(output_start, arena_bytes)
    input_bytes = output.start or arena_bytes
    header = f"""\
#define MODEL_ARENA_BYTES {arena_bytes}
#define MODEL_STATE_BYTES {state_bytes}
#define MODEL_INPUT_COUNT 1
#define MODEL_OUTPUT_COUNT 1
#define MODEL_INPUT0_BYTES {input_bytes}
#define MODEL_OUTPUT0_BYTES {len(output)}
void model_init(void *state);
void *model_input(void *arena, int index);
void *model_output(void *arena, int index);
int model_invoke(void *arena, void *state);
"""
    functions = "".join(
        f"static int layer{index}(uint8_t *arena, uint8_t *state)\n"
        f"{{\n(void)arena, (void)state;\n{layer.code}\nreturn 0;\n}}\n"
        for index, layer in enumerate(layers)
    )
    calls = "".join(
        f"if ((status = layer{index}(arena, state))) return status;\nTRACE({index});\n"
        for index in range(len(layers))
    )
    source = f"""\
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include "model.h"
#ifdef MCUFLOW_TRACE
void mcuflow_trace(int layer);
#define TRACE(layer) mcuflow_trace(layer)
#else
#define TRACE(layer)
#endif
{declarations}
{functions}
void model_init(void *state) {{ if (MODEL_STATE_BYTES) memset(state, 0, MODEL_STATE_BYTES); }}
void *model_input(void *arena, int index) {{ (void)index; return arena; }}
void *model_output(void *arena, int index) {{ (void)index; return (char *)arena + {output.start}; }}
int model_invoke(void *arena, void *state)
{{
int status = 0;
{calls}return status;
}}
"""
    texts = {**(sources or {}), "model.h": header, "model.c": source}
    inputs, outputs = (
        (TensorSpec(name, (size,), "uint8", (0,), "uint8"),)
        for name, size in (("before", input_bytes), ("after", len(output)))
    )
    described = tuple(Layer(x.name, x.operator, x.kernel, "", (), 0, (), 0, 0) for x in layers)
    layout = BundleLayout("model", arena_bytes, state_bytes, 0, described, (), tuple(requires))
    files = {f"c/{name}": text.encode() for name, text in texts.items()}
    tensor = Structure("tensor")
    return Build(
        name="model",
        backend="",
        target=target,
        options={},
        signature=Signature(inputs, outputs, Structure("tuple", (tensor,)), tensor),
        artifacts=(Artifact("c", files, inputs, outputs, layout.as_details()),),
        simulators=("qemu",),
    )
