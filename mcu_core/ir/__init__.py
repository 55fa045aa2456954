"""The integer graph. Provisional: these classes are outside the compatibility promise."""

from mcu_core.ir.fixed_point import Rescale
from mcu_core.ir.graph import Graph, Interpreter, State
from mcu_core.ir.ops.base import GraphError, Op, Rescaling
from mcu_core.ir.ops.elementwise import Add, Lookup, Maximum, Minimum, Mul, Prelu, Requantize
from mcu_core.ir.ops.fused import ConvAdd
from mcu_core.ir.ops.movement import Concat, Gather, Pad, Reshape, Slice, Transpose
from mcu_core.ir.ops.normalization import LayerNorm, LogSoftmax, Softmax
from mcu_core.ir.ops.pooling import Argmax, AvgPool, MaxPool, Pool, ReduceMax, ReduceSum, Resample
from mcu_core.ir.ops.recurrent import Gru, Lstm, Projection, Recurrent
from mcu_core.ir.ops.weighted import (
    Conv2d,
    DepthwiseConv2d,
    Linear,
    Matmul,
    TransposeConv2d,
    Weighted,
)
from mcu_core.ir.ops.window import Window
from mcu_core.ir.tensor import Tensor

__all__ = [
    "Add",
    "Argmax",
    "AvgPool",
    "Concat",
    "Conv2d",
    "ConvAdd",
    "DepthwiseConv2d",
    "Gather",
    "Graph",
    "GraphError",
    "Gru",
    "Interpreter",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "Lookup",
    "Lstm",
    "Matmul",
    "MaxPool",
    "Maximum",
    "Minimum",
    "Mul",
    "Op",
    "Pad",
    "Pool",
    "Prelu",
    "Projection",
    "Recurrent",
    "ReduceMax",
    "ReduceSum",
    "Requantize",
    "Resample",
    "Rescale",
    "Rescaling",
    "Reshape",
    "Slice",
    "Softmax",
    "State",
    "Tensor",
    "Transpose",
    "TransposeConv2d",
    "Weighted",
    "Window",
]
