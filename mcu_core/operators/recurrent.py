"""LSTM and GRU layers. The lowering stage handles their several results itself."""

from mcu_core import ir
from mcu_core.codegen.portable import recurrent as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import weighted as random
from mcu_core.stages.operator import Operator

OPERATORS = [
    Operator(ir.Lstm, portable=kernel_from(portable.recurrent), draw=random.lstm),
    Operator(ir.Gru, portable=kernel_from(portable.recurrent), draw=random.gru),
]
