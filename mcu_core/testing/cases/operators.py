"""One operator at a time, with odd shapes, strides, paddings, batch sizes and zero points."""

import torch
import torch.nn.functional as F
from torch import nn

from mcu_core.testing.cases.base import CHAIN, Group, Input, Net, filled, function, trained_norm

case = Group("operator")
IMAGE = (1, 5, 7, 9)
WIDE = Input((2, 3, 37), -4, 4)

case.feature = "Conv2d"
case("conv2d_3x3", lambda: nn.Conv2d(5, 7, 3, padding=1), IMAGE)
case("conv2d_1x1", lambda: nn.Conv2d(17, 33, 1), Input((1, 17, 3, 5), 0, 6))
case("conv2d_first_layer", lambda: nn.Conv2d(3, 16, 3, 2, 1), Input((1, 3, 15, 16), 0, 1))
case("conv2d_one_channel", lambda: nn.Conv2d(1, 9, (10, 4), 2, (5, 1)), (1, 1, 21, 10))
case("conv2d_uneven_stride", lambda: nn.Conv2d(5, 6, (2, 3), (3, 1), (0, 2), bias=False), IMAGE)
case("conv2d_stride_4", lambda: nn.Conv2d(3, 8, 5, 4), (1, 3, 18, 14))
case("conv2d_dilated", lambda: nn.Conv2d(5, 4, 3, padding=(2, 1), dilation=(2, 3)), IMAGE)
case("conv2d_batch", lambda: nn.Conv2d(4, 5, 3, padding=1), Input((3, 4, 5, 4), -3, 0))
case("conv2d_same_even", lambda: nn.Conv2d(5, 4, (4, 2), padding="same"), IMAGE)
case("conv2d_whole_image", lambda: nn.Conv2d(5, 11, (7, 9)), IMAGE)
case("conv2d_relu6", lambda: nn.Sequential(nn.Conv2d(5, 8, 3), nn.ReLU6()), Input(IMAGE, -9, 9))

case.feature = "Grouped and depthwise convolution"
case("conv2d_grouped", lambda: nn.Conv2d(6, 9, 3, groups=3), (1, 6, 6, 5))
case("depthwise_3x3", lambda: nn.Conv2d(19, 19, 3, 1, 1, groups=19), Input((1, 19, 6, 5), 0, 4))
case("depthwise_stride_2", lambda: nn.Conv2d(16, 16, 3, 2, 1, groups=16), (2, 16, 7, 8))
case("depthwise_5x5_dilated", lambda: nn.Conv2d(5, 5, 5, padding=4, dilation=2, groups=5), IMAGE)
case("depthwise_multiplier", lambda: nn.Conv2d(5, 15, (3, 2), groups=5), IMAGE)

case.feature = "Conv1d"
case("conv1d", lambda: nn.Conv1d(6, 7, 5, 2, 2), (2, 6, 23))
case("conv1d_depthwise", lambda: nn.Conv1d(9, 9, 7, groups=9), (1, 9, 20))
case(
    "conv1d_causal",
    lambda: nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 5, 3, dilation=2)),
    (1, 4, 17),
)

case.feature = "Transposed convolution"
case("conv_transpose2d", lambda: nn.ConvTranspose2d(5, 3, 3, 2, 1, output_padding=1), IMAGE)
case("conv_transpose2d_grouped", lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2), (1, 4, 3, 5))
case("conv_transpose1d", lambda: nn.ConvTranspose1d(3, 5, 4, 2, 1), (1, 3, 9))

case.feature = "Linear"
case("linear", lambda: nn.Linear(67, 13), (1, 67))
case("linear_batch", lambda: nn.Linear(16, 33, bias=False), Input((5, 16), 0, 2))
case("linear_rank_3", lambda: nn.Linear(7, 5), Input((2, 3, 7), -2, 0))
case("linear_after_flatten", lambda: nn.Sequential(nn.Flatten(), nn.Linear(315, 10)), IMAGE)

case.feature = "Matmul"
case("matmul", function(torch.matmul), (5, 7), (7, 3))
case("matmul_batch", function(lambda a, b: a @ b.transpose(1, 2)), (3, 4, 9), (3, 5, 9))

case.feature = "Batch norm"
case(
    "batch_norm_folded",
    lambda: nn.Sequential(nn.Conv2d(5, 6, 3), trained_norm(nn.BatchNorm2d(6)), nn.ReLU()),
    IMAGE,
)
case("batch_norm_alone", lambda: trained_norm(nn.BatchNorm2d(5)), IMAGE)

case.feature = "Max pool"
case("max_pool2d", lambda: nn.MaxPool2d(2), (2, 17, 6, 7))
case("max_pool2d_padded", lambda: nn.MaxPool2d(3, 2, 1), Input(IMAGE, -3, -1))
case("max_pool2d_ceil", lambda: nn.MaxPool2d((2, 3), 2, ceil_mode=True), (1, 5, 7, 8))
case("max_pool2d_dilated", lambda: nn.MaxPool2d(2, 1, dilation=2), IMAGE)
case("max_pool1d", lambda: nn.MaxPool1d(4), (1, 6, 23))
case("adaptive_max_pool2d", lambda: nn.AdaptiveMaxPool2d((2, 3)), (1, 5, 8, 9))

case.feature = "Average pool"
case("avg_pool2d", lambda: nn.AvgPool2d((3, 2), (2, 1)), (2, 5, 7, 9))
case("avg_pool2d_counts_padding", lambda: nn.AvgPool2d(3, 1, 1), IMAGE)
case("avg_pool2d_skips_padding", lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE)
case("avg_pool2d_ceil", lambda: nn.AvgPool2d(2, ceil_mode=True), IMAGE)
case("avg_pool1d", lambda: nn.AvgPool1d(5, 3), (1, 6, 23))
case("global_avg_pool", lambda: nn.AdaptiveAvgPool2d(1), (1, 19, 25, 5))
case("adaptive_avg_pool2d_uneven", lambda: nn.AdaptiveAvgPool2d((3, 4)), IMAGE)

case.feature = "Mean, sum, amax"
case("mean_spatial", function(lambda x: x.mean((2, 3))), IMAGE)
case("mean_channels", function(lambda x: x.mean(1, keepdim=True)), IMAGE)
case("sum", function(lambda x: x.sum(-1)), (2, 5, 11))
case("amax", function(lambda x: x.amax((1, 3))), IMAGE)

case.feature = "Argmax"
case("argmax", function(lambda x: x.argmax(1)), (6, 5))

case.feature = "Add, sub"
case("add", function(torch.add), IMAGE, Input(IMAGE, 0, 5))
case("add_relu", function(lambda a, b: F.relu(a + b)), (3, 37), Input((3, 37), -2, 1))
case("add_broadcast", function(torch.add), (2, 5, 1, 9), (5, 7, 1))
case("add_to_itself", function(lambda x: x + x), (1, 35))
case("add_constant", lambda: Net(lambda m, x: x + m.offset, offset=torch.randn(5, 1, 1)), IMAGE)
case("sub", function(torch.sub), Input((4, 19), 0, 3), Input((4, 19), -0.1, 0.2))
case("sub_from_scalar", function(lambda x: 1 - x), (4, 19))

case.feature = "Mul, div"
case("mul", function(torch.mul), IMAGE, Input(IMAGE, -2, 0.5))
case("mul_broadcast", function(torch.mul), IMAGE, Input((1, 5, 1, 1), 0, 1))
case("mul_scalar", function(lambda x: x * -0.37), (3, 21))
case("div_constant", lambda: Net(lambda m, x: x / m.by, by=torch.rand(21) + 0.5), (3, 21))
case("div", function(torch.div), (3, 21), Input((3, 21), 1, 3), tolerance=CHAIN)

case.feature = "Minimum, maximum"
case("minimum", function(torch.minimum), (3, 21), Input((3, 21), -2, 1))
case("maximum_broadcast", function(torch.maximum), IMAGE, (1, 5, 1, 1))

case.feature = "ReLU, clamp, leaky ReLU, PReLU"
case("relu", nn.ReLU, WIDE)
case("clamp", function(lambda x: x.clamp(-1.5, 2.5)), WIDE)
case("leaky_relu", lambda: nn.LeakyReLU(0.2), WIDE)
case("prelu", lambda: filled(nn.PReLU(5), weight=(-0.3, 0.6)), IMAGE)

case.feature = "Functions of one value"
case("sigmoid", nn.Sigmoid, WIDE)
case("tanh", nn.Tanh, WIDE)
case("silu", nn.SiLU, WIDE)
case("gelu", nn.GELU, WIDE)
case("elu", nn.ELU, WIDE)
case("hardswish", nn.Hardswish, WIDE)
case("hardsigmoid", nn.Hardsigmoid, WIDE)
case("abs", function(torch.abs), WIDE)
case("square", function(torch.square), WIDE)
case("exp", function(torch.exp), (3, 37))
case("log_of_sqrt", function(lambda x: x.sqrt().log()), Input((3, 37), 1, 6), tolerance=CHAIN)

case.feature = "Softmax, log-softmax"
case("softmax", lambda: nn.Softmax(-1), Input((3, 10), -3, 3))
case("softmax_channels", lambda: nn.Softmax(1), Input(IMAGE, -3, 3))
case("log_softmax", lambda: nn.LogSoftmax(1), Input((3, 10), -3, 3))

case.feature = "Reshape, permute, expand"
case("view", function(lambda x: x.view(5, 63)), IMAGE)
case("transpose", function(lambda x: x.transpose(1, 2).contiguous()), (3, 17, 6))
case("expand", function(lambda x: x.expand(2, 4, 7)), (2, 1, 7))
case("channel_shuffle", lambda: nn.ChannelShuffle(3), (1, 6, 3, 5))

case.feature = "Cat, stack"
case("cat_channels", function(lambda a, b: torch.cat([a, b], 1)), IMAGE, Input((1, 2, 7, 9), 0, 4))
case("cat_last", function(lambda a, b: torch.cat([a, b, a], -1)), (2, 3, 5), (2, 3, 2))
case("stack", function(lambda a, b: torch.stack([a, b], 1)), (3, 5), (3, 5))

case.feature = "Slice, select, split"
case("slice_strided", function(lambda x: x[:, 1:4, ::2, 1::3].contiguous()), IMAGE)
case("select", function(lambda x: x[:, :, -1].contiguous()), (2, 7, 5))
case("chunk", function(lambda x: tuple(y.contiguous() for y in x.chunk(3, 1))), (2, 8, 3))

case.feature = "Constant padding"
case("pad", function(lambda x: F.pad(x, (1, 2, 0, 3))), Input(IMAGE, 0.5, 2))
case("pad_value", function(lambda x: F.pad(x, (2, 0, 1, 1), value=-0.5)), (2, 3, 5))

case.feature = "Upsampling"
case("upsample_nearest", lambda: nn.Upsample(scale_factor=2), IMAGE)
case("upsample_nearest_uneven", lambda: nn.Upsample((10, 13)), IMAGE)
case("upsample_bilinear", lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE)
case("upsample_corners", lambda: nn.Upsample((13, 17), mode="bilinear", align_corners=True), IMAGE)

case.feature = "Embedding"
case("embedding", lambda: nn.Embedding(23, 7), Input((2, 5), 0, 23, dtype="int64"))

case.feature = "LSTM, GRU"
case("lstm", lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(5, 7)), (4, 2, 5), tolerance=CHAIN)
case("gru", lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(5, 7)), (4, 1, 5), tolerance=CHAIN)
case("gru_cell", lambda: nn.GRUCell(5, 9), (2, 5), Input((2, 9), -1, 1), tolerance=CHAIN)

case.feature = "Attention"
case(
    "attention",
    lambda: Net(
        lambda m, x: m.attend(x, x, x, need_weights=False)[0].contiguous(),
        attend=nn.MultiheadAttention(8, 2, batch_first=True),
    ),
    (1, 5, 8),
    tolerance=CHAIN,
)

case.feature = "uint8 input"
case(
    "uint8_input",
    lambda: Net(lambda m, x: m.conv(x.float() / 255), conv=nn.Conv2d(3, 4, 3)),
    Input((1, 3, 6, 7), 0, 256, dtype="uint8"),
)
