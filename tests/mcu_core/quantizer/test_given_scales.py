"""Models that are already quantized keep their scales, and need no calibration."""

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from onnx import numpy_helper
from torch import nn

import mcu_core as mcu
from mcu_core import ir
from mcu_core.quantizer.given.stage import TITLE
from tests.support.onnx_models import Net, expected, shared_file, weights, x
from tests.support.stages import Model, distance, results

pytestmark = pytest.mark.filterwarnings("ignore")


def network():
    net = Net(21)
    image = net.Relu(net.Conv(x(1, 3, 8, 8), weights(8, 3, 3, 3), weights(8), pads=[0, 0, 1, 1]))
    inner = net.Conv(image, weights(8, 1, 3, 3), group=8, pads=[1] * 4)
    image = net.Add(image, net.Mul(inner, net.Sigmoid(inner)))
    pooled = [
        net.node(pool, image, kernel_shape=[3, 3], strides=[2, 2])
        for pool in ("MaxPool", "AveragePool")
    ]
    rows = net.Flatten(net.GlobalAveragePool(net.LeakyRelu(net.Concat(*pooled, axis=1))))
    rows = net.Add(net.MatMul(rows, weights(16, 12)), weights(12))
    model = net.model(net.Gemm(rows, weights(5, 12), weights(5), transB=1))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [1, 5]))
    return net, model


def quantized_by_onnxruntime(folder, form="QDQ", activations="QInt8", weight="QInt8", **settings):
    from onnxruntime import quantization

    net, model = network()
    feeds = iter({"x0": sample[0]} for sample in net.samples(16))
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(
        *(folder / "float.onnx", folder / "m.onnx", reader, quantization.QuantFormat[form]),
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weight],
        **settings,
    )
    return folder / "m.onnx", net.samples(24, seed=1)


def compiled(model, samples, calibration=None, **options):
    pipeline = mcu.Pipeline(model, samples[0], "cortex-m4", calibration, options=options)
    got = results(pipeline.lowered, pipeline.signature, samples)[0]
    return pipeline.lowered, got, pipeline.context.diagnostics.findings.get(TITLE, [])


def steps_apart(graph, got, wanted):
    return np.rint(np.abs(got - wanted) / graph.output_specs[0].scale)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_onnx_files_keep_their_scales_and_weights(form, activations, per_channel, tmp_path):
    # Without reduce_range, onnxruntime's own uint8 x int8 sums saturate on some x86 processors.
    settings = {"per_channel": per_channel, "reduce_range": activations == "QUInt8"}
    path, samples = quantized_by_onnxruntime(tmp_path, form, activations, **settings)
    pipeline, wanted = mcu.Pipeline(path, target="cortex-m4"), expected(path, samples)[0]
    graph = pipeline.lowered
    simulated, got = (
        results(x, pipeline.signature, samples)[0] for x in (pipeline.quantized, graph)
    )
    assert TITLE not in pipeline.context.diagnostics.findings
    assert steps_apart(graph, simulated, wanted).mean() < 0.05
    # Fixed-point rescaling rounds twice, and so now and then takes the other step.
    assert steps_apart(graph, got, wanted).max() <= 2
    stored = [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    scales = {float(values.item()) for values in stored if values.size == 1}
    assert {tensor.scale for op in graph.ops for tensor in op.outputs} <= scales
    (first,) = [values for values in stored if values.shape == (8, 3, 3, 3)]
    convolution = next(op for op in graph.ops if isinstance(op, ir.Conv2d))
    np.testing.assert_array_equal(convolution.weights, first.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"activations": "QInt16", "extra_options": {"ActivationSymmetric": True}},
        pytest.param({"activations": "QUInt16"}, marks=pytest.mark.slow),
        pytest.param({"extra_options": {"ActivationSymmetric": True}}, marks=pytest.mark.slow),
        {"weight": "QInt4", "per_channel": True},
        {"activations": "QUInt8", "weight": "QUInt8"},
    ],
    ids=str,
)
def test_other_number_types(settings, tmp_path):
    path, samples = quantized_by_onnxruntime(tmp_path, **settings)
    graph, got, findings = compiled(path, samples)
    is_asymmetric = settings.get("weight") == "QUInt8"
    assert any("weights rounded" in row["how"] for row in findings) == is_asymmetric
    assert distance(got, expected(path, samples)[0]) < (
        0.001 if "Int16" in str(settings) else 0.025
    )
    if settings.get("weight") == "QInt4":
        assert next(op for op in graph.ops if isinstance(op, ir.Conv2d)).weight_bits == 4


def test_what_lies_between_quantized_layers_is_bounded_without_calibration(tmp_path):
    kinds = ["Conv", "MatMul", "Gemm"]
    options = {"OpTypesToExcludeOutputQuantization": kinds}
    path, samples = quantized_by_onnxruntime(
        tmp_path, op_types_to_quantize=kinds, extra_options=options
    )
    _, got, findings = compiled(path, samples)
    assert all(row["how"] == "left in float: int16, for the worst case" for row in findings)
    assert findings and distance(got, expected(path, samples)[0]) < 0.01


def test_layers_that_are_not_quantized_at_all_need_calibration(tmp_path):
    path, samples = quantized_by_onnxruntime(tmp_path, op_types_to_quantize=["Conv"])
    with pytest.raises(mcu.McuError, match=r"only partly quantized: it has no scale for 'Gemm"):
        compiled(path, samples)
    for activations in ("auto", "int8"):
        _, got, findings = compiled(path, samples, samples, activations=activations)
        assert distance(got, expected(path, samples)[0]) < 0.02
        assert any(row["how"].endswith("calibrated") for row in findings)


def test_a_dynamically_quantized_file_is_calibrated(tmp_path):
    from onnxruntime import quantization

    net, model = network()
    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "m.onnx", reduce_range=True)
    samples = net.samples(24)
    _, got, _ = compiled(tmp_path / "m.onnx", samples, samples)
    assert distance(got, expected(tmp_path / "m.onnx", samples)[0]) < 0.04


def test_integer_inputs_and_outputs_stay_integers():
    net = Net()
    pixels = net.DequantizeLinear(x(1, 6, low=0, high=256, dtype="uint8"), 0.02, np.uint8(100))
    steps = np.int8([[-128, 5, 127, 0, -60, 33]]).T
    product = net.MatMul(pixels, net.DequantizeLinear(steps, 0.01))
    model, samples = net.model(net.QuantizeLinear(product, 0.05, np.uint8(120))), net.samples(32)
    graph, got, _ = compiled(model, samples)
    assert got.dtype == np.uint8
    assert np.abs(got.astype(int) - expected(model, samples)[0]).max() <= 1
    assert next(op for op in graph.ops if isinstance(op, ir.Linear)).weights.min() == -128


def rounded(net, value, scale, zero_point=0):
    grid = (scale, np.int8(zero_point))
    return net.DequantizeLinear(net.QuantizeLinear(value, *grid), *grid)


def test_a_quantized_choice():
    net, grids = Net(), [(scale, np.int8(3)) for scale in (0.02, 0.03, 0.025)]
    first, second = ((net.QuantizeLinear(x(8), *grid), *grid) for grid in grids[:2])
    chosen = net.node("com.microsoft.QLinearWhere", weights(8) > 0, *first, *second, *grids[2])
    model, samples = net.model(net.DequantizeLinear(chosen, *grids[2])), net.samples(4)
    graph, got, _ = compiled(model, samples)
    assert steps_apart(graph, got, expected(model, samples)[0]).max() <= 1


def test_a_quantized_attention_mask_still_masks():
    net = Net()
    masked = net.Add(rounded(net, x(4, 4), 0.02), np.triu(np.full((4, 4), -1e9, np.float32), 1))
    model = net.model(
        rounded(net, net.Softmax(rounded(net, masked, 1e9 / 255, 127)), 1 / 256, -128)
    )
    graph, got, _ = compiled(model, net.samples(2))
    assert steps_apart(graph, got, expected(model, net.samples(2))[0]).max() <= 1


def test_a_float_lstm_between_quantized_layers_needs_no_calibration():
    net = Net()
    sequence = net.LSTM(
        rounded(net, x(5, 1, 4), 0.02), weights(1, 24, 4), weights(1, 24, 6), hidden_size=6
    )
    model, samples = net.model(rounded(net, sequence, 0.005)), net.samples(4)
    assert distance(compiled(model, samples)[1], expected(model, samples)[0]) < 0.03


def test_without_data_a_result_that_is_far_off_is_reported():
    net = Net()
    spike = net.Exp(net.Mul(rounded(net, x(1, 8), 0.02), 12.0))  # its worst case dwarfs the rest
    model = net.model(rounded(net, net.Log(net.ReduceMean(spike)), 0.2))
    with pytest.raises(mcu.McuError, match="On random inputs, the output"):
        compiled(model, net.samples(1), strict=True)


def test_state_goes_round_on_the_files_scales():
    net = Net()
    sound, memory = net.input(x(1, 4)), net.input(x(1, 4), "memory")
    faded = rounded(net, net.Mul(rounded(net, memory, 0.04), 0.5), 0.02)
    total = rounded(net, net.Add(rounded(net, sound, 0.02), faded), 0.035)
    model, samples = net.model(rounded(net, net.Tanh(total), 0.01), total), net.samples(12)
    pipeline = mcu.Pipeline(model, target="cortex-m4", state={"memory": total})
    got = results(pipeline.lowered, pipeline.signature, [sample[:1] for sample in samples])[0]
    held = np.zeros((1, 4), np.float32)
    for result, sample in zip(got, samples, strict=True):
        (wanted,), (held,) = expected(model, [(sample[0], held)])
        np.testing.assert_allclose(result, wanted, atol=0.045)


@pytest.mark.parametrize("name", ["tum_micro_kws_qdq", "tum_micro_kws_qoperator"])
def test_the_quantized_files_of_the_corpus(name):
    saved = np.load(shared_file(f"corpus/{name}.expected.npz"))
    graph, got, findings = compiled(
        shared_file(f"corpus/{name}.onnx"), [(y,) for y in saved["in0"]]
    )
    assert not findings
    assert steps_apart(graph, got, saved["out0"]).max() <= 4


def converted_by_pt2e(**settings):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.Hardswish(), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        nn.Linear(16, 5),
    )
    samples = [(torch.randn(1, 3, 8, 8),) for _ in range(16)]
    quantizer = xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(**settings))
    observed = prepare_pt2e(torch.export.export(model.eval(), samples[0]).module(), quantizer)
    for sample in samples:
        observed(*sample)
    converted = convert_pt2e(observed)
    return converted, samples, np.stack([converted(*x).detach().numpy() for x in samples])


def test_a_module_with_pt2es_operators_keeps_its_scales():
    ops, steps = torch.ops.quantized_decomposed, torch.tensor([[100, -7], [3, -128]]).to(torch.int8)

    def rounded(value, *grid):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(value, *grid), *grid)

    def forward(m, value):
        weight = ops.dequantize_per_tensor(m.steps, 0.01, 0, -128, 127, torch.int8)
        product = nn.functional.linear(rounded(value, 1 / 64, 3, -128, 127, torch.int8), weight)
        return rounded(product, 1 / 32, 0, 0, 127, torch.uint8)

    graph = mcu.Pipeline(Model(forward, steps=steps), torch.ones(1, 2), "cortex-m4").lowered
    (linear,) = graph.ops
    np.testing.assert_array_equal(linear.weights, steps)
    assert (graph.inputs[0].scale, graph.inputs[0].zero_point) == (1 / 64, 3)
    assert (linear.output.scale, linear.output.zero_point, linear.clamp) == (1 / 32, 0, (0, 127))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "ethos-u55-128"])
def test_a_pt2e_module_and_its_file_keep_their_scales(target, tmp_path):
    model, samples, wanted = converted_by_pt2e(is_per_channel=True)
    torch.export.save(torch.export.export(model, samples[0]), tmp_path / "m.pt2")
    for source in (model, tmp_path / "m.pt2"):
        build = mcu.compile(source, samples[0], target)
        with build.runner(simulator="reference") as runner:
            got = np.stack([runner.run(*sample) for sample in samples])
        assert np.abs(got - wanted).max() <= 1.01 * build.signature.outputs[0].scale


@pytest.mark.slow
def test_a_dynamically_quantized_pt2e_module_is_calibrated():
    model, samples, wanted = converted_by_pt2e(is_per_channel=True, is_dynamic=True)
    assert distance(compiled(model, samples, samples)[1], wanted) < 0.03
