"""Writes the files of a bundle, and the layout that describes them."""

import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from mcu_core.codegen.bundle.extras import (
    conversions,
    golden_run,
    in_code_section,
    slow_path_causes,
)
from mcu_core.codegen.bundle.layers import LayerWriter
from mcu_core.codegen.bundle.packaging import build_files
from mcu_core.codegen.bundle.parts import Constant, Parts, condition_of, guarded, guarded_pieces
from mcu_core.codegen.bundle.rendering import render
from mcu_core.codegen.c_text import braces, c_type, comment, identifiers, indent
from mcu_core.codegen.layout import Buffer, BundleLayout, Layer, Placement
from mcu_core.codegen.options import CodegenOptions
from mcu_core.codegen.plan.planner import Plan
from mcu_core.codegen.plan.schedule import BlockPart, Call
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.model.memory_format import TensorSpec
from mcu_core.stages.context import Context
from mcu_core.stages.kernels import KernelContext


def write_bundle(
    graph: Graph,
    plan: Plan,
    context: Context,
    kernels: KernelContext,
    requires: Sequence[str],
    header_text: str = "",
) -> Artifact:
    writer, name = LayerWriter(plan, kernels), context.name
    options: CodegenOptions = context.options
    statements: list[str] = []
    layers: list[Layer] = []
    for step, need in zip(plan.schedule.steps, plan.schedule.needs, strict=True):
        for call in step.calls:
            earlier = sum(writer.constant_bytes.values())
            statements += ["", *writer.layer(len(layers), call)]
            added = sum(writer.constant_bytes.values()) - earlier
            layers.append(_layer(call, writer, min(need, plan.arena_bytes), added))
    reset = writer.reset()
    layout = BundleLayout(
        name=name,
        arena_bytes=plan.arena_bytes,
        state_bytes=plan.state_bytes,
        constant_bytes=sum(writer.constant_bytes.values()),
        layers=tuple(layers),
        buffers=_buffers(plan),
        requires=tuple(requires),
        branches=tuple(writer.branches.values()),
    )

    def boundary(specs: Sequence[TensorSpec], views: Sequence[BlockPart]) -> list[dict[str, Any]]:
        offsets = (plan.offsets[view.block] + view.offset for view in views)
        return [_tensor_fields(spec, at) for spec, at in zip(specs, offsets, strict=True)]

    body, libraries = "\n".join(indent(statements)), writer.parts.libraries
    sides = {
        "input": boundary(graph.input_specs, plan.schedule.inputs),
        "output": boundary(graph.output_specs, plan.schedule.outputs),
    }
    sources = _sources(
        writer.parts,
        name,
        options.stage_weights,
        layout=layout,
        sides=sides,
        body=body,
        used=identifiers(body),
        reset="\n".join(indent(reset)),
        causes={macro: slow_path_causes(name, x, context.target) for macro, x in libraries.items()},
    )
    layout = replace(layout, identity=_identity(sources))
    files: dict[str, str] = {}
    files[f"{name}.h"] = render(
        "model.h",
        name,
        target=comment(context.chip.name if context.chip else context.target.name)[3:-3],
        layout=layout,
        streaming=graph.streaming,
        sides=sides,
        header_text=header_text,
        self_test=options.self_test,
    )
    scaled = {"input": conversions(graph.input_specs), "output": conversions(graph.output_specs)}
    files[f"{name}_convert.h"] = render("convert.h", name, scaled=scaled)
    if options.self_test:
        golden = golden_run(graph, context.samples)
        files[f"{name}_self_test.c"] = render("self_test.c", name, golden=golden)
    files |= build_files(layout, [*sources, *files], libraries.values())
    sources |= {path: text.encode() for path, text in files.items()}
    encoded = {f"c/{path}": sources[path] for path in sorted(sources)}
    return Artifact("c", encoded, graph.input_specs, graph.output_specs, layout.as_details())


def _identity(files: Mapping[str, bytes]) -> int:
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(files[path])
    return int.from_bytes(digest.digest()[:8])


def _layer(call: Call, writer: LayerWriter, arena_bytes: int, constant_bytes: int) -> Layer:
    plan = writer.plan
    outputs = tuple(
        Placement(
            tensor,
            view.block.region,
            plan.offsets[view.block] + view.offset,
            view.nbytes,
            call.start,
        )
        for tensor, view in zip(call.results, call.outputs, strict=True)
        if view.block.region != "constant"
    )
    choice = call.choice or (writer.choice_for(call.before[0]) if call.before else None)
    return Layer(
        name=call.name,
        operator=call.operator,
        kernel=choice.preferred.name if choice else "alias",
        library=choice.library.name if choice and choice.library else "portable",
        modules=call.op.origin.modules if call.op else (),
        macs=call.op.macs if call.op else 0,
        outputs=outputs,
        arena_bytes=arena_bytes,
        constant_bytes=constant_bytes,
    )


def _buffers(plan: Plan) -> tuple[Buffer, ...]:
    steps = plan.schedule.steps
    starts = np.cumsum([0, *(len(step.calls) for step in steps)]).tolist()
    return tuple(
        Buffer(
            block.name,
            plan.offsets[block],
            block.nbytes,
            first=starts[max(first, 0)],
            last=max(starts[min(last + 1, len(steps))] - 1, 0),
        )
        for block, (first, last) in plan.schedule.lifetimes.items()
    )


def _tensor_fields(spec: TensorSpec, offset: int) -> dict[str, Any]:
    scale = np.float32(1.0 if spec.scale is None else spec.scale)
    return {
        "comment": comment(f"{spec.name}: {spec.dtype} in the model."),
        "offset": offset,
        "macros": {
            "BYTES": spec.nbytes,
            "TYPE": c_type(spec.storage),
            "SCALE": f"{scale!s}f",
            "ZERO_POINT": spec.zero_point,
            "RANK": max(len(spec.shape), 1),
            "SHAPE": braces(spec.shape or (1,)),
            "DIM_ORDER": braces(spec.dim_order or (0,)),
        },
    }


def _sources(parts: Parts, name: str, stages_weights: bool, **fields: Any) -> dict[str, bytes]:
    """Every source but the public header."""

    def fill(template: str, **more: Any) -> str:
        return render(template, name, libraries=parts.libraries, **fields, **more)

    model = fill(
        "model.c",
        includes=guarded(parts.includes.items()),
        declarations=guarded(parts.declarations.items(), "\n\n"),
        stages_weights=stages_weights,
    )
    files = {f"{name}.c": in_code_section(".c", model, name), f"{name}_config.h": fill("config.h")}
    constants = parts.constants.values()
    declared = guarded((f"extern {each.declaration};", each.guards) for each in constants)
    files[f"{name}_constants.h"] = fill("constants.h", declarations=declared)
    has_sections = any(each.section for each in constants)
    head = fill("constants.c", has_sections=has_sections)
    large = {f"{name}_constants.c": _with_definitions(head, constants, name, stages_weights)}
    for path, (text, guards) in parts.sources.items():
        if (
            path in (*files, *large, f"{name}.h")
            or "/" in path
            or not path.endswith((".c", ".h", ".S"))
        ):
            raise ValueError(f"a kernel's source cannot be named '{path}'")
        condition = condition_of(guards) or ("" if path.endswith(".h") else "1")
        wrapped = {"text": in_code_section(path, text, name).strip("\n"), "suffix": path[-2:]}
        files[path] = fill("guarded", condition=condition, **wrapped) if condition else text
    return {path: text.encode() for path, text in files.items()} | large


def _with_definitions(
    head: str, constants: Iterable[Constant], name: str, stages_weights: bool
) -> bytes:
    """Written piece by piece, since the text takes several bytes for every weight."""
    definitions = ((_definition(each, name, stages_weights), each.guards) for each in constants)
    text = io.BytesIO()
    for piece in chain([head, "\n"], guarded_pieces(definitions, "\n\n"), "\n"):
        text.write(piece.encode())
    return text.getvalue()


def _definition(constant: Constant, name: str, stages_weights: bool) -> Iterator[str]:
    placed = f"{name.upper()}_ALIGNED({constant.alignment}) " if constant.alignment else ""
    if constant.section:
        placed += f'{name.upper()}_SECTION("{constant.section}") '
    elif constant.is_staged or not stages_weights:
        placed += f"{name.upper()}_IN_WEIGHTS "
    yield f"{placed}{constant.declaration} = "
    yield from constant.initializer_pieces()
    yield ";"
