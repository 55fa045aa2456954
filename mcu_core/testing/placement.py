"""Whether a model really runs where its backend says: in integers, on the accelerator."""

import re
from collections.abc import Iterator

from mcu_core.codegen.layout import BundleLayout
from mcu_core.compiler.pipeline import Pipeline
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.stages.kernels import KernelContext

_COMMENT = re.compile(rb"/\*.*?\*/|//[^\n]*", re.DOTALL)
_FLOAT = re.compile(rb"\b(?:float|double|float\d+_t|_Float\d+)\b|<math\.h>")


def undeclared_float(pipeline: Pipeline) -> Iterator[str]:
    """Signs of float arithmetic that `build.fallbacks` does not own up to."""
    build = pipeline.build
    # Leaving the integers is right once for each output.
    allowed = len(build.outputs) + len(pipeline.prepared.states)
    counts = pipeline.lowered.operator_counts()
    leaving = sum(count for name, count in counts.items() if "dequantize" in name)
    if leaving > allowed and not build.fallbacks:
        yield f"the lowered program dequantizes {leaving} tensors, for {allowed} outputs"
    for artifact in pipeline.artifacts:
        if not artifact.fallbacks:
            yield from _float_in(artifact, allowed)


def _float_in(artifact: Artifact, allowed: int) -> Iterator[str]:
    if artifact.kind == "c":
        for name, data in artifact.files.items():
            if name.endswith("_convert.h"):  # optional helpers, which the model never calls
                continue
            if name.endswith((".c", ".h")) and _FLOAT.search(_COMMENT.sub(b"", data)):
                yield f"{name} computes in float"
    layers = artifact.details.get("layers", ())
    leaving = sum("dequantize" in layer.get("operator", "") for layer in layers)
    if leaving > allowed:
        yield f"the {artifact.kind} artifact dequantizes {leaving} tensors, for {allowed} outputs"


def unused_kernels(pipeline: Pipeline) -> str | None:
    """Notices a C bundle that multiplies only in portable C, though a library offered more."""
    bundle, graph, context = pipeline.build.artifact("c"), pipeline.lowered, pipeline.context
    if bundle is None or not isinstance(graph, Graph):
        return None
    layout = BundleLayout.of(bundle)
    # A backend that calls an outside library has chosen that one instead.
    if pipeline.backend.name != context.target.default_backend:
        return None
    if any(layer.library != "portable" for layer in layout.layers):
        return None
    for library in context.kernel_libraries:
        for op in graph.ops:
            if op.macs and library.select(op, KernelContext(context.target)):
                return f"every layer is portable C, though {library.name} offers '{op.name}'"
    return None
