import pytest

from mcu_core.ir import Tensor, Window
from mcu_core.ir.analysis.overlap import elementwise_lead, lead, row_lead, window_lead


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
    image, same = Tensor("x", (1, 6, 5, 4)), Window((3, 3), padding=(1, 1, 1, 1))
    assert window_lead(image, image, same) == (5 + 2) * 4
    assert window_lead(image, image, same, tile=5) == 2 * 5 * 4
    assert window_lead(image, image, Window((1, 1)), tile=8, across_rows=True) == 8 * 4
    assert window_lead(image, Tensor("y", (1, 3, 2, 4)), Window((2, 2), (2, 2))) == 4


def test_only_a_wider_type_needs_a_lead():
    narrow, wide = Tensor("x", (10,)), Tensor("y", (10,), "int16")
    assert (elementwise_lead(narrow, wide), elementwise_lead(wide, narrow)) == (10, 0)
