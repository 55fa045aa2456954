"""Top-k and non-maximum suppression."""

from mcu_core.codegen.c_text import block, c_type
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir.ops.ranking import WHOLE_OVERLAP, NonMaxSuppression, TopK
from mcu_core.stages.kernels import KernelContext


def top_k(op: TopK, context: KernelContext) -> Code:
    """A heap sort within the output, so it needs no scratch and at most N log K steps.

    The heap holds the best K indices so far, with the worst of them at its root. One loop builds
    it, offers it the other indices, and takes it apart: each step ends by sifting one index down.
    """
    outer, length, inner = op.input.shape
    count, worse = op.output.shape[1], "<" if op.largest else ">"
    step = "" if inner == 1 else f" * {inner}"

    def heap(place: str) -> str:
        return f"heap[{place}{step}]"

    def is_worse(first: str, second: str) -> str:
        left, right = f"values[{first}{step}]", f"values[{second}{step}]"
        return f"{left} {worse} {right}\n    || ({left} == {right} && {first} > {second})"

    sift = [
        f"int32_t lower = {heap('child')};",
        *block(
            "if (child + 1 < size)",
            [
                f"const int32_t sibling = {heap('(child + 1)')};",
                *block(f"if ({is_worse('sibling', 'lower')})", ["lower = sibling;", "++child;"]),
            ],
        ),
        *block(f"if ({is_worse('index', 'lower')})", ["break;"]),
        f"{heap('place')} = lower;",
        "place = child;",
    ]
    offer = block(f"if (values[{heap('0')}{step}] {worse} values[turn{step}])", ["index = turn;"])
    turn = [
        f"int32_t index, place = 0, size = {count};",
        *block(f"if (turn < {count})", [f"index = place = {count - 1} - turn;"]),
        *block(f"else if (turn < {length})", [*offer, *block("else", ["continue;"])]),
        *block(
            "else",
            [
                f"size = {length + count - 1} - turn;",
                f"index = {heap('size')};",
                f"{heap('size')} = {heap('0')};",
            ],
        ),
        *block("for (int32_t child; (child = 2 * place + 1) < size;)", sift),
        f"{heap('place')} = index;",
    ]
    row = [
        f"const {c_type(op.input.dtype)} *const values = input0 + o * {length * inner} + i;",
        f"int32_t *const heap = output0 + o * {count * inner} + i;",
        *block(f"for (int32_t turn = 0; turn < {length + count - 1}; ++turn)", turn),
    ]
    rows = block(f"for (int32_t i = 0; i < {inner}; ++i)", row)
    return Code(block(f"for (int32_t o = 0; o < {outer}; ++o)", rows), own_function=True)


def _corners(name: str, index: str) -> list[str]:
    """Declares the low and the high end of a box along both axes."""
    lines = []
    for axis, letter in enumerate("xy"):
        first, second = (f"boxes[4 * {index} + {axis + corner}]" for corner in (0, 2))
        lines += [
            f"const int32_t {name}{letter}1 = {first} < {second} ? {first} : {second};",
            f"const int32_t {name}{letter}2 = {first} + {second} - {name}{letter}1;",
        ]
    return lines


def _area(name: str) -> str:
    return f"(int64_t)({name}x2 - {name}x1) * ({name}y2 - {name}y1)"


def non_max_suppression(op: NonMaxSuppression, context: KernelContext) -> Code:
    """One pass over the boxes for each box that is kept. `scratch` marks those still waiting."""
    boxes, scores = op.inputs
    (batch, classes, length), count = scores.shape, op.output.shape[2]
    overlaps = [
        *_corners("", "i"),
        "const int32_t wide = (x2 < best_x2 ? x2 : best_x2) - (x1 > best_x1 ? x1 : best_x1);",
        "const int32_t high = (y2 < best_y2 ? y2 : best_y2) - (y1 > best_y1 ? y1 : best_y1);",
        *block(
            "if (wide > 0 && high > 0)",
            [
                "const int64_t shared = (int64_t)wide * high;",
                f"const int64_t either = best_area + {_area('')} - shared;",
                f"waiting[i] = shared * {WHOLE_OVERLAP} <= either * {op.iou_threshold};",
            ],
        ),
    ]

    def each_box(body: list[str]) -> list[str]:
        return block(f"for (int32_t i = 0; i < {length}; ++i)", body)

    is_better = "waiting[i] && (best < 0 || scores[i] > scores[best])"
    keep_one = [
        "int32_t best = -1;",
        *each_box(block(f"if ({is_better})", ["best = i;"])),
        *block("if (best < 0)", ["break;"]),
        "kept[found] = best;",
        "waiting[best] = 0;",
        *_corners("best_", "best"),
        f"const int64_t best_area = {_area('best_')};",
        *each_box(block("if (waiting[i])", overlaps)),
    ]
    one_class = [
        f"const {c_type(boxes.dtype)} *const boxes = input0 + row / {classes} * {4 * length};",
        f"const {c_type(scores.dtype)} *const scores = input1 + row * {length};",
        f"int32_t *const kept = output0 + row * {count};",
        "uint8_t *const waiting = scratch;",
        f"const int32_t lowest = {op.lowest_score};",
        "int32_t found = 0;",
        *each_box(["waiting[i] = scores[i] >= lowest;"]),
        *block(f"for (; found < {count}; ++found)", keep_one),
        *block(f"for (; found < {count}; ++found)", ["kept[found] = -1;"]),
    ]
    lines = block(f"for (int32_t row = 0; row < {batch * classes}; ++row)", one_class)
    return Code(lines, scratch_bytes=length, own_function=True)
