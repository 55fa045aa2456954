"""Operators that only move values."""

import numpy as np

from tests.support.tflite_cases.base import ALL, NARROW, case, moved


@case(ALL)
def reshape_by_computed_shape(f, kind):
    """What Keras writes for a batch that is marked as dynamic."""
    x = f.input([1, 4, 6], shapeSignature=[-1, 4, 6])
    shape = f.add("SHAPE", [x], f.tensor([3], "int32"), "Shape", outType=2)
    inputs = [shape, *map(f.integers, ([0], [1], [1]))]
    batch = f.add("STRIDED_SLICE", inputs, f.tensor([], "int32"), "StridedSlice", shrinkAxisMask=1)
    sizes = f.add("PACK", [batch, f.integers(24)], f.tensor([2], "int32"), "Pack", valuesCount=2)
    return f.add("RESHAPE", [x, sizes], f.like(x, [1, 24], shapeSignature=[-1, 24]))


@case(ALL)
def squeeze(f, kind):
    axes, result = f.pick(([], [3, 2]), ([0], [3, 1, 2]), ([-2], [1, 3, 2]))
    return moved(f, kind, [1, 3, 1, 2], result, table="Squeeze", squeezeDims=axes)


@case(ALL)
def expand_dims(f, kind):
    shape, axis = f.sizes(2), f.between(-3, 2)
    return moved(f, kind, shape, np.expand_dims(np.zeros(shape), axis).shape, axis)


@case(ALL)
def transpose(f, kind):
    shape = f.sizes(f.between(2, 5), 5)
    order = f.random.permutation(len(shape))
    return moved(f, kind, shape, np.array(shape)[order], order)


@case(ALL, "SLICE")
def plain_slice(f, kind):
    shape = f.sizes(f.between(1, 5))
    starts = [f.between(0, size - 1) for size in shape]
    counts = [f.between(1, size - start) for size, start in zip(shape, starts, strict=True)]
    sizes = np.where(np.add(starts, counts) == shape, f.pick(-1, counts), counts)
    return moved(f, kind, shape, counts, starts, sizes)


@case(ALL)
def strided_slice(f, kind):
    shape = f.sizes(f.between(1, 4), 7)
    entries, index, masks = [], [], {"beginMask": 0, "endMask": 0, "shrinkAxisMask": 0}
    for axis, size in enumerate(shape):
        step = f.pick(1, 1, 2, 3, -1, -2)
        low, high = sorted(f.between(0, size - 1) for _ in range(2))
        begin, end = (low, f.pick(high + 1, 99)) if step > 0 else (high, low - 1 - size)
        begin -= f.pick(0, size)
        mask = f.pick(None, None, *masks)
        step = 1 if mask == "shrinkAxisMask" else step
        entries.append((begin, end, step))
        whole = slice(
            None if mask == "beginMask" else begin, None if mask == "endMask" else end, step
        )
        index.append(begin if mask == "shrinkAxisMask" else whole)
        masks |= {mask: masks[mask] | 1 << axis} if mask else {}
    result = np.zeros(shape)[tuple(index)].shape
    return moved(f, kind, shape, result, *zip(*entries, strict=True), table="StridedSlice", **masks)


@case(ALL, "PAD", "PADV2")
@case(NARROW, "MIRROR_PAD")
def pad(f, kind):
    shape = np.array(f.sizes(f.between(1, 4))) + 2
    widths = f.random.integers(0, 3, (len(shape), 2))
    x = f.input(shape)
    fill = [f.like(x, [1], data=f.values([1]))] if kind == "PADV2" else []
    options = {"table": "MirrorPad", "mode": f.pick(0, 1)} if kind == "MIRROR_PAD" else {}
    return f.add(kind, [x, f.integers(widths), *fill], f.like(x, shape + widths.sum(1)), **options)


def _parts(f, even):
    """An axis, the shapes of some parts, and the shape of the whole."""
    shape = f.sizes(rank := f.between(1, 4))
    axis, count = f.between(-rank, rank - 1), f.between(2, 4)
    sizes = [shape[axis]] * count if even else f.sizes(count)
    *parts, whole = (
        [*shape[: axis % rank], n, *shape[axis % rank + 1 :]] for n in (*sizes, sum(sizes))
    )
    return axis, parts, whole


@case(ALL)
def concatenation(f, kind):
    axis, parts, whole = _parts(f, even=False)
    y = f.activation(whole)
    inputs = [f.feed(f.like(y, part)) for part in parts[1:]]
    constant = f.like(y, parts[0], data=f.values(parts[0]))
    return f.add(kind, [constant, *inputs], y, "Concatenation", axis=axis)


@case(ALL, "SPLIT", "SPLIT_V")
def split(f, kind):
    axis, parts, whole = _parts(f, even=kind == "SPLIT")
    x, sizes = f.input(whole), [part[axis] for part in parts]
    inputs = [f.integers(axis), x] if kind == "SPLIT" else [x, f.integers(sizes), f.integers(axis)]
    table = kind.title().replace("_", "")
    return f.add(kind, inputs, [f.like(x, part) for part in parts], table, numSplits=len(parts))


@case(ALL, "PACK", "UNPACK")
def pack(f, kind):
    whole = f.sizes(rank := f.between(1, 4), 4)
    axis, stack = f.between(-rank, rank - 1), f.activation(whole)
    parts = [f.like(stack, np.delete(whole, axis)) for _ in range(whole[axis])]
    if kind == "PACK":
        return f.add(kind, map(f.feed, parts), stack, "Pack", axis=axis, valuesCount=len(parts))
    return f.add(kind, [f.feed(stack)], parts, "Unpack", axis=axis, num=len(parts))


@case(NARROW, "GATHER", "EMBEDDING_LOOKUP")
def gather(f, kind):
    shape = f.sizes(rank := f.between(2, 4))
    axis = f.between(-rank, rank - 1) if kind == "GATHER" else 0
    chosen = f.random.integers(0, shape[axis], f.sizes(f.between(0, 2) if kind == "GATHER" else 1))
    if chosen.ndim and f.pick(0, 1):
        table = f.tensor(shape, f.dtype, 0.1, data=f.values(shape))
        indices = f.feed(f.tensor(chosen.shape, "int32"))
        f.draw = lambda wanted, _: f.random.integers(0, shape[axis], wanted, np.int32)
    else:
        table, indices = f.feed(f.tensor(shape, f.dtype, 0.1)), f.integers(chosen)
    y = f.like(table, np.zeros(shape).take(chosen, axis).shape)
    if kind == "GATHER":
        return f.add(kind, [table, indices], y, "Gather", axis=axis)
    return f.add(kind, [indices, table], y)


@case(NARROW)
def gather_in_batches(f, kind):
    shape, axis = f.sizes(3), f.between(1, 2)
    chosen = f.random.integers(0, shape[axis], (shape[0], 3))
    result = [3 if at == axis else size for at, size in enumerate(shape)]
    return moved(f, "GATHER", shape, result, chosen, table="Gather", axis=axis, batchDims=1)


@case(NARROW)
def gather_nd(f, kind):
    shape, depth = f.sizes(3), f.between(1, 3)
    return moved(
        f, kind, shape, [4, *shape[depth:]], f.random.integers(0, shape[:depth], (4, depth))
    )


@case(NARROW, "SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def space_and_depth(f, kind):
    (batch, height, width, depth), block = f.sizes(4, 3), f.between(2, 3)
    shapes = [batch, height * block, width * block, depth], [batch, height, width, depth * block**2]
    table = kind.title().replace("_", "")
    return moved(f, kind, *shapes[:: 1 if kind[0] == "S" else -1], table=table, blockSize=block)


@case(NARROW, "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def space_and_batch(f, kind):
    axes, (batch, depth) = f.between(1, 2), f.sizes(2, 3)
    blocks, small = np.array(f.sizes(axes, 3)), np.array(f.sizes(axes, 4)) + 2
    # TFLite Micro pads with whatever its arena holds, so only crops can be compared with it.
    margins = f.random.integers(0, 2, (axes, 2)) * (kind[0] == "B")
    shapes = (
        [batch, *small * blocks - margins.sum(1), depth],
        [batch * blocks.prod(), *small, depth],
    )
    return moved(f, kind, *shapes[:: 1 if kind[0] == "S" else -1], blocks, margins)


@case(ALL)
def reverse_v2(f, kind):
    shape = f.sizes(3)
    return moved(f, kind, shape, shape, f.pick([0], [1], [-1], [1, 2]))


@case(ALL)
def broadcast_to(f, kind):
    shape = f.sizes(4)
    return moved(f, kind, [f.pick(1, size) for size in shape[f.between(0, 3) :]], shape, shape)


@case(ALL)
def dynamic_update_slice(f, kind):
    shape = f.sizes(f.between(1, 4))
    x = f.input(shape)
    update = f.feed(f.like(x, [f.between(1, size) for size in shape]))
    starts = f.integers(f.random.integers(-1, 5, len(shape)))
    return f.add(kind, [x, update, starts], f.like(x, shape))
