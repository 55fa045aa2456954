"""Indexing, integer arithmetic and sorting, against torch: the rewritten graph must be exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mcu_core.base.errors import ModelError
from mcu_core.frontend import check_prepared, prepare
from mcu_core.frontend.decompose import decompose
from tests.support.stages import Model, draw, results, trial

pytestmark = pytest.mark.filterwarnings("ignore")


def whole(low, high, *shape, dtype=torch.int64):
    return lambda rng: torch.randint(low, high, shape, generator=rng).to(dtype)


def levels(*shape):
    """Floats that are stored exactly, and that often tie."""
    return whole(-9, 9, *shape, dtype=torch.float32)


def distinct(count, *shape):
    return lambda rng: torch.rand(*shape[:-1], count, generator=rng).argsort()[..., : shape[-1]]


def put(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def add_at(x, position, row):
    x = x.clone()
    x[:, position] += row
    return x


def copy_into_view(x, position, row):
    x = x.clone()
    x[:, position].copy_(row)
    return x


def slice_at_item(x, position, rows):
    start = position.item()
    return put(x, (slice(None), slice(start, start + 2)), rows)


ALL = slice(None)
CUBE, PLACE, BIG = levels(4, 5, 3), whole(-5, 5), whole(-40000, 40000, 2, 5)
SPELLINGS = {
    "divisions": (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // -b, a % -b),
        BIG,
        whole(1, 99, 5),
    ),
    "bits": (lambda a, b: (a & b, a | b, ~a, a << 3, a >> (b & 7), a & 255), BIG, BIG),
    "unary": (lambda a: (a.abs(), a.sign(), a.clamp(-7, 9000), a.relu(), 3 - a, a**2), BIG),
    "comparisons": (lambda a: (a == a.flip(1), a >= 31000, (a > 0) ^ (a < 900), a.bool()), BIG),
    "narrow_types_wrap": (
        lambda a, b: (
            a + b,
            (a.short() * 300).short() * b,
            (a.int() << 23) * 5,
            (a + b.long()).char(),
        ),
        *[whole(0, 256, 9, dtype=torch.uint8)] * 2,
    ),
    "reductions": (lambda a: (a.sum(), a.amax(1), *a.min(0), a.argmax(), a.cumsum(1)), BIG),
    "counts": (lambda a: ((a > 0).sum(1), (a > 0).cumsum(1), (a > 0).sum().float()), BIG),
    "masked_fill": (lambda a, b: a.masked_fill(b > a, -70000), BIG, BIG),
    "coordinates": (lambda x: x.flatten().topk(4)[1].div(3, rounding_mode="floor").float(), CUBE),
    "read_one_place": (lambda x, p: (x[:, p], x[..., p % 3], x[None, 1, p, 1:]), CUBE, PLACE),
    "read_by_item": (lambda x, p: x[:, (p.item() + 7) % 5], CUBE, PLACE),
    "read_a_window": (lambda x, p: (x[:, p : p + 2], x.narrow(0, p, 2)), CUBE, whole(0, 3)),
    "read_neighbours": (lambda x, i, j: x[:, i, j], CUBE, whole(-5, 5, 2, 1), whole(-3, 3, 4)),
    "read_apart": (lambda x, j: x[None][:, torch.arange(4), :, j], CUBE, whole(-3, 3, 4)),
    "read_constants": (lambda x: (x[[0, -1], :, [2, 1]], x[:, [4, -5]]), CUBE),
    "take": (lambda x, i: x.take(i), CUBE, whole(-60, 60, 2, 2)),
    "gather_fewer": (lambda x, i: x.gather(2, i), CUBE, whole(0, 3, 2, 5, 4)),
    "gather_rows": (lambda x, i: x.gather(1, i.expand(4, 2, 3)), CUBE, whole(0, 5, 4, 2, 1)),
    "take_along": (lambda x, i: x.take_along_dim(i, 1), CUBE, whole(0, 5, 1, 2, 1)),
    "write_one_place": (lambda x, p, y: put(x, (ALL, p), y), CUBE, PLACE, levels(4, 3)),
    "write_a_number": (lambda x, p: put(x, (1, p), 4.0), CUBE, PLACE),
    "write_into_view": (copy_into_view, CUBE, PLACE, levels(3)),
    "write_a_window": (
        lambda x, p, y: put(x, (ALL, slice(p + 1, p + 3)), y),
        *(CUBE, whole(0, 3), levels(4, 2, 3)),
    ),
    "write_at_item": (slice_at_item, CUBE, whole(0, 4), levels(4, 2, 3)),
    "write_apart": (
        lambda x, j, y: put(x, (torch.arange(4), ALL, j), y),
        *(CUBE, whole(-3, 3, 4), levels(4, 5)),
    ),
    "write_integers": (lambda a, i: put(a, (ALL, i), a[:, :1] * 9), BIG, whole(-5, 5, 1)),
    "add_at_a_place": (add_at, CUBE, PLACE, levels(3)),
    "index_add": (lambda x, i, y: x.index_add(0, i, y), CUBE, whole(0, 4, 1), levels(1, 5, 3)),
    "index_fill": (lambda x, i: x.index_fill(1, i, 2), CUBE, whole(-5, 5, 2)),
    "scatter": (lambda x, i, y: x.scatter(1, i, y), levels(3, 7), distinct(7, 2, 3), levels(3, 4)),
    "one_hot_by_scatter": (lambda i: torch.zeros(3, 6).scatter(1, i, 1.0), whole(0, 6, 3, 1)),
    "topk_ties": (lambda x: (*x.topk(9), *x.topk(1), *x.topk(2, 0, False)), levels(3, 200)),
    "sort_ties": (lambda x: (*x.sort(1), x.argsort(0, True)[:2], x.msort()), CUBE),
    "sort_integers": (lambda a: tuple(a.sort(descending=True)), BIG),
    "median": (lambda x: (x.median(1).values, x.median(), x.kthvalue(2, 0, True)[0]), CUBE),
    "peaks": (lambda x: (x == F.max_pool1d(x, 3, 1, 1), x[:, 1:] > x[:, :-1]), CUBE),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.slow if i % 5 else ()) for i, x in enumerate(SPELLINGS)],
)
def test_the_integer_graph_gives_torchs_values_exactly(name):
    function, *inputs = SPELLINGS[name]
    assert max(trial(Model(lambda _, *x: function(*x)), *inputs, calibration=200).errors()) < (
        0.02 if name in ("add_at_a_place", "index_add") else 1e-6
    )


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 4, "stride": 2},
        {"kernel_size": (2, 3), "stride": (3, 4), "padding": (1, 0)},
        {"kernel_size": 3, "dilation": (2, 3), "padding": 2},
        {"kernel_size": (1, 5), "stride": 5},
    ],
)
def test_fold_is_rewritten_exactly(geometry):
    samples = draw([F.unfold(torch.zeros(2, 3, 9, 11), **geometry).shape], 2, 0)
    program = prepare(nn.Fold((9, 11), **geometry), samples[0])
    got, wanted = (results(x, program.signature, samples) for x in (decompose(program), program))
    torch.testing.assert_close(got, wanted)


def test_an_embedding_with_max_norm_compiles():
    assert max(trial(nn.Embedding(9, 6, max_norm=1.0), whole(0, 9, 4)).errors()) < 0.02


def write_through_slice(x, p):
    x = x.clone()
    x[p : p + 1].zero_()
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, p: x[: p + 1].sum(0), "data-dependent"),
        (lambda x, p: x[int(p)], "an integer tensor for a position"),
        (write_through_slice, "Assign to the slice instead"),
        (lambda x, p: x[(p.float() * 1.5).long()], "through floats"),
        (lambda x, p: p + 2**40, "beyond 32 bits"),
        (lambda x, p: x.index_add(0, torch.stack([p, p]), x[:2]), "one-hot matrix"),
    ],
)
def test_what_cannot_be_exact_is_refused(function, message):
    model, samples = Model(lambda _, *x: function(*x)), draw([CUBE, whole(0, 3)], 1, 0)
    with pytest.raises(ModelError, match=message):
        program = prepare(model, samples[0])
        check_prepared(model, program, [tuple(x.numpy() for x in samples[0])])
        decompose(program)
