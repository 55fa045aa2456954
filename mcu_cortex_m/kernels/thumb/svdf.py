"""SVDF with the DSP extension: a linear layer into scratch, then one pass over the memory."""

from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Linear
from mcu_core.ir.ops.tflite_weighted import Svdf
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    for_each,
    load_of,
    loop,
    store_of,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.matrix_vector import matrix_vector_function
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel


def svdf(op: Svdf, style: Style) -> Kernel:
    (batch, depth), state = op.input.shape, op.inputs[1]
    newest = replace(state, shape=(1, state.shape[1]), zero_point=0, data=None)
    features = Linear(
        name=op.name,
        inputs=(replace(op.input, shape=(1, depth)),),
        outputs=(newest,),
        weights=op.feature_weights,
        bias=np.zeros(newest.size, np.int32),
        rescale=op.to_state,
        clamp=newest.limits,
    )
    project, stream, overread = matrix_vector_function(features, style)
    remember, weights = _remember(op, style)
    remembered, units = state.size // batch, op.output.size // batch
    calls = [
        project.call(f"input0 + sample * {depth}", "scratch", "stream"),
        remember.call(
            *(f"{name}1 + sample * {remembered}" for name in ("input", "output")),
            *("weights", "scratch", f"output0 + sample * {units}"),
        ),
    ]
    call = for_each("sample", batch, "{ " + " ".join(calls) + " }")
    constants = {"stream": stream, "weights": weights}
    return style.kernel(
        op.kind,
        [project, remember],
        call,
        constants,
        scratch_bytes=newest.nbytes,
        overread=overread,
    )


def _remember(op: Svdf, style: Style) -> tuple[Function, Array]:
    """Moves each filter's values down by one as it weighs them. Also returns its constants."""
    state, units = op.inputs[1], op.output.shape[1]
    item, (_, filters, length), kind = state.itemsize, state.shape, state.dtype
    by_unit = op.time_weights.reshape(units, -1).astype(np.int64)
    bias = op.bias - state.zero_point * by_unit.sum(axis=1)
    reach = int(
        (np.abs(op.bias.astype(np.int64)) + state.reach * np.abs(by_unit).sum(axis=1)).max()
    )
    requantizer = for_one_channel(op, (-reach, reach), 0, dsp=True)
    constants = np.hstack([as_words((bias + requantizer.start)[:, None]), as_words(by_unit, kind)])

    asm = Assembly(
        *(f"const {kind}_t *before", f"{kind}_t *after", "const int32_t *weights"),
        *(f"const {kind}_t *newest", f"{op.output.dtype}_t *output"),
    )
    cursors = before, after, weights = [Cursor(asm, x) for x in asm.arguments[:3]]
    newest, output = asm.arguments[3], asm.take("output")
    asm.load_argument(output, 4)

    def move(size: int) -> None:
        for cursor in cursors:
            cursor.move(size)

    def one_filter(total: str) -> None:
        with temporaries(asm, 4) as (value, weight, *evens):
            words, rest = divmod(length - 1, 4 // item)
            for _ in unrolled(asm, words, style.unroll(8), *cursors):
                asm(f"ldr {value}, {before.at(item)}")
                asm(f"ldr {weight}, {weights.at()}")
                asm(f"str {value}, {after.at()}")
                if item == 1:
                    for even, word in zip(evens, (value, weight), strict=True):
                        asm(f"sxtb16 {even}, {word}", f"sxtb16 {word}, {word}, ror #8")
                    asm(f"smlad {total}, {evens[0]}, {evens[1]}, {total}")
                asm(f"smlad {total}, {value}, {weight}, {total}")
                move(4)
            for index in range(rest + 1):
                if index < rest:
                    asm(f"{load_of(state)} {value}, {before.at(item)}")
                else:
                    asm(f"{load_of(state)} {value}, [{newest}], #{item}")
                    asm.advance(value, state.zero_point)
                    asm(*[f"sxt{'bh'[item - 1]} {value}, {value}"] * bool(state.zero_point))
                asm(f"{load_of(state)} {weight}, {weights.at()}")
                asm(f"{store_of(state)} {value}, {after.at()}")
                asm(f"mla {total}, {value}, {weight}, {total}")
                move(item)

    with loop(asm, units, *cursors, spill=True), temporaries(asm, 1) as (total,):
        asm(f"ldr {total}, {weights.at()}")
        weights.move(4)
        with loop(asm, filters // units, *cursors):
            one_filter(total)
        weights.move(-by_unit.shape[1] * item % 4)
        values = requantizer.words()[0]
        with temporaries(asm, len(values) + 1) as (*words, spare):
            for register, value in zip(words, values, strict=True):
                asm.constant(register, int(value))
            requantizer.emit(asm, total, words, spare)
        asm(f"{store_of(op.output)} {total}, [{output}], #{op.output.itemsize}")
    summary = f"The memory of an SVDF, {filters} filters of {length} values."
    return style.finish(asm, op.kind, summary), constants.ravel()
