import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core import ir
from mcu_core.frontend.tied_state import tie_state
from tests.support.small import normal, seeded


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 6), nn.Linear(6, 2)

    def forward(self, h, x):
        h = self.cell(x, h)
        return {"h_out": h[0], "y": self.head(h)}


EXAMPLE = (torch.zeros(1, 6), torch.zeros(1, 3))


def test_a_modules_state_leaves_its_interface_and_is_fed_back():
    model, samples = seeded(Cell), torch.from_numpy(normal(64, 1, 3))
    build = mcu.compile(model, EXAMPLE, "cortex-m4", samples, state={"h": "h_out"})
    assert [spec.name for spec in (*build.inputs, *build.outputs)] == ["x", "y"]
    h = EXAMPLE[0]
    with build.runner("reference") as runner, torch.no_grad():
        for x in samples[:20]:
            expected = model(h, x)
            h = expected["h_out"][None]
            torch.testing.assert_close(runner.run(x)["y"], expected["y"], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("state", "message"),
    [({"hh": "h_out"}, "Did you mean 'h'"), ({"h": "y"}, "one shape and type"), ("h", "a dict")],
)
def test_a_bad_pair_is_explained(state, message):
    with pytest.raises(mcu.ModelError, match=message):
        mcu.compile(Cell(), EXAMPLE, "cortex-m4", normal(32, 1, 3), state=state)


def test_an_integer_graphs_state_starts_at_its_zero_point_and_changes_scale():
    x, h = (ir.Tensor(name, (4,), scale=0.5, zero_point=10) for name in ("x", "h"))
    y = ir.Tensor("y", (4,), scale=0.5, zero_point=10)
    h_out = ir.Tensor("h_out", (4,), scale=1.0)
    ops = [
        ir.Maximum(name="y", inputs=(x, h), outputs=(y,)),
        ir.Requantize(name="h_out", inputs=(y,), outputs=(h_out,), rescale=ir.Rescale.of(0.5)),
    ]
    tied = tie_state(ir.Graph.of(ops, [x, h], [h_out, y]), {"h": "h_out"})
    tied.verify()
    run = ir.Interpreter(tied).run
    assert run([np.array([0, 20, 30, -5], np.int8)])[0].tolist() == [10, 20, 30, 10]
    assert run([np.array([12, 0, 0, 0], np.int8)])[0].tolist() == [12, 20, 30, 10]
