"""Many ways to write a layer, each of which runs wholly on the NPU and stays near float."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mcu_core.testing.cases.base import Net, filled
from tests.support.ethos_u import partitions, pipeline, worst_error

pytestmark = pytest.mark.slow

IMAGE, SIGNAL, TOKENS = (1, 4, 9, 10), (2, 4, 30), (2, 5, 8)
CAUSAL = torch.ones(5, 5, dtype=torch.bool).tril()


def assert_on_the_npu(model, shape):
    compiled = pipeline(
        model if isinstance(model, nn.Module) else Net(lambda _, x: model(x)), shape
    )
    assert (compiled.build.fallbacks, len(partitions(compiled.build))) == ([], 1)
    assert worst_error(compiled, "npu") < 0.1


def recurrent(layer):
    return Net(lambda m, x: m.rnn(x), rnn=layer)


def encoder(**masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return Net(lambda m, x: m.layer(x, **masks), layer=layer)


CASES = {
    "patches": (lambda: nn.Conv2d(4, 6, 4, 4), (1, 4, 16, 12)),
    "long_kernel": (lambda: nn.Conv1d(4, 3, 150, 2, 20), (1, 4, 200)),
    "many_groups": (lambda: nn.Conv2d(96, 6, 3, groups=2), (1, 96, 4, 4)),
    "unbatched_conv": (lambda: nn.Conv2d(4, 3, 3), IMAGE[1:]),
    "reflecting_conv": (lambda: nn.Conv2d(4, 3, 3, padding=2, padding_mode="reflect"), IMAGE),
    "circular_conv": (lambda: nn.Conv1d(4, 3, 3, padding=1, padding_mode="circular"), SIGNAL),
    "cropping_pad": (
        lambda: nn.Sequential(nn.ZeroPad2d((-1, 2, 3, -2)), nn.Conv2d(4, 3, 3)),
        IMAGE,
    ),
    "adaptive_max": (lambda: nn.AdaptiveMaxPool2d((4, 3)), IMAGE),
    "adaptive_max_1d": (lambda: nn.AdaptiveMaxPool1d(1), SIGNAL),
    "adaptive_enlarges": (lambda: nn.AdaptiveAvgPool2d((12, 3)), IMAGE),
    "large_global_pool": (lambda: nn.AdaptiveAvgPool2d(1), (1, 2, 67, 130)),
    "one_window": (lambda: nn.AvgPool2d((4, 1), (5, 12), (2, 0)), IMAGE),
    "one_pixel": (lambda: nn.MaxPool2d(1, (1, 12)), IMAGE),
    "divisor": (lambda: nn.AvgPool2d(3, 2, 1, divisor_override=5), IMAGE),
    "mean_of_all": (lambda: torch.mean, IMAGE),
    "sum_of_scattered_axes": (lambda: lambda x: x.sum((0, 2)), SIGNAL),
    "max_values": (lambda: lambda x: (x.max(1).values, x.min(), x.max(-x)), SIGNAL),
    "variance": (lambda: lambda x: (x.var(-1), x.std(1)), SIGNAL),
    "unit_length": (lambda: F.normalize, (3, 8)),
    "bilinear_4": (lambda: nn.Upsample(scale_factor=4, mode="bilinear"), IMAGE),
    "bicubic": (lambda: nn.Upsample((13, 7), mode="bicubic"), IMAGE),
    "nearest_3": (lambda: nn.Upsample(scale_factor=3), (2, 3, 4, 5)),
    "nearest_1d": (lambda: nn.Upsample(scale_factor=2), SIGNAL),
    "linear_1d": (lambda: nn.Upsample(41, mode="linear", align_corners=True), SIGNAL),
    "pixel_shuffle": (lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.PixelShuffle(2)), IMAGE),
    "gathers": (lambda: lambda x: (x[:, [3, 0, 1]], x.flip(1), x.roll(3, 2), x[..., 1::4]), SIGNAL),
    "pieces": (lambda: lambda x: (*x.chunk(3, 2), *x.unbind(0), x.narrow(1, 1, 2)), SIGNAL),
    "cumulative": (lambda: lambda x: x.cumsum(1), SIGNAL),
    "differences": (lambda: lambda x: (x.diff(2), x.diff(dim=1, prepend=x[:, :1])), SIGNAL),
    "frames": (lambda: lambda x: (x.unfold(2, 8, 4), x.unfold(1, 2, 1), x.roll(7)), SIGNAL),
    "log_sum_exp": (lambda: lambda x: (x.logsumexp(1), x.logsumexp((0, 2), True)), SIGNAL),
    "cosine": (lambda: lambda x: F.cosine_similarity(x, x[:1, :1].tanh()), SIGNAL),
    "random_relu": (nn.RReLU, SIGNAL),
    "bilinear_layer": (
        lambda: Net(lambda m, x: m.b(x, x[..., 3:]), b=nn.Bilinear(8, 5, 3)),
        TOKENS,
    ),
    "expanded": (lambda: lambda x: x * x.mean(2, keepdim=True).expand_as(x), SIGNAL),
    "arithmetic": (lambda: lambda x: torch.add(2 - x, -x, alpha=3) / (x * x + 1) + 2**x, SIGNAL),
    "activations": (
        lambda: lambda x: [f(x) for f in (F.softplus, F.mish, F.selu, F.celu, F.glu, F.logsigmoid)],
        SIGNAL,
    ),
    "steep_prelu": (lambda: filled(nn.PReLU(4), weight=(-1, 2)), IMAGE),
    "masks": (
        lambda: lambda x: (x.masked_fill(CAUSAL, 2.0), x.tril(), torch.where(CAUSAL, x, -x)),
        (2, 5, 5),
    ),
    "masked_softmax": (lambda: lambda x: x.masked_fill(~CAUSAL, -1e9).softmax(-1), (2, 5, 5)),
    "norms": (
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.RMSNorm(10)),
        IMAGE,
    ),
    "einsum": (lambda: lambda x: torch.einsum("bid,bjd->bij", x, x.tanh()), TOKENS),
    "vector_products": (lambda: lambda x: (x @ x[0, 0], x[0, :, 0] @ x), TOKENS),
    "causal_encoder": (lambda: encoder(src_mask=~CAUSAL), TOKENS),
    "attention_weights": (
        lambda: Net(lambda m, x: m.a(x, x, x, attn_mask=~CAUSAL), a=nn.MultiheadAttention(8, 2)),
        (5, 2, 8),
    ),
    "deep_lstm": (lambda: recurrent(nn.LSTM(8, 6, 2, bidirectional=True, proj_size=3)), TOKENS),
    "plain_gru": (lambda: recurrent(nn.GRU(8, 6, bias=False, batch_first=True)), TOKENS),
    "relu_rnn": (lambda: recurrent(nn.RNN(8, 6, nonlinearity="relu")), TOKENS),
    "lstm_cell": (lambda: nn.LSTMCell(8, 6), (2, 8)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_operator_runs_on_the_npu(name):
    factory, shape = CASES[name]
    torch.manual_seed(0)
    assert_on_the_npu(factory(), shape)


def random_window(draw):
    spatial = draw.choice([1, 2])

    def sizes(*choices):
        return tuple(draw.choice(choices) for _ in range(spatial))

    kernel, stride = sizes(1, 2, 3, 4, 5, 7), sizes(1, 2, 3, 4, 5, 6, 8)
    kind = draw.choice(["Conv", "ConvTranspose", "MaxPool", "AvgPool"])
    layer = getattr(nn, f"{kind}{spatial}d")
    if "Pool" in kind:
        padding = tuple(draw.randint(0, size // 2) for size in kernel)
        extra = {"count_include_pad": draw.random() < 0.5} if kind == "AvgPool" else {}
        return layer(kernel, stride, padding, ceil_mode=draw.random() < 0.5, **extra), spatial
    groups, channels = draw.choice([(1, 3), (2, 6), (4, 4), (4, 8)])
    extra = {"output_padding": tuple(draw.randrange(s) for s in stride)} if kind != "Conv" else {}
    arguments = {"dilation": sizes(1, 1, 2), "groups": groups, **extra}
    return layer(4, channels, kernel, stride, sizes(0, 1, 2, 5), **arguments), spatial


@pytest.mark.parametrize("seed", range(4))
def test_windows_of_any_geometry(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(12):
        layer, spatial = random_window(draw)
        shape = (draw.choice([1, 2]), 4, *(draw.randint(13, 22) for _ in range(spatial)))
        x = torch.randn(shape)
        if not torch.equal(layer(x), x):  # A pool of one pixel leaves the NPU nothing to do.
            assert_on_the_npu(layer, shape)
