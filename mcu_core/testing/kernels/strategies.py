"""Random integer operators by kind, for Hypothesis or from a plain seed."""

from random import Random

from hypothesis import strategies

from mcu_core.ir import Op
from mcu_core.ir.random.draw import Draw
from mcu_core.stages.registry import registry


def drawn_kinds() -> tuple[str, ...]:
    """The kinds of operator that can be drawn, including those of plugins."""
    return tuple(name for name, operator in registry().operators.items() if operator.draw)


KINDS = drawn_kinds()


def _draw(kind: str, random: Random) -> Op:
    draw = registry().operators[kind].draw
    assert draw is not None, f"The operator '{kind}' has no `draw`."
    return draw(Draw(random))


def operators(kind: str) -> strategies.SearchStrategy[Op]:
    """Operators whose `kind` this is. A failing one shrinks towards small, plain shapes."""
    return strategies.randoms().map(lambda random: _draw(kind, random))


def sample_operators(kind: str, count: int, seed: int = 0) -> list[Op]:
    """The same operators on every run. A larger `count` only adds to the list."""
    return [_draw(kind, Random(f"{kind} {seed} {index}")) for index in range(count)]
