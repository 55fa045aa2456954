import copy
import dataclasses
import io
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mcu_core.base.origin import read_origin
from mcu_core.frontend import check_prepared, prepare
from tests.support.stages import Model, draw, results

IMAGE = (1, 3, 6, 5)


def trained_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


def prepared(model, *inputs, reference=None):
    """The program, once it has given the eager model's results on a sequence of samples."""
    samples = draw(inputs, 4, 0)
    program = prepare(model, samples[0])
    signature, twin = program.signature, copy.deepcopy(reference or model).eval()
    got = results(program, signature, samples)
    for index, sample in enumerate(samples):
        wanted = signature.result.flatten(twin(*(x.clone() for x in sample)))
        for spec, ours, theirs in zip(signature.outputs, got, wanted, strict=True):
            np.testing.assert_allclose(spec.to_logical(ours[index]), theirs.detach(), atol=2e-5)
    check_prepared(model, program, [tuple(x.numpy() for x in sample) for sample in samples])
    return program


def test_batch_norm_folds_into_the_convolution_and_keeps_its_name():
    program = prepared(nn.Sequential(nn.Conv2d(3, 4, 3), trained_norm(4), nn.Dropout()), IMAGE)
    assert program.operator_counts() == {"conv2d": 1}
    (conv,) = (node for node in program.module.graph.nodes if node.op == "call_function")
    assert read_origin(conv.meta).modules == ("0", "1")


@pytest.mark.parametrize(
    ("forward", "counts"),
    [
        (lambda m, x: (y := m.conv(x), m.norm(y)), {"conv2d": 1, "mul": 1, "add": 1}),
        (lambda m, x: (y := m.conv(x), m.norm(F.dropout(y, 0.5, False))), None),
        (lambda m, x: m.norm(m.conv(m.norm(m.conv(x)))), {"conv2d": 2}),
        (lambda m, x: (m.norm(m.conv(x)), m.conv(x)), {"conv2d": 2}),
    ],
    ids=["second consumer", "consumer behind dropout", "called twice", "shared weights"],
)
def test_batch_norm_changes_no_other_use_of_its_convolution(forward, counts):
    model = Model(forward, conv=nn.Conv2d(3, 3, 1, bias=False), norm=trained_norm(3))
    assert prepared(model, IMAGE).operator_counts() == (counts or {"conv2d": 1, "mul": 1, "add": 1})


def test_the_model_keeps_its_mode_weights_and_the_random_state():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), trained_norm(4), nn.Dropout()).train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prepared(model, IMAGE)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_writing_to_an_input_spares_the_example():
    example = torch.ones(2, 3)
    program = prepare(Model(lambda _, x: x.mul_(2)[0].add_(1) + x[0]), (example,))
    assert torch.equal(example, torch.ones(2, 3))
    assert program.start()([example.numpy()])[0].tolist() == [6, 6, 6]


def test_one_tensor_given_twice_makes_two_inputs():
    example = torch.ones(3)
    step = prepare(Model(lambda _, a, b: a - b), (example, example)).start()
    assert step([np.float32([5, 6, 7]), example.numpy()])[0].tolist() == [4, 5, 6]


def reassign(m, x):
    m.total = 0.5 * m.total + x
    return m.total


def delay(m, x):
    before, m.total = m.total, x.detach()
    return before


def through_data(m, x):
    m.total.data.copy_(m.total + x)
    return m.total * 2


def assign_data(m, x):
    m.total.data = m.total + x
    return m.total * 2


def shift_in(m, x):
    m.calls += 1
    before = m.total.clone()
    m.total[:, :-1] = m.total[:, 1:].clone()
    m.total[:, -1] = x[:, 0]
    return before


@pytest.mark.parametrize(
    "forward", [reassign, delay, through_data, assign_data, shift_in, lambda m, x: m.total.add_(x)]
)
def test_updated_buffers_become_state_unless_nothing_reads_them(forward):
    model = Model(forward, total=torch.ones(1, 4), calls=torch.tensor(0))
    (state,) = prepared(model, (1, 4)).states
    assert (state.name, state.initial.tolist()) == ("total", [[1, 1, 1, 1]])
    assert model.total.tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("forward", "given", "returned"),
    [
        (lambda m, x: m.conv(x), (0, 2, 3, 1), (0, 2, 3, 1)),
        (lambda m, x: m.conv(x).contiguous(), (0, 2, 3, 1), (0, 1, 2, 3)),
        (lambda m, x: x.view(1, -1).view(1, 6, 3, 5), (0, 2, 3, 1), (0, 1, 2, 3)),
        (lambda m, x: x.transpose(2, 3), (0, 1, 2, 3), (0, 1, 3, 2)),
    ],
)
def test_dim_orders_are_those_of_the_example_and_of_its_result(forward, given, returned):
    example = torch.randn([IMAGE[axis] for axis in given]).permute(*np.argsort(given))
    model = Model(forward, conv=nn.Conv2d(3, 2, 1))
    program = prepare(model, (example,))
    (spec,), (output,) = program.signature.inputs, program.signature.outputs
    assert (spec.dim_order, output.dim_order) == (given, returned)
    (got,) = program.start()([spec.to_physical(example.numpy())])
    wanted = model(example.contiguous()).detach().permute(returned)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_channels_last_weights_are_announced_in_the_output():
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    assert prepared(model, IMAGE).signature.outputs[0].dim_order == (0, 2, 3, 1)


Pair = namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Result:
    pair: Pair
    note: None = None


class Nested(nn.Module):
    def forward(self, sensors, gain, x, bias=1.0):
        mixed = sensors["left"] * gain + sensors["right"][0] + bias
        return {"x": mixed, "more": Result(Pair(x, -x))}, x + 1


def test_nested_and_constant_arguments_get_unique_names():
    x = torch.ones(2)
    program = prepare(Nested(), ({"left": x, "right": [x.numpy()]}, 3, x))
    signature = program.signature
    assert [spec.name for spec in signature.inputs] == ["sensors_left", "sensors_right_0", "x"]
    assert [spec.name for spec in signature.outputs] == [
        "x_1",
        "more_pair_low",
        "more_pair_high",
        "output3",
    ]
    assert [y[0] for y in program.start()([x.numpy()] * 3)] == [5, 1, -1, 2]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), trained_norm(4), nn.ReLU(inplace=True))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(48, 2))

    def forward(self, image):
        return self.head(self.body(image).view(image.size(0), -1))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("kind", ["module", "static", "dynamic", "decomposed"])
def test_exported_programs_give_the_same_graph_and_origins(kind):
    model = source = Block().eval()
    if kind == "dynamic":
        shapes = ({0: torch.export.Dim("batch")},)
        example = (torch.randn(2, *IMAGE[1:]),)
        source = reloaded(torch.export.export(model, example, dynamic_shapes=shapes))
    elif kind != "module":
        exported = torch.export.export(model, (torch.randn(IMAGE),))
        source = reloaded(exported.run_decompositions() if kind == "decomposed" else exported)
    program = prepared(source, IMAGE, reference=model)
    assert program.operator_counts() == {"conv2d": 1, "relu": 1, "reshape": 1, "linear": 1}
    assert program.signature.inputs[0].name == "image"
    origin = read_origin(program.module.graph.output_node().all_input_nodes[0].meta)
    assert origin.modules == ("head.1",)
    assert origin.line.startswith("test_preparation.py:")
    assert "self.head(self.body(image)" in origin.line


def test_an_exported_program_keeps_its_state():
    model = Model(lambda m, x: m.total.add_(x) * 2, total=torch.ones(1, 4))
    exported = reloaded(torch.export.export(model, (torch.randn(1, 4),)))
    assert [state.name for state in prepared(exported, (1, 4), reference=model).states] == ["total"]
    assert exported.state_dict["total"].tolist() == [[1, 1, 1, 1]]


def test_inference_mode_does_not_get_in_the_way():
    with torch.inference_mode():
        assert prepare(Block(), (torch.randn(IMAGE),)).operator_counts()["conv2d"] == 1
