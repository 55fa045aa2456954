import dataclasses
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mcu_core.base import limits
from mcu_core.base.errors import McuError, ModelError
from mcu_core.frontend import check_prepared, prepare
from tests.support.stages import Model, draw

X = torch.linspace(-1, 2, 8).view(2, 4)


def with_weight(value):
    layer = nn.Linear(4, 2)
    layer.weight.data[0, 0] = value
    return nn.Sequential(layer)


def accumulate(m, x):
    m.last = x if m.last is None else x + m.last
    return m.last


def unset_buffer():
    model = Model(accumulate)
    model.register_buffer("last", None)
    return model


def grow(m, x):
    m.seen = torch.cat([m.seen, x])
    return m.seen.sum(0)


def exported(model):
    return torch.export.export(model, (X,))


MODELS = {
    "test_refusals.py:.*if x.sum": lambda: Model(lambda _, x: x if x.sum() > 0 else -x),
    "data-dependent control flow or shapes at": lambda: Model(lambda _, x: x[x > 0]),
    "data-dependent.*stages.py": lambda: Model(lambda _, x: x * x.max().item()),
    "cannot trace.*numpy": lambda: Model(lambda _, x: torch.from_numpy(x.numpy() * 2)),
    "'0.weight' holds NaN": lambda: with_weight(math.nan),
    "'0.weight' holds NaN or infinity": lambda: with_weight(math.inf),
    "fails on its example inputs .input: float32 .2, 4.": lambda: nn.Linear(5, 2),
    "state dict": lambda: nn.Linear(4, 2).state_dict(),
    r"dict of methods \(encode, decode\)": lambda: {"encode": nn.ReLU(), "decode": torch.relu},
    "'1' is a fake quantizer.*mcu.prepare_qat": lambda: nn.Sequential(
        nn.ReLU(), torch.ao.quantization.FakeQuantize()
    ),
    "converted by PyTorch's eager quantization": lambda: nn.Sequential(
        torch.ao.nn.quantized.Quantize(0.1, 0, torch.quint8)
    ),
    "the class Linear": lambda: nn.Linear,
    "not function": lambda: lambda x: x,
    "TorchScript": lambda: torch.jit.trace(nn.Linear(4, 2), X),
    r"plain attributes \(last\)": lambda: Model(accumulate, last=None),
    "Give register_buffer a tensor": unset_buffer,
    "'seen' changes its shape": lambda: Model(grow, seen=torch.zeros(1, 4)),
    "training=self.training": lambda: Model(lambda _, x: F.dropout(x)),
    "randn_like at test_refusals.py:.*as an input": lambda: Model(
        lambda _, x: x + torch.randn_like(x)
    ),
    "training mode: its dropout": lambda: exported(nn.Dropout()),
    "training mode: its batch_norm": lambda: exported(nn.BatchNorm1d(4)),
    "returns no tensor": lambda: Model(lambda _, x: None),
    "'output0' is float64": lambda: Model(lambda _, x: x.double()),
    "'output0' is empty": lambda: Model(lambda _, x: x[:0]),
    "lazy layers": lambda: nn.LazyLinear(2),
    "cannot be copied": lambda: Model(lambda _, x: x, lock=threading.Lock()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("message", MODELS)
def test_a_model_that_cannot_be_compiled_is_told_why(message, capfd):
    model = MODELS[message]()
    with pytest.raises(ModelError, match=message):
        prepare(model, (X,))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ((X, X), "fails on its example inputs"),
        ((X.double(),), "is float64"),
        ((X * math.nan,), "NaN"),
        ((), "no tensor"),
        ((object(),), "cannot be an input"),
        (None, "must be a tuple"),
    ],
)
def test_wrong_examples_are_refused(examples, message):
    with pytest.raises(McuError, match=message):
        prepare(nn.Linear(4, 2), examples)


def test_an_exported_program_refuses_another_shape():
    with pytest.raises(ModelError, match="fails on its example"):
        prepare(exported(nn.Linear(4, 2)), (X[:1],))


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_WEIGHT_BYTES", "has 10 weights"), ("MAX_GRAPH_NODES", "2 operators")],
)
def test_a_model_beyond_a_limit_is_refused(monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(ModelError, match=message):
        prepare(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), (X,))


def test_a_long_loop_is_refused_before_export(monkeypatch):
    def loop(_, x):
        for _ in range(15_000):
            x = (x + 1).tanh()
        return x

    monkeypatch.delattr(torch.export, "export")
    with pytest.raises(ModelError, match="at least 20001 operators"):
        prepare(Model(loop), (X,))


def test_a_long_list_of_layers_is_refused_before_it_is_copied():
    model = nn.Sequential(*(nn.ReLU() for _ in range(20_001)))
    model.lock = threading.Lock()
    with pytest.raises(ModelError, match="20001 operators"):
        prepare(model, (X,))


@pytest.mark.parametrize(
    "part",
    [
        "mcu_core.model.signature.Structure._rebuild",
        "mcu_core.frontend.watching._name",
        "mcu_core.frontend.respelling._is_position",
        "mcu_core.frontend.respelling.Respelling.check_copies",
        "mcu_core.frontend.exporting._needs_functionalizing",
        "mcu_core.frontend.checking.as_array",
    ],
)
def test_a_fault_in_the_front_end_is_not_blamed_on_the_model(monkeypatch, part):
    model = Model(lambda _, x: x + 1)
    monkeypatch.setattr(part, lambda *_: {}["planted"])
    with pytest.raises(KeyError, match="planted"):
        check_prepared(model, prepare(model, (X,)), samples(1))


def samples(count):
    return [(x.numpy(),) for (x,) in draw([(2, 4)], count, 0)]


def test_the_check_sees_a_wrong_graph():
    model, other = nn.Linear(4, 2), nn.Linear(4, 2)
    other.load_state_dict({"weight": model.weight * 1.02, "bias": model.bias * 1.02})
    program = dataclasses.replace(prepare(model, (X,)), module=prepare(other, (X,)).module)
    with pytest.raises(ModelError, match="differs from the model in 'output0' on sample 0"):
        check_prepared(model, program, samples(2))


def difference(m, x):
    previous, m.previous = x if m.previous is None else m.previous, x
    return x - previous


def every_tenth(m, x):
    m.calls += 1
    return x * (m.calls % 10 != 0)


@pytest.mark.parametrize(
    "model",
    [Model(difference, previous=None), Model(every_tenth, calls=0)],
    ids=["tensor", "count"],
)
def test_state_that_shows_only_later_is_found(model):
    with pytest.raises(ModelError, match="plain attributes"):
        check_prepared(model, prepare(model, (X,)), samples(2))


def remember(m, x):
    m.features = x.relu()
    m.calls += 1
    return m.features + 1


def test_attributes_that_only_record_are_allowed():
    model = Model(remember, features=None, calls=0)
    check_prepared(model, prepare(model, (X,)), samples(2))
    assert (model.features, model.calls) == (None, 0)
