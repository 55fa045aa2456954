"""Commands that Vela writes only for a .tflite file, against TFLite Micro."""

import numpy as np
import pytest

from mcu_simulators.npu.machine import Machine
from tests.simulators.npu.tosa_graph import compile_tosa
from tests.support.tflite_files import File, on_tflite_micro


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
def test_a_softmax_whose_int32_products_are_only_shifted(npu, tmp_path):
    file = File()
    shares = file.tensor([1, 12], "int8", 1 / 256, -128)
    path = file.save(
        file.add("SOFTMAX", [file.input([1, 12])], shares, "Softmax", beta=1.0), tmp_path
    )
    machine, samples = (
        Machine(*compile_tosa(path.read_bytes(), npu, suffix="tflite")),
        file.samples(),
    )
    for inputs, expected in zip(samples, on_tflite_micro(path, samples), strict=True):
        np.testing.assert_equal(machine.run(inputs, [((1, 12), "int8")]), expected)
