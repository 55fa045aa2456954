"""Files that cannot be compiled get one clear error."""

import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import mcu_core as mcu
from tests.support.fuzzing import damaged
from tests.support.onnx_cases import CASES
from tests.support.onnx_models import Net, assert_float_matches, weights, x


def load(model):
    return mcu.Pipeline(model).imported


def refusal(model):
    with pytest.raises(mcu.ModelError) as caught:
        load(model)
    return str(caught.value)


def small_net():
    net = Net()
    image = net.Relu(net.Conv(x(1, 2, 6, 6), weights(3, 2, 3, 3), weights(3), pads=[1, 0, 1, 0]))
    image = net.Resize(net.MaxPool(image, kernel_shape=[2, 2]), None, [1.0, 1.0, 2.0, 2.0])
    rows = net.Reshape(net.Pad(image, [0, 0, 0, 0, 0, 0, 0, 1]), [1, -1])
    return net, net.model(net.Softmax(net.Gemm(net.Slice(rows, [0], [4], [1]), weights(4, 2))))


def test_one_error_lists_every_unsupported_operator_with_its_node():
    net, inner = Net(), Net(prefix="inner_")
    first = net.node("my.domain.Magic", x(1, 1, 4, 4), name="spell")
    second = net.Det(net.Relu(first), name="determinant")
    branch = inner.graph(inner.Unique(second, name="nested"))
    third = net.If(net.NonZero(second, name="places"), then_branch=branch, else_branch=branch)
    fourth = net.Conv(x(1, 1, 4, 4), x(1, 1, 2, 2), name="dynamic")
    assert refusal(net.model(third, fourth)).splitlines()[1:-1] == [
        "  - my.domain.Magic in node 'spell'",
        "  - Det in node 'determinant'",
        "  - NonZero in node 'places': it is supported only on constants",
        "  - Unique in node 'nested'",
        "  - Conv in node 'dynamic': its weights must not depend on the model's inputs",
    ]


def test_an_unknown_attribute_is_not_ignored():
    net = Net()
    model = net.model(net.MaxPool(x(1, 1, 4, 4), kernel_shape=[2, 2], stride=[2, 2]))
    assert "'stride' is unknown" in refusal(model)


@pytest.mark.parametrize("opset", [6, 99])
def test_other_opsets_are_refused(opset):
    net = Net(opset)
    assert f"has opset {opset}" in refusal(net.model(net.Relu(x(2))))


@pytest.mark.parametrize("data", [b"", b"plain text\n", b"PK\x03\x04" + bytes(40), b"\x08\x07"])
def test_another_format_is_refused(data, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    assert "not an ONNX model" in refusal(tmp_path / "m.onnx")


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    data = small_net()[1].SerializeToString()
    for length in [*range(0, len(data), 29), *range(len(data) - 8, len(data))]:
        (tmp_path / "m.onnx").write_bytes(data[:length])
        assert "cut short" in refusal(tmp_path / "m.onnx")


def load_or_refuse(folder, data):
    (folder / "m.onnx").write_bytes(data)
    with contextlib.suppress(mcu.ModelError):
        program = load(folder / "m.onnx")
        inputs = [np.zeros(spec.shape, spec.dtype) for spec in program.signature.inputs]
        shapes = [result.shape for result in program.start()(inputs)]
        assert shapes == [spec.shape for spec in program.signature.outputs]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(data=damaged(small_net()[1].SerializeToString()))
def test_a_damaged_file_loads_or_gets_a_model_error(data, tmp_path_factory):
    load_or_refuse(tmp_path_factory.getbasetemp(), data)


@pytest.mark.slow
@settings(max_examples=6000, derandomize=True, deadline=None, database=None)
@given(case=st.sampled_from(CASES), place=st.floats(0, 0.999), value=st.integers(0, 255))
def test_any_operator_survives_a_changed_byte(case, place, value, tmp_path_factory):
    data = bytearray(case.build()[1].SerializeToString())
    data[int(place * len(data))] = value
    load_or_refuse(tmp_path_factory.getbasetemp(), data)


HUGE = 1 << 20


@pytest.mark.parametrize(
    "grow",
    [
        lambda net, y: net.Add(y, net.ConstantOfShape([HUGE, HUGE])),
        lambda net, y: net.Add(y, net.Range(0.0, 1e12, 1.0)),
        lambda net, y: net.Expand(y, [HUGE, HUGE, 1, 1]),
        lambda net, y: net.Tile(y, [1, 1, HUGE, HUGE]),
        lambda net, y: net.Pad(y, [HUGE] * 8),
        lambda net, y: net.Pad(y, [HUGE] * 8, mode="edge"),
        lambda net, y: net.Resize(y, None, [1.0, 1.0, 1e6, 1e6]),
        lambda net, y: net.Conv(y, weights(1, 1, 1, 1), pads=[HUGE] * 4),
        lambda net, y: net.ConvTranspose(y, weights(1, 1, 1, 1), strides=[HUGE] * 2),
        lambda net, y: net.Add(net.Tile(y, [HUGE, 1, 1, 1]), net.Tile(y, [1, HUGE, 1, 1])),
        lambda net, y: net.MatMul(net.Tile(y, [1, 1, HUGE, 1]), net.Tile(y, [1, 1, 1, HUGE])),
        lambda net, y: net.input(x(HUGE, HUGE)),
    ],
)
def test_a_tensor_past_the_limit_is_refused_before_it_is_made(grow):
    net = Net()
    assert "above the limit" in refusal(net.model(grow(net, net.input(x(1, 1, 2, 2)))))


def test_cycles_and_endless_nesting_are_refused():
    net = Net()
    assert "cycle" in refusal(net.model(net.Relu(net.Add(x(2), "t1_0"))))
    net, call = Net(), helper.make_node("Again", ["a"], ["b"], domain="mine")
    function = helper.make_function("mine", "Again", ["a"], ["b"], [call], [])
    assert "nest without end" in refusal(
        net.model(net.node("mine.Again", x(2)), functions=[function])
    )


@pytest.mark.slow
def test_an_endless_loop_is_refused():
    body, net = Net(prefix="body_"), Net()
    names = [body.input(drawn) for drawn in (x(dtype="int64"), x(dtype="bool"), x(2))]
    model = net.model(net.Loop(None, True, x(2), body=body.graph(*names[1:])))
    assert "more operators than the limit" in refusal(model)


def test_weights_that_are_not_numbers_are_refused():
    net = Net()
    assert "holds NaN" in refusal(net.model(net.Mul(x(2), [1.0, np.nan])))
    model = net.model(net.Mul(x(2), [1.0, 2.0]))
    model.graph.initializer[-1].dims[0] = HUGE * HUGE
    assert "does not fit its shape" in refusal(model)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.STRING
    assert "is string" in refusal(model)


@pytest.fixture
def external(tmp_path):
    """A model with its weights in a file beside it, and a function that names another place."""
    (tmp_path / "model").mkdir()
    path, net = tmp_path / "model" / "m.onnx", Net()
    model = net.model(net.Gemm(x(1, 8), weights(8, 4), weights(4)))
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)

    def moved_to(location):
        model = onnx.load(path, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = str(location)
        path.write_bytes(model.SerializeToString())
        return path

    return net, path, moved_to


def test_external_data_is_read_from_the_models_folder(external):
    net, path, moved_to = external
    assert_float_matches(path, net.samples(1))
    (path.parent / "inner").mkdir()
    path.with_name("m.data").rename(path.parent / "inner" / "w")
    assert_float_matches(moved_to("inner/w"), net.samples(1))


def test_external_data_may_not_leave_the_models_folder(external):
    _, path, moved_to = external
    outside = path.with_name("m.data").rename(path.parent.parent / "m.data")
    path.with_name("link").symlink_to(outside)
    for location in ("../m.data", outside, "link"):
        assert "outside the model's folder" in refusal(moved_to(location))


def test_external_data_that_is_missing_or_short_is_named(external):
    _, path, moved_to = external
    assert "Pass the path" in refusal(onnx.load(path, load_external_data=False))
    path.with_name("m.data").write_bytes(bytes(10))
    assert "m.data is cut short" in refusal(path)
    assert "'other', which is missing" in refusal(moved_to("other"))
