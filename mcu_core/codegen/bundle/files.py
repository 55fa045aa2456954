"""Writes the files of a bundle, and the layout that describes them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np

from mcu_core.codegen.bundle.layers import LayerWriter
from mcu_core.codegen.bundle.parts import Parts, condition_of, guarded
from mcu_core.codegen.c_text import braces, c_type, comment, identifiers, indent
from mcu_core.codegen.layout import Buffer, BundleLayout, Layer, Placement
from mcu_core.codegen.plan.planner import Plan
from mcu_core.codegen.plan.schedule import BlockPart, Call
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.model.memory_format import TensorSpec
from mcu_core.stages.kernels import KernelContext


def write_bundle(
    graph: Graph,
    plan: Plan,
    name: str,
    context: KernelContext,
    requires: Sequence[str],
    header_text: str = "",
) -> Artifact:
    writer = LayerWriter(plan, context)
    statements: list[str] = []
    layers: list[Layer] = []
    for step, need in zip(plan.schedule.steps, plan.schedule.needs, strict=True):
        for call in step.calls:
            earlier = sum(writer.constant_bytes.values())
            statements += ["", *writer.layer(len(layers), call)]
            added = sum(writer.constant_bytes.values()) - earlier
            layers.append(_layer(call, plan, min(need, plan.arena_bytes), added))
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

    body = "\n".join(indent(statements))
    files = _render(
        writer.parts,
        name=name,
        NAME=name.upper(),
        target=context.target.name,
        layout=layout,
        streaming=graph.streaming,
        sides={
            "input": boundary(graph.input_specs, plan.schedule.inputs),
            "output": boundary(graph.output_specs, plan.schedule.outputs),
        },
        header_text=header_text,
        body=body,
        used=identifiers(body),
        reset="\n".join(indent(reset)),
    )
    encoded = {f"c/{path}": text.encode() for path, text in sorted(files.items())}
    return Artifact("c", encoded, graph.input_specs, graph.output_specs, layout.as_details())


def _layer(call: Call, plan: Plan, arena_bytes: int, constant_bytes: int) -> Layer:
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
    choice = call.choice
    return Layer(
        name=call.name,
        operator=call.operator,
        kernel=choice.preferred.name if choice else "copy" if call.before else "alias",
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


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _render(parts: Parts, **fields: Any) -> dict[str, str]:
    name = fields["name"]

    def fill(template: str, **more: Any) -> str:
        return _templates().get_template(f"{template}.j2").render(**fields, **more)

    files = {
        f"{name}.h": fill("model.h"),
        f"{name}.c": fill(
            "model.c",
            includes=guarded(parts.includes.items()),
            declarations=guarded(parts.declarations.items(), "\n\n"),
        ),
        f"{name}_config.h": fill("config.h", libraries=parts.libraries),
    }
    constants = parts.constants.values()
    declared = guarded((f"extern {each.declaration};", each.guards) for each in constants)
    files[f"{name}_constants.h"] = fill("constants.h", declarations=declared)
    definitions = []
    for each in constants:
        aligned = f"{name.upper()}_ALIGNED({each.alignment}) " if each.alignment else ""
        if each.section:
            aligned += f'{name.upper()}_SECTION("{each.section}") '
        definitions.append((f"{aligned}{each.declaration} = {each.initializer()};", each.guards))
    files[f"{name}_constants.c"] = fill(
        "constants.c",
        definitions=guarded(definitions, "\n\n"),
        has_sections=any(each.section for each in constants),
    )

    for path, (text, guards) in parts.sources.items():
        if path in files or "/" in path or not path.endswith((".c", ".h", ".S")):
            raise ValueError(f"a kernel's source cannot be named '{path}'")
        condition = condition_of(guards)
        wrapped = {"text": text.strip("\n"), "condition": condition, "suffix": path[-2:]}
        files[path] = fill("guarded", **wrapped) if condition else text

    listed = {kind: sorted(p for p in files if p.endswith(f".{kind}")) for kind in "cS"}
    files["CMakeLists.txt"] = fill("CMakeLists.txt", **listed)
    files["zephyr/CMakeLists.txt"] = fill("zephyr.cmake", **listed)
    files["zephyr/module.yml"] = fill("module.yml")
    return files
