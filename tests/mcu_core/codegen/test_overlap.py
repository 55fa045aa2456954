import pytest

from mcu_core.ir import MaxPool, Tensor, Window
from mcu_core.ir.analysis.geometry import Geometry, window_lead
from mcu_core.ir.analysis.overlap import elementwise_lead, lead, row_lead


def test_a_step_must_spare_what_any_later_step_reads():
    assert lead([0, 8, 2], [4, 8, 12]) == 10
    assert lead([0, 8, 2], [4, 8, 12], buffered=True) == 6
    assert lead([0], [4], buffered=True) == 0


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((10, 8, 8), {}, 8),
        ((10, 8, 8), {"buffered": True}, 0),
        ((10, 8, 8), {"tile": 4}, 32),
        ((10, 8, 16), {}, 10 * 16 - 9 * 8),
        ((10, 16, 8), {}, 8),
    ],
)
def test_row_leads(sizes, options, expected):
    assert row_lead(*sizes, **options) == expected


def test_window_leads():
    def pool(window, dtype="int8"):
        x, y = (Tensor("", (1, *size, 4), dtype) for size in ((6, 5), window.output_size(6, 5)))
        return MaxPool(name="op", inputs=(x,), outputs=(y,), window=window)

    same = Window((3, 3), padding=(1, 1, 1, 1))
    assert window_lead(pool(same)) == (5 + 2) * 4
    assert window_lead(pool(same, "int16")) == (5 + 2) * 8
    assert window_lead(pool(Window((2, 2), (2, 2)))) == 4
    assert Geometry.of(pool(same)).lead(5) == 2 * 5 * 4
    assert Geometry.of(pool(Window((1, 1)))).lead(8, across_rows=True) == 8 * 4


def test_only_a_wider_type_needs_a_lead():
    narrow, wide = Tensor("x", (10,)), Tensor("y", (10,), "int16")
    assert (elementwise_lead(narrow, wide), elementwise_lead(wide, narrow)) == (10, 0)
