"""The interpreter on files that ExecuTorch's own exporter wrote."""

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.backend.test.op_partitioner_demo import AddMulPartitionerDemo
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn
from torch.ao.quantization.fx import _decomposed  # noqa: F401

from mcu_core import Artifact
from mcu_core.base.errors import SimulationError
from mcu_core.model.memory_format import TensorSpec
from mcu_simulators.pte.program import load_program
from mcu_simulators.pte.runner import PteRunner


def export(model, *inputs, passes=(), partitioner=None):
    edge = to_edge(torch.export.export(model.eval(), inputs))
    if partitioner:
        edge = edge.to_backend(partitioner)
    return edge.to_executorch(ExecutorchBackendConfig(passes=list(passes))).buffer


def open_file(data, delegates=None):
    program = load_program(data)
    inputs, outputs = (
        tuple(TensorSpec("x", s.sizes, s.dtype, s.dim_order, s.dtype) for s in side)
        for side in (program.inputs, program.outputs)
    )
    return PteRunner(Artifact("pte", {"model.pte": data}, inputs, outputs), "test", delegates)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 4, 3), nn.LayerNorm(8), nn.Linear(8, 5)

    def forward(self, x):
        first, second = nn.functional.max_pool2d(self.conv(x), 2).reshape(2, 8).split(1)
        logits = self.fc(self.norm(torch.cat([second, first]))).log_softmax(-1)
        return logits, logits.argmax(1), x.to(torch.int8)


def test_portable_operators_give_the_models_values():
    torch.manual_seed(0)
    model, x = Mixed(), 3 * torch.randn(1, 3, 6, 6)
    found = open_file(export(model, x)).invoke([x.numpy()])
    for result, expected in zip(found, model(x), strict=True):
        np.testing.assert_allclose(result, expected.detach().numpy(), atol=1e-5)


def test_dim_orders_decide_the_bytes():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3)
    x = torch.randn(1, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    (found,) = open_file(export(model, x)).invoke([x.permute(0, 2, 3, 1).numpy()])
    np.testing.assert_allclose(found, model(x).permute(0, 2, 3, 1).detach().numpy(), atol=1e-5)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((3,), 5.0))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def test_state_carries_over_and_resets():
    x = torch.ones(3)
    runner = open_file(export(Counter(), x, passes=[InitializedMutableBufferPass(["total"])]))
    assert [runner.invoke([x.numpy()])[0][0] for _ in range(3)] == [12, 14, 16]
    runner.reset()
    assert runner.invoke([x.numpy()])[0][0] == 12
    assert runner.profile([x.numpy()]).state_bytes == 12


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_state_without_an_initial_value_is_noise():
    runner = open_file(export(Counter(), torch.ones(3)))
    assert set(runner.invoke([np.zeros(3, np.float32)])[0]).isdisjoint({0, 10})


class Delegated(nn.Module):
    def forward(self, x, y):
        product = torch.mm(x.sin().view(2, 2), y)
        return product, (product + y).cos()


def test_a_delegate_gets_its_inputs_and_gives_its_outputs():
    x, y = torch.randn(4), torch.randn(2, 2)
    data = export(Delegated(), x, y, partitioner=AddMulPartitionerDemo())
    calls = []

    def delegate(call):
        calls.append(call)
        product = call.inputs[0] @ call.inputs[1]
        return [product, product + call.inputs[1]]

    runner = open_file(data, {"BackendWithCompilerDemo": delegate})
    for found, expected in zip(
        runner.invoke([x.numpy(), y.numpy()]), Delegated()(x, y), strict=True
    ):
        np.testing.assert_allclose(found, expected.numpy(), atol=1e-6)
    (call,) = calls
    assert (call.index, len(call.inputs), len(call.outputs)) == (0, 2, 2)
    assert runner.delegate_blobs == [call.blob]
    with pytest.raises(SimulationError, match="no such delegate"):
        open_file(data)


class Quantized(nn.Module):
    def forward(self, x):
        ops = torch.ops.quantized_decomposed
        stored = ops.quantize_per_tensor(x, 0.5, 3, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(stored, 0.5, 3, -128, 127, torch.int8)


def test_quantized_decomposed_operators():
    import executorch.kernels.quantized  # noqa: F401  (registers the out variants)

    x = torch.tensor([0.25, 0.75, -100.0])
    (found,) = open_file(export(Quantized(), x)).invoke([x.numpy()])
    assert found.tolist() == [0, 1, -65.5]


@pytest.mark.parametrize("cut", [0, 7, 100])
def test_a_damaged_file_is_one_clear_error(cut):
    with pytest.raises(SimulationError, match=r"\.pte file"):
        load_program(export(nn.ReLU(), torch.ones(2))[:cut])
