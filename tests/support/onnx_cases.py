"""One-node ONNX models that cover each operator's attributes."""

import itertools
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.support.onnx_models import Net, weights, x

CASES = []


@dataclass(frozen=True)
class Case:
    operator: str
    inputs: tuple
    opset: int
    attributes: dict

    def build(self):
        net = Net(self.opset)
        results = net.node(self.operator, *self.inputs, **self.attributes)
        return net, net.model(*([results] if isinstance(results, str) else results))

    def __str__(self):
        shown = [f"{k}={v}" for k, v in self.attributes.items() if len(str(v)) < 24]
        return "-".join([self.operator, str(self.opset), *shown]).replace(" ", "")


def case(operators, *inputs, opset=18, **attributes):
    CASES.extend(Case(name, inputs, opset, attributes) for name in operators.split())


ROWS, CUBE, LINE, IMAGE = x(3, 8), x(2, 4, 6), x(1, 4, 11), x(1, 4, 7, 8)
VOLUME, POSITIVE = x(1, 2, 5, 6, 4), x(3, 8, low=0.5, high=3)
TRUTH = x(3, 8, low=0, high=2, dtype="bool")


def indices(*shape, high, low=0):
    return x(*shape, low=low, high=high, dtype="int64")


# Elementwise
case("Abs Asinh Atan Ceil Cos Erf Exp Floor HardSwish Identity Mish Neg Relu Round Sigmoid", ROWS)
case("Cosh Sinh Sign Sin Softplus Softsign Tanh Elu Selu Celu HardSigmoid LeakyRelu", ROWS)
case("ThresholdedRelu Shrink Dropout IsNaN IsInf", ROWS)
case("Acos Asin Atanh Tan", x(3, 8, low=-0.8, high=0.8))
case("Log Reciprocal Sqrt", POSITIVE)
case("Acosh", x(3, 8, low=1.2, high=3))
case("Elu Celu LeakyRelu ThresholdedRelu", ROWS, alpha=0.3)
case("Selu", ROWS, alpha=1.2, gamma=0.7)
case("HardSigmoid", ROWS, alpha=1 / 6)
case("Shrink", ROWS, bias=0.2, lambd=0.7)
case("Swish", ROWS, opset=24, alpha=1.5)
case("Gelu", ROWS, opset=20)
case("Gelu", ROWS, opset=20, approximate="tanh")
case("com.microsoft.Gelu", ROWS)
case("Clip", ROWS, opset=7, min=-0.5)
case("Clip", ROWS, 0.0, 1.5)
case("Clip", ROWS, None, 0.5)
case("Clip", ROWS, x(low=-1, high=0), 1.0)
for other in (ROWS, x(8), x(3, 1), weights(8), weights(2, 3, 8), 0.5):
    case("Add Sub Mul Max Min", ROWS, other)
case("Sub Div", weights(3, 8), POSITIVE)
case("Div", ROWS, POSITIVE)
case("Div Mod", indices(12, low=-9, high=9), 4)
case("Mod", ROWS, 0.9, fmod=1)
case("BitwiseAnd BitwiseOr BitwiseXor", x(9, low=0, high=99, dtype="uint8"), np.uint8(21))
case("BitShift", x(9, low=0, high=99, dtype="uint8"), np.uint8(2), direction="RIGHT")
case("Sum Mean Max Min", ROWS, ROWS, x(8))
case("Pow", ROWS, 2.0)
case("Pow", ROWS, [[[3]]])
case("Pow", POSITIVE, -0.5)
case("Pow", 2.0, ROWS)
case("Less LessOrEqual Greater GreaterOrEqual", ROWS, x(8))
case("Equal", indices(3, 8, high=4), 2)
case("And Or Xor", TRUTH, TRUTH)
case("Not", TRUTH)
case("Where", TRUTH, ROWS, x(8))
case("Where", weights(8) > 0, ROWS, 0.0)
case("Where", np.ones((2, 1, 1), bool), ROWS, 0.0)
case("Cast", x(3, 8, low=0, high=256, dtype="uint8"), to=TensorProto.FLOAT)
case("Cast", TRUTH, to=TensorProto.FLOAT)
case("Cast", ROWS, to=TensorProto.INT32)
case("CastLike", TRUTH, 1.0)
for slopes in (weights(1), weights(4, 1, 1), weights(8), weights(4, 7, 8)):
    case("PRelu", IMAGE, slopes)

# Movement
case("Reshape", CUBE, [0, -1, 3])
case("Reshape", CUBE, [6, 8], allowzero=1)
for axis in (0, 2, -1, 3):
    case("Flatten", CUBE, axis=axis)
case("Squeeze", x(1, 3, 1, 4))
case("Squeeze", x(1, 3, 1, 4), [-2])
case("Squeeze", x(1, 3, 1, 4), opset=11, axes=[0])
case("Unsqueeze", ROWS, [-1, 0])
case("Unsqueeze", ROWS, opset=7, axes=[1, 2])
case("Transpose", CUBE)
case("Transpose", IMAGE, perm=[0, 2, 3, 1])
case("Concat", CUBE, weights(2, 4, 3), CUBE, axis=-1)
case("Split", ROWS, [1, 7], axis=1, outputs=2)
case("Split", ROWS, axis=1, num_outputs=3, outputs=3)
case("Split", ROWS, opset=11, axis=-1, split=[5, 3], outputs=2)
case("Split", CUBE, opset=13, outputs=2)
case("Slice", CUBE, opset=9, starts=[1, -4], ends=[9, -1], axes=[1, 2])
case("Slice", CUBE, [0, 1], [1, 2**63 - 1])
case("Slice", CUBE, [-1, 1], [-(2**63), 6], [1, -1], [-1, 2])
case("Slice", CUBE, [9], [0], [2], [-2])
case("Expand", x(3, 1), [2, 1, 4])
case("Tile", ROWS, [2, 3])
for mode in ("constant", "reflect", "edge", "wrap"):
    case("Pad", IMAGE, [0, 1, 2, 0, 0, 0, 1, 3], opset=19, mode=mode)
case("Pad", CUBE, [2, -1], 0.5, [-1])
case("Pad", CUBE, opset=7, pads=[0, 1, 0, 1, 0, 2], value=-1.0)
case("DepthToSpace", x(1, 8, 3, 2), blocksize=2)
case("DepthToSpace", x(1, 8, 3, 2), blocksize=2, mode="CRD")
case("SpaceToDepth", x(1, 2, 4, 6), blocksize=2)
case("Trilu", CUBE, 1)
case("Trilu", CUBE, upper=0)
case("ReverseSequence", CUBE, [4, 2], batch_axis=0, time_axis=1)
case("CenterCropPad", IMAGE, [9, 5], axes=[2, 3])
case("Col2Im", x(1, 8, 9), [5, 4], [2, 2], pads=[1, 0, 0, 0], strides=[2, 1])

# Indices
case("Gather", CUBE, -1, axis=1)
case("Gather", CUBE, [[0, 5], [-2, 1]], axis=2)
case("Gather", weights(10, 6), indices(2, 5, high=10))
case("Gather", CUBE, indices(low=-4, high=4), axis=1)
case("GatherElements", x(2, 3), [[2, -3], [1, 1]], axis=1)
case("GatherElements", x(2, 3), indices(2, 2, high=3), axis=1)
case("GatherND", CUBE, [[0, 1], [1, -1]])
case("GatherND", CUBE, [[3], [1]], batch_dims=1)
case("GatherND", CUBE, indices(3, 2, high=2))
case("ScatterND", CUBE, [[[1, 1], [1, 2]]], x(1, 2, 6))
case("ScatterND", CUBE, [[1, 3], [0, -4]], x(2, 6))
case("ScatterND", ROWS, indices(1, 1, high=3), x(1, 8))
for reduction in ("add", "mul", "max", "min"):
    case("ScatterND", ROWS, [[2], [0]], x(2, 8), reduction=reduction)
    case("ScatterND", ROWS, [[2], [0], [2], [2], [0]], x(5, 8), reduction=reduction)
    case("ScatterND", ROWS, [[2, 1], [0, 7], [2, 1]], x(3), reduction=reduction)
case("ScatterElements", ROWS, [[1, -1], [0, 2]], x(2, 2), axis=1)
case("ScatterElements", ROWS, indices(3, 1, high=8), x(3, 1), axis=1)
case("Scatter", ROWS, [[1, 2]], x(1, 2), opset=9)
case("TensorScatter", x(1, 2, 6, 4), x(1, 2, 1, 4), indices(1, high=6), opset=24)
case("Compress", ROWS, [True, False, True], axis=0)
case("OneHot", indices(2, 3, high=5), 5, [0.0, 1.0], axis=1)

# Reductions
for name in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"):
    case(f"Reduce{name}", CUBE, [0, -1], keepdims=0)
    case(f"Reduce{name}", CUBE, opset=11, axes=[1])
case("ReduceMean ReduceMax", CUBE)
case("ReduceSum", CUBE, noop_with_empty_axes=1)
case("ReduceLogSum", POSITIVE, [1])
case("ReduceProd", x(3, 7, low=0.7, high=1.3), [1])
case("ArgMax ArgMin", CUBE, axis=1, keepdims=0)
case("ArgMax", CUBE, axis=-1, select_last_index=1)
case("TopK", ROWS, [1], outputs=2)
case("TopK", ROWS, [3], largest=0, outputs=2)
case("TopK", ROWS, opset=9, k=2, axis=0, outputs=2)
case("CumSum", CUBE, 1)
case("CumSum", CUBE, -1, exclusive=1, reverse=1)

# Normalisations
for opset, axis in ((11, 1), (11, -1), (13, 1), (13, -1)):
    case("Softmax LogSoftmax Hardmax", CUBE, opset=opset, axis=axis)
case("Softmax", CUBE, opset=7)
STATISTICS = (weights(4), weights(4)[::-1], weights(4) * 2, weights(4) ** 2 + 0.5)
case("BatchNormalization", IMAGE, *STATISTICS, epsilon=0.01)
case("BatchNormalization", x(3, 4), *STATISTICS, opset=7)
case("InstanceNormalization", IMAGE, *STATISTICS[:2])
case("GroupNormalization", IMAGE, *STATISTICS[:2], opset=21, num_groups=2)
case("LayerNormalization", ROWS, weights(8), weights(8))
case("LayerNormalization", CUBE, weights(4, 6), axis=1, epsilon=0.1)
case("LayerNormalization", ROWS, x(8), x(8), outputs=3)
case("RMSNormalization", ROWS, weights(8), opset=23)
case("MeanVarianceNormalization", IMAGE)
case("LpNormalization", ROWS)
case("LpNormalization", CUBE, axis=1, p=1)
case("LRN", IMAGE, size=3, alpha=0.5)

# Convolutions and products
KERNEL, BIAS = weights(6, 4, 3, 2), weights(6)
case("Conv", IMAGE, KERNEL, BIAS, pads=[1, 1, 1, 1])
case("Conv", IMAGE, KERNEL, pads=[2, 0, 0, 1], strides=[2, 1], dilations=[1, 3])
case("Conv", IMAGE, KERNEL, x(6), opset=7, kernel_shape=[3, 2])
case("Conv", IMAGE, weights(8, 1, 3, 3), group=4)
case("Conv", LINE, weights(6, 2, 3), BIAS, group=2, pads=[4, 0], dilations=[2])
case("Conv", VOLUME, weights(4, 1, 2, 3, 2), group=2, pads=[1, 1, 0, 0, 1, 1], strides=[2, 1, 1])
SPREAD = weights(4, 6, 3, 2)
for mode in ("SAME_UPPER", "SAME_LOWER", "VALID"):
    case("Conv", IMAGE, KERNEL, auto_pad=mode, strides=[3, 1])
    case("ConvTranspose", IMAGE, SPREAD, BIAS, auto_pad=mode, strides=[2, 2])
    case("MaxPool AveragePool", IMAGE, auto_pad=mode, kernel_shape=[2, 3], strides=[1, 2])
case("ConvTranspose", IMAGE, SPREAD, BIAS, strides=[2, 3], pads=[1] * 4, output_padding=[1, 2])
case("ConvTranspose", IMAGE, SPREAD, pads=[2, 0, 0, 1], dilations=[2, 1])
case("ConvTranspose", IMAGE, SPREAD, BIAS, strides=[2, 2], output_shape=[14, 17])
case("ConvTranspose", LINE, weights(4, 3, 4), BIAS, group=2, strides=[2], pads=[1, 1])
for left, right in (
    *((CUBE, weights(6, 5)), (CUBE, weights(2, 6, 5)), (weights(5, 4), CUBE)),
    *((CUBE, x(6, 3)), (x(4), CUBE), (CUBE, weights(6)), (x(2, 1, 3, 4), x(3, 4, 2))),
):
    case("MatMul", left, right)
case("Gemm", ROWS, weights(5, 8), weights(5), transB=1)
case("Gemm", ROWS, weights(3, 5), weights(8, 1), transA=1, alpha=0.5, beta=2.0)
case("Gemm", ROWS, x(8, 2), x(3, 2), alpha=0.3)
case("Gemm", ROWS, weights(8, 2))
case("Einsum", CUBE, weights(6, 3), equation="bij, jk -> bik")
case("Einsum", CUBE, CUBE, equation="...id,...jd->...ij")
case("Einsum", CUBE, equation="bij->jb")
HEADS = x(1, 2, 5, 4)
case("Attention", HEADS, HEADS, HEADS, opset=23, is_causal=1)
case("Attention", HEADS, HEADS, HEADS, weights(5, 5), opset=23, scale=0.3, softcap=2.0)
case("Attention", x(1, 3, 8), x(1, 5, 4), x(1, 5, 4), opset=23, q_num_heads=2, kv_num_heads=1)
case("Attention", HEADS, HEADS, HEADS, None, HEADS, HEADS, opset=23, outputs=3)
case("RotaryEmbedding", HEADS, weights(9, 2), weights(9, 2), [[0, 1, 2, 3, 4]], opset=23)

# Pools
for geometry in (
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 0, 1, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [3, 4], "pads": [2, 0, 0, 3]},
    {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 2, 0, 1]},
):
    case("MaxPool AveragePool LpPool", IMAGE, opset=19, **geometry)
    case("AveragePool", IMAGE, opset=19, count_include_pad=1, **geometry)
case("MaxPool AveragePool", LINE, opset=7, kernel_shape=[3], strides=[2], pads=[1, 0])
case("MaxPool AveragePool", VOLUME, kernel_shape=[2, 2, 2], strides=[2, 2, 1])
case("MaxPool", x(1, 2, 6, 6, low=0, high=256, dtype="uint8"), kernel_shape=[2, 2])
case("GlobalAveragePool GlobalMaxPool GlobalLpPool", IMAGE)
case("GlobalAveragePool", LINE)

# Resizing
TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
for mode, transform in itertools.product(("nearest", "linear", "cubic"), TRANSFORMS):
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    case("Resize", IMAGE, None, [1.0, 1.0, 2.0, 2.0], **settings)
    case("Resize", IMAGE, None, None, [1, 4, 10, 5], **settings)
for rounding in ("round_prefer_ceil", "floor", "ceil"):
    case("Resize", IMAGE, None, [1.0, 1.0, 1.5, 0.5], nearest_mode=rounding)
case("Resize", IMAGE, None, [1.0, 1.0, 1.7, 0.6], mode="linear")
case("Resize", LINE, None, [1.0, 1.0, 3.0], mode="linear")
case("Resize", IMAGE, None, [1.0, 2.0, 2.0, 1.0], mode="linear")
case("Resize", IMAGE, None, None, [3, 4], axes=[2, 3], mode="linear", antialias=1)
case("Resize", IMAGE, None, None, [9, 16], axes=[2, 3], keep_aspect_ratio_policy="not_larger")
case("Resize", IMAGE, None, [1.0, 1, 2, 2], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
CROP = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
case("Resize", IMAGE, [0, 0, 0.2, 0.1, 1, 1, 0.9, 0.8], None, [1, 4, 4, 4], **CROP)
case("Resize", IMAGE, [1.0, 1.0, 0.6, 2.5], opset=10)
case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 3.0])
case("Upsample", IMAGE, [1.0, 1.0, 2.0, 2.0], opset=9, mode="linear")


# Recurrent layers
def recurrent(kind, directions=1, states=False, peepholes=False, **attributes):
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * 6
    parameters = [weights(directions, rows, n) for n in (4, 6)] + [weights(directions, 2 * rows)]
    count = 2 if kind == "LSTM" else 1
    rest = [x(directions, 2, 6, low=-1, high=1) if states else None] * count
    rest += [weights(directions, 18)] if peepholes else []
    lengths = np.full(2, 5, np.int32) if states else None
    inputs = (x(5, 2, 4), *parameters, lengths, *rest)
    case(kind, *inputs, hidden_size=6, outputs=1 + count, **attributes)


for kind, settings in (("LSTM", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})):
    recurrent(kind, **settings)
    recurrent(kind, 2, states=True, direction="bidirectional", **settings)
    recurrent(kind, direction="reverse", **settings)
    recurrent(kind, clip=0.8, **settings)
recurrent("GRU", states=True)
recurrent("RNN", activations=["Relu"])
recurrent("LSTM", peepholes=True)
recurrent("LSTM", input_forget=1)
HARD = {"activation_alpha": [0.2], "activation_beta": [0.5]}
recurrent("LSTM", activations=["HardSigmoid", "Tanh", "Softsign"], **HARD)

# Fourier transforms
case("DFT", x(2, 16, 1), onesided=1)
case("DFT", x(2, 3, 12, 1), 16, opset=20)
case("DFT", x(2, 8, 3, 2), None, 1, opset=20, inverse=1)
case("DFT", x(2, 9, 2), opset=20, inverse=1, onesided=1)
case("STFT", x(1, 64, 1), 8, np.hanning(16).astype(np.float32))
case("STFT", x(2, 64, 1), 10, None, 20, onesided=0)

# scikit-learn
ML, COEFFICIENTS = "ai.onnx.ml.", weights(24).tolist()
case(ML + "Scaler", ROWS, offset=COEFFICIENTS[:8], scale=COEFFICIENTS[8:16])
case(ML + "Binarizer", ROWS, threshold=0.4)
case(ML + "Imputer", ROWS, imputed_value_floats=[1.0], replaced_value_float=np.nan)
for norm in ("L1", "L2", "MAX"):
    case(ML + "Normalizer", POSITIVE, norm=norm)
case(ML + "ArrayFeatureExtractor", ROWS, [5, 0])
case(ML + "FeatureVectorizer", ROWS, x(3, 2), inputdimensions=[8, 2])
case(ML + "LinearRegressor", ROWS, coefficients=COEFFICIENTS, intercepts=[1.0, 0, 2], targets=3)
for transform in ("NONE", "LOGISTIC", "SOFTMAX"):
    settings = {"coefficients": COEFFICIENTS, "intercepts": [0.5, 0, -0.5], "outputs": 2}
    settings |= {"classlabels_ints": [7, -1, 300], "post_transform": transform}
    case(ML + "LinearClassifier", ROWS, **settings)

# Each of these makes a constant, to which the test adds an input.
CONSTANTS = [
    Case("Constant", (), 18, {"value_floats": [1.0, 2.0]}),
    Case("Constant", (), 18, {"value": numpy_helper.from_array(weights(2, 2).astype(np.float16))}),
    Case("Shape", (CUBE,), 18, {"start": -2}),
    Case("Size", (CUBE,), 18, {}),
    Case("ConstantOfShape", ([2, 3],), 9, {"value": numpy_helper.from_array(np.array([7]))}),
    Case("Range", (10, 3, -3), 18, {}),
    Case("Range", (0.5, 2.0, 0.4), 18, {}),
    Case("EyeLike", (ROWS,), 18, {"k": 1}),
    Case("NonZero", (weights(3, 3) > 0,), 18, {}),
    Case("Div", ([-7, 7], 2), 18, {}),
    Case("Mod", ([-7, 7], 3), 18, {}),
    Case("ReduceProd", ([2, 3, 4],), 18, {}),
    Case("OneHot", ([1, -1, 9], 4, [0.0, 2.0]), 18, {}),
    Case("HannWindow", (8,), 18, {}),
    Case("HammingWindow", (8,), 18, {"periodic": 0}),
    Case("BlackmanWindow", (8,), 18, {}),
    Case("MelWeightMatrix", (8, 64, 8000, 50.0, 3900.0), 18, {}),
]
