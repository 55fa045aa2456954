"""Random integer operators by kind, for Hypothesis or from a plain seed."""

from collections.abc import Callable
from random import Random

from hypothesis import strategies

from mcu_core.ir import Op
from mcu_core.ir.random import elementwise, spatial, weighted
from mcu_core.ir.random.draw import Draw

# Reshape is absent because it has no kernel.
_BUILDERS: dict[str, Callable[[Draw], Op]] = {
    builder.__name__.rstrip("_"): builder
    for builder in (
        *(weighted.conv2d, weighted.conv_add, weighted.depthwise_conv2d, weighted.linear),
        *(weighted.transpose_conv2d, weighted.matmul, weighted.lstm, weighted.gru),
        *(elementwise.add, elementwise.mul, elementwise.minimum, elementwise.maximum),
        *(elementwise.requantize, elementwise.prelu, elementwise.lookup),
        *(elementwise.softmax, elementwise.log_softmax, elementwise.layer_norm),
        *(spatial.max_pool, spatial.avg_pool, spatial.resample),
        *(spatial.reduce_sum, spatial.reduce_max, spatial.argmax),
        *(spatial.transpose, spatial.pad, spatial.slice_, spatial.concat, spatial.gather),
    )
}
KINDS = tuple(_BUILDERS)


def operators(kind: str) -> strategies.SearchStrategy[Op]:
    """Operators whose `kind` this is. A failing one shrinks towards small, plain shapes."""
    return strategies.randoms().map(lambda random: _BUILDERS[kind](Draw(random)))


def sample_operators(kind: str, count: int, seed: int = 0) -> list[Op]:
    """The same operators on every run. A larger `count` only adds to the list."""
    return [_BUILDERS[kind](Draw(Random(f"{kind} {seed} {index}"))) for index in range(count)]
