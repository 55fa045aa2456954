"""Whole ONNX graphs: their inputs, shapes, control flow, functions and names."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import mcu_core as mcu
from mcu_core.cli import run_command
from tests.support.onnx_models import (
    Net,
    assert_float_matches,
    expected,
    integer_errors,
    weights,
    x,
)
from tests.support.stages import distance, results


def flattening_net(shape):
    """Flattens by shape arithmetic, as exporters write it."""
    net = Net()
    image = net.input(x(2, 3, 6, 6), "image", shape)
    features = net.Relu(net.Conv(image, weights(4, 3, 3, 3), weights(4), name="first"))
    batch = net.Unsqueeze(net.Gather(net.Shape(features), 0), [0])
    rows = net.Reshape(features, net.Concat(batch, [-1], axis=0))
    return net, net.model(rows, features)


def test_an_example_fixes_symbolic_shapes_and_their_arithmetic_folds():
    net, model = flattening_net(["batch", 3, "height", None])
    program = assert_float_matches(model, net.samples(2))
    assert program.operator_counts() == {"conv2d": 1, "relu": 1, "reshape": 1}


def test_without_an_example_a_batch_is_one_and_other_open_axes_are_refused():
    assert mcu.Pipeline(flattening_net(["batch", 3, 6, 6])[1]).signature.inputs[0].shape[0] == 1
    with pytest.raises(mcu.ModelError, match=r"'image' \[batch, 3, height, 6\] open"):
        _ = mcu.Pipeline(flattening_net(["batch", 3, "height", 6])[1]).signature


def test_calibration_data_fixes_open_shapes_too(tmp_path):
    net, model = flattening_net(["batch", 3, "height", "width"])
    np.save(tmp_path / "data.npy", np.zeros((20, 3, 5, 7), np.float32))
    from_file = mcu.Pipeline(model, calibration=tmp_path / "data.npy")
    assert from_file.signature.inputs[0].shape == (1, 3, 5, 7)
    from_list = mcu.Pipeline(model, calibration=net.samples(2))
    assert from_list.signature.inputs[0].shape == (2, 3, 6, 6)


@pytest.mark.parametrize("example", [np.zeros((2, 4, 6, 6)), (np.zeros((2, 3, 6, 6)),) * 2])
def test_an_example_that_does_not_fit_is_refused(example):
    with pytest.raises(mcu.ModelError, match=r"takes 'image' \[2, 3, 6, 6\], but the example has"):
        _ = mcu.Pipeline(flattening_net(None)[1], example).signature


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_channels_last_example_keeps_its_order_at_the_boundary(convert):
    net, model = flattening_net(None)
    samples = net.samples(16)
    example = convert(np.zeros((2, 6, 6, 3), np.float32).transpose(0, 3, 1, 2))
    build = mcu.compile(model, example, "cortex-m4", samples)
    orders = [spec.dim_order for spec in (*build.signature.inputs, *build.signature.outputs)]
    assert orders == [(0, 2, 3, 1), (0, 1), (0, 2, 3, 1)]
    got = build.run(*samples[0], simulator="reference")
    assert all(distance(a, b[0]) < 0.03 for a, b in zip(got, expected(model, samples), strict=True))


def branch(operator, source, prefix):
    inner = Net(prefix=prefix)
    return inner.graph(inner.node(operator, source))


def steered_net():
    """`rate` chooses between branches of different shapes. `memory` is state."""
    net = Net()
    sound, memory = net.input(x(1, 4), "sound"), net.input(x(1, 4), "memory", ["batch", 4])
    rate = net.input(x(low=16, high=17, dtype="int64"), "rate")
    total = net.Add(sound, net.Mul(memory, 0.5))
    branches = {
        "then_branch": branch("Tanh", total, "a"),
        "else_branch": branch("ReduceMax", total, "b"),
    }
    return net, net.model(net.If(net.Equal(rate, 16), **branches), total), total


@pytest.mark.parametrize("rate", [16, 8])
def test_an_integer_input_is_fixed_by_name_or_by_a_plain_number(rate):
    net, model, _ = steered_net()
    sound, memory, _ = net.samples(1)[0]
    wanted = expected(model, [(sound, memory, np.array(rate))])[0]
    by_name = mcu.Pipeline(model, (sound, memory), constants={"rate": rate}).imported
    np.testing.assert_allclose(
        results(by_name, by_name.signature, [(sound, memory)])[0], wanted, 1e-5
    )
    plain = mcu.Pipeline(model, (sound, memory, rate)).imported
    np.testing.assert_allclose(
        results(plain, plain.signature, [(sound, memory, rate)])[0], wanted, 1e-5
    )
    with pytest.raises(mcu.McuError, match="constant argument"):
        plain.signature.logical_inputs((sound, memory, 5))


def test_an_input_that_must_be_fixed_is_named():
    _, model, _ = steered_net()
    with pytest.raises(mcu.ModelError, match="--constant rate=VALUE"):
        _ = mcu.Pipeline(model).imported
    with pytest.raises(mcu.ModelError, match="Did you mean 'rate'"):
        _ = mcu.Pipeline(model, constants={"rat": 16}).imported
    with pytest.raises(mcu.ModelError, match=r"takes int64, and cannot be fixed to 1\.5"):
        _ = mcu.Pipeline(model, constants={"rate": 1.5}).imported


def test_the_example_may_leave_out_state_and_constants():
    net, model, total = steered_net()
    sounds = [sample[0] for sample in net.samples(20)]
    build = mcu.compile(
        model, sounds[0], "cortex-m4", sounds, state={"memory": total}, constants={"rate": 16}
    )
    memory = np.zeros((1, 4), np.float32)
    with build.runner(simulator="reference") as runner:
        for sound in sounds:
            memory = sound + 0.5 * memory
            np.testing.assert_allclose(runner.run(sound), np.tanh(memory), atol=0.05)


def test_a_branch_on_the_data_runs_only_the_side_that_is_taken():
    net = Net()
    source = net.Relu(net.Gemm(x(1, 6), weights(6, 4)))
    loud = net.Greater(net.ReduceMean("x0", keepdims=0), 0.0)
    sides = {"then_branch": branch("Tanh", source, "a"), "else_branch": branch("Neg", source, "b")}
    model = net.model(net.If(loud, **sides))
    samples = [sample for sample in net.samples(40) if abs(sample[0].mean()) > 0.05]
    assert assert_float_matches(model, samples).operator_counts()["branch_input"] == 2
    assert max(integer_errors(model, samples, samples)) < 0.03


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_gives_onnxruntimes_boxes_and_then_padding(centred):
    net = Net()
    boxes = net.input(x(1, 6, 4, low=0, high=9))
    rows = net.NonMaxSuppression(boxes, x(1, 2, 6), [4], [0.3], [0.1], center_point_box=centred)
    model = net.model(rows, net.Gather(boxes, net.Gather(rows, 2, axis=1), axis=1))
    corners = [[1, 1, 4, 4], [1, 1, 4, 5], [6, 6, 8, 8], [5, 1, 7, 2], [6, 6, 8, 9], [1, 8, 2, 9]]
    rng, levels = np.random.default_rng(0), np.linspace(-1, 1.5, 12, dtype=np.float32)
    samples = [(np.float32([corners]), rng.permutation(levels).reshape(1, 2, 6)) for _ in range(16)]
    with pytest.warns(mcu.McuWarning, match="always gives 8 rows"):
        build = mcu.compile(model, samples[0], "cortex-m4", samples)
    for sample in samples:
        (wanted,), (wanted_boxes,) = expected(model, [sample])
        got, got_boxes = map(np.asarray, build.run(*sample, simulator="reference"))
        np.testing.assert_array_equal(
            got, np.pad(wanted, [(0, 8 - len(wanted)), (0, 0)], constant_values=-1)
        )
        padding = [(0, 0), (0, 8 - len(wanted)), (0, 0)]
        np.testing.assert_allclose(got_boxes, np.pad(wanted_boxes, padding), atol=0.05)


def loop_body():
    body = Net(prefix="body_")
    turn, going = body.input(x(dtype="int64")), body.input(x(dtype="bool"))
    state = body.Tanh(body.Add(body.input(x(4)), body.Gather("rows", turn)))
    return body.graph(body.Identity(going), state, body.Neg(state))


def test_a_loop_is_written_out():
    net = Net()
    count = net.Gather(net.Shape(net.input(x(5, 4), "rows")), 0)
    last, every = net.Loop(count, True, weights(4), body=loop_body(), outputs=2)
    assert_float_matches(net.model(last, every), net.samples(2))


def test_a_scan_is_written_out():
    body, net = Net(prefix="body_"), Net()
    total = body.Add(body.input(x(3)), body.input(x(3)))
    settings = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [1]}
    graph = body.graph(total, body.Relu(total))
    outputs = net.Scan(x(3), x(3, 5), body=graph, num_scan_inputs=1, outputs=2, **settings)
    assert_float_matches(net.model(*outputs), net.samples(2))


def test_sequences_fold_away():
    net = Net()
    items = net.SplitToSequence(x(3, 7), 3, axis=1)
    items = net.SequenceInsert(net.SequenceErase(items, 1), net.SequenceAt(items, -1), 0)
    assert_float_matches(net.model(net.ConcatFromSequence(items, axis=1)), net.samples(1))


def test_a_list_that_is_built_up_folds_away():
    net = Net()
    items = net.SequenceInsert(net.SequenceEmpty(), net.OptionalGetElement(net.Optional(x(2, 3))))
    pair = net.SequenceConstruct(net.SequenceAt(items, 0), weights(2, 3))
    count = net.Cast(net.SequenceLength(pair), to=TensorProto.FLOAT)
    scaled = net.Mul(net.ConcatFromSequence(pair, axis=-1, new_axis=1), count)
    chosen = net.Where(net.OptionalHasElement(net.Optional(scaled)), scaled, 0.0)
    assert_float_matches(net.model(chosen), net.samples(1))


def test_functions_are_inlined_with_their_attributes():
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"], name="inner")
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    opsets = [helper.make_opsetid("", 18)]
    function = helper.make_function("mine", "Leaky", ["a"], ["b"], [leaky], opsets, ["slope"])
    net = Net()
    result = net.node("mine.Leaky", net.node("mine.Leaky", x(2, 5), slope=0.5), slope=-0.3)
    assert_float_matches(net.model(result, functions=[function]), net.samples(1))


def test_unsorted_nodes_convert_and_dead_ones_are_ignored():
    net = Net()
    result = net.Exp(net.Relu(net.input(x(2, 5))))
    wanted = expected(net.model(result), net.samples(1))[0]
    net.node("mine.Unknown", result)
    net.nodes.reverse()
    program = mcu.Pipeline(net.model(result)).imported
    np.testing.assert_allclose(results(program, program.signature, net.samples(1))[0], wanted, 1e-5)


@pytest.mark.parametrize(("axes", "fused"), [([-1], 1), ([1, 2], 1), ([1], 0)])
def test_a_layer_norm_that_is_spelled_out_becomes_one_operator(axes, fused):
    net = Net(11)
    source = net.input(x(2, 4, 6))
    centred = net.Sub(source, net.ReduceMean(source, axes=axes))
    variance = net.ReduceMean(net.Pow(centred, 2.0), axes=axes)
    normal = net.Div(centred, net.Sqrt(net.Add(variance, 1e-3)))
    model = net.model(net.Add(net.Mul(normal, weights(6)), weights(4, 1)))
    counts = assert_float_matches(model, net.samples(2)).operator_counts()
    assert (counts["layer_norm"], counts["mul"]) == (fused, 1 - fused)


@pytest.mark.parametrize(("power", "fused"), [(2.0, 1), (4.0, 0)])
def test_the_layer_norm_of_keras_is_found_too(power, fused):
    net = Net(11)
    source = net.input(x(2, 4, 6))
    mean = net.ReduceMean(source, axes=[2])
    variance = net.Div(net.ReduceSum(net.Pow(net.Sub(source, mean), power), axes=[2]), 6.0)
    gain = net.Mul(net.Reciprocal(net.Sqrt(net.Add(variance, 1e-6))), weights(6))
    model = net.model(net.Add(net.Mul(source, gain), net.Sub(weights(1, 6), net.Mul(mean, gain))))
    assert assert_float_matches(model, net.samples(2)).operator_counts()["layer_norm"] == fused


def test_half_and_double_precision_are_read_as_float32():
    net = Net()
    result = net.MatMul(net.input(x(2, 3)), weights(3, 4).astype(np.float16))
    model = net.model(result)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    program, sample = mcu.Pipeline(model).imported, net.samples(1)[0]
    np.testing.assert_allclose(program.start()(sample)[0], sample[0] @ weights(3, 4), atol=2e-3)


AWKWARD = 'a*/\n#error "<b>x</b>,=1+1\\'


def test_commands_work_on_a_file_and_its_names_stay_text(tmp_path, monkeypatch, capsys):
    net = Net()
    hidden = net.Relu(net.Gemm(net.input(x(1, 8), AWKWARD), weights(8, 6), name=AWKWARD))
    onnx.save(net.model(net.Gemm(hidden, weights(6, 3), name="/head/Gemm")), tmp_path / "m.onnx")
    np.save(tmp_path / "data.npy", np.concatenate([sample[0] for sample in net.samples(32)]))
    monkeypatch.chdir(tmp_path)
    for command in (
        "compile m.onnx --target cortex-m4 --calibration data.npy -o out",
        "run out --inputs data.npy --simulator host",
        "debug out --inputs data.npy --simulator reference",
        "report out -o report.html",
    ):
        assert run_command(command.split()) == 0, capsys.readouterr()
    assert "/head/Gemm" in capsys.readouterr().out
    assert "<b>x</b>" not in (tmp_path / "report.html").read_text()
