"""What real exporters write, and files that others made."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import mcu_core as mcu
from tests.support.onnx_models import assert_float_matches, expected, integer_errors, shared_file
from tests.support.stages import Model, distance, results

pytestmark = pytest.mark.filterwarnings("ignore")


def mobile_block():
    def forward(m, x):
        y = m.body(x)
        y = y * functional.hardsigmoid(m.gate(y.mean((2, 3), keepdim=True)))
        y = y.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2).chunk(2, 1)
        return m.head(functional.adaptive_avg_pool2d(y[0] + y[1], 2).view(x.size(0), -1))

    body = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish()),
        *(nn.Conv2d(8, 8, 4, padding="same", groups=8), nn.ReLU6(), nn.MaxPool2d(3, 1, 1)),
    )
    return Model(forward, body=body, gate=nn.Conv2d(8, 8, 1), head=nn.Linear(16, 5)), (3, 12, 12)


def decoder():
    def forward(m, x):
        y = m.up(functional.pad(x, (1, 1, 2, 0), "reflect"))
        y = functional.interpolate(y, scale_factor=2, mode="bilinear")
        return functional.pixel_shuffle(y, 2), functional.interpolate(y, size=(9, 9))

    up = nn.Sequential(nn.ConvTranspose2d(2, 8, 4, 2, 1), nn.GroupNorm(2, 8), nn.PReLU(8))
    return Model(forward, up=up), (2, 4, 4)


def recurrent():
    def forward(m, x):
        sequence, (hidden, _) = m.lstm(m.conv(x).relu().transpose(1, 2))
        return m.gru(sequence)[0][:, -1], hidden.transpose(0, 1)

    lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
    gru = nn.GRU(10, 4, batch_first=True)
    return Model(forward, conv=nn.Conv1d(3, 6, 3), lstm=lstm, gru=gru), (3, 8)


def transformer():
    def forward(m, x):
        y = m.layer(x)[:, None]
        return functional.scaled_dot_product_attention(y, y, y, is_causal=True).log_softmax(-1)

    layer = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True)
    return Model(forward, layer=layer), (5, 16)


def assigning():
    def forward(m, x):
        y = x.clone()
        y[:, 1:3] = y[:, 1:3].sigmoid() * 2
        y[..., -1] = 0
        z = torch.stack(y.unbind(1)[::2], -1).roll(1, 1).flip(2)
        return functional.normalize(z, dim=1).masked_fill(torch.arange(2) > 0, 0.5)

    return Model(forward), (4, 6)


def spectrogram():
    def forward(m, x):
        pairs = torch.stft(x, 32, 16, window=m.window, return_complex=False)
        return pairs.pow(2).sum(-1).sqrt()

    return Model(forward, window=torch.hann_window(32)), (128,)


NETWORKS = [spectrogram, mobile_block, decoder, recurrent, transformer, assigning]
EXPORTS = [pytest.param(make, False, 17) for make in (mobile_block, recurrent, transformer)] + [
    pytest.param(make, dynamo, opset, marks=pytest.mark.slow)
    for make in NETWORKS
    for dynamo, opset in ((False, 18), (False, 20), (True, 18), (True, 23))
]


@pytest.mark.parametrize(("make", "dynamo", "opset"), EXPORTS)
def test_pytorchs_exporters(make, dynamo, opset, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    (model, shape), path = make(), tmp_path / "m.onnx"
    samples = [(torch.randn(1, *shape).numpy(),) for _ in range(16)]
    open_batch = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    example = (torch.from_numpy(samples[0][0]),)
    torch.onnx.export(model.eval(), example, path, dynamo=dynamo, opset_version=opset, **open_batch)
    assert_float_matches(path, samples[:2])
    assert max(integer_errors(path, samples, samples)) < 0.1


def estimators():
    from sklearn import decomposition, linear_model, neural_network, preprocessing, svm
    from sklearn.pipeline import make_pipeline

    mlp = {
        "hidden_layer_sizes": (8,),
        "max_iter": 30,
        "learning_rate_init": 0.05,
        "random_state": 0,
    }
    return {
        "logistic": make_pipeline(
            preprocessing.StandardScaler(), linear_model.LogisticRegression()
        ),
        "svc": svm.LinearSVC(),
        "sgd": linear_model.SGDClassifier(loss="log_loss", random_state=0),
        "ridge": make_pipeline(decomposition.PCA(3), linear_model.RidgeClassifier()),
        "mlp": make_pipeline(preprocessing.Normalizer(), neural_network.MLPClassifier(**mlp)),
        "mlp_regressor": neural_network.MLPRegressor(activation="tanh", **mlp),
        "linear_regressor": linear_model.LinearRegression(),
        "svr": make_pipeline(preprocessing.MinMaxScaler(), svm.LinearSVR(random_state=0)),
    }


def fitted(name, labels, options):
    skl2onnx = pytest.importorskip("skl2onnx")
    rows = np.random.default_rng(0).normal(size=(90, 5)).astype(np.float32)
    estimator = estimators()[name].fit(rows, np.array(labels)[rows[:, : len(labels)].argmax(1)])
    types = [("X", skl2onnx.common.data_types.FloatTensorType([None, 5]))]
    model = skl2onnx.convert_sklearn(estimator, initial_types=types, options=options or None)
    return estimator, model, [(row[None],) for row in rows]


@pytest.mark.parametrize("labels", [pytest.param((0, 1), marks=pytest.mark.slow), (3, 5, 900)])
@pytest.mark.parametrize("name", estimators())
def test_scikit_learn(name, labels):
    options = {"zipmap": False} if name in ("logistic", "sgd", "mlp") else {}
    _, model, samples = fitted(name, labels, options)
    assert_float_matches(model, samples[:8])
    assert max(integer_errors(model, samples, samples)) < 0.07


@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_named_classes_become_indices_and_their_map_a_tensor(name):
    estimator, model, samples = fitted(name, ("cat", "ant", "bee"), {})
    program, rows = mcu.Pipeline(model).imported, np.concatenate([x for (x,) in samples])
    labels, scores = results(program, program.signature, samples)
    assert list(estimator.classes_[labels[:, 0]]) == list(estimator.predict(rows))
    np.testing.assert_allclose(scores[:, 0], estimator.predict_proba(rows), atol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["gtcrn_stream", "mlperf_ic_float_nchw", "onnx2c_mnist_cntk", "silero_vad_16k", "sklearn_mlp"],
)
def test_the_float_files_of_the_corpus(name):
    saved = np.load(shared_file(f"corpus/{name}.expected.npz"))
    inputs, outputs = ([saved[k] for k in sorted(saved) if k.startswith(x)] for x in ("in", "out"))
    samples = [tuple(map(np.asarray, sample)) for sample in zip(*inputs, strict=True)]
    program = mcu.Pipeline(shared_file(f"corpus/{name}.onnx"), samples[0]).imported
    for got, wanted in zip(results(program, program.signature, samples), outputs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blazeface", "fastestdet", "ultraface"])
def test_real_detectors(name):
    path = shared_file(f"real/{name}.onnx")
    program = mcu.Pipeline(path).imported
    samples = [(np.random.default_rng(0).random(program.signature.inputs[0].shape, np.float32),)]
    pairs = zip(results(program, program.signature, samples), expected(path, samples), strict=True)
    assert all(distance(got, wanted) < 1e-5 for got, wanted in pairs)
