"""Complex tensors as real ones with a last axis of two, and the arithmetic on them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.fx import sound_operators
from mcu_core.fx.builder import Builder, Operand, aten, name_of, rank_of, shape_of
from mcu_core.fx.cleanup import Rules

rules = Rules()


@dataclass(frozen=True)
class Complex:
    """`pairs` is what `torch.view_as_real` would give."""

    pairs: Operand
    conjugate_of: "Complex | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.pairs)[:-1]


def constant(value: Any) -> Any:
    """A complex number or constant tensor as a `Complex`. Anything else stays as it is."""
    if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
        values = torch.as_tensor(value).to(torch.complex64).resolve_conj()
        return Complex(torch.view_as_real(values))
    return value


def join(b: Builder, real: Any, imaginary: Any) -> Complex:
    """Either part may be None, for zero."""
    given = [torch.zeros(()) if x is None else _as_operand(b, x) for x in (real, imaginary)]
    shape = (*torch.broadcast_shapes(*map(shape_of, given)), 1)
    return Complex(b.cat([b.expand(b.reshape(x, (*shape_of(x), 1)), shape) for x in given], -1))


def _as_operand(b: Builder, x: Any) -> Any:
    return b.cast(x if isinstance(x, Node | Tensor) else torch.tensor(x), torch.float32)


def as_complex(b: Builder, x: Any) -> Complex:
    return x if isinstance(x, Complex) else join(b, x, None)


def part(b: Builder, z: Complex, index: int) -> Any:
    """The real part for 0, and the imaginary part for 1."""
    x = b.slice(z.pairs, -1, index, index + 1)
    if name_of(x) == "reshape" and shape_of(x.args[0]) == z.shape:
        return x.args[0]
    return b.reshape(x, z.shape)


def _parts(b: Builder, z: Any) -> list[Any]:
    """Both parts, with None for one that is always zero."""
    both = [part(b, z, 0), part(b, z, 1)] if isinstance(z, Complex) else [z, None]
    return [None if isinstance(x, Tensor) and not x.any() else x for x in both]


def _sum(b: Builder, left: Any, right: Any, sign: int = 1) -> Any:
    if right is None:
        return left
    if left is None:
        return right if sign == 1 else b.call(aten.neg.default, right)
    return b.call(aten.add.Tensor if sign == 1 else aten.sub.Tensor, left, right)


def product(b: Builder, target: Any, left: Any, right: Any) -> Complex:
    """Any operator that is linear in both its operands."""

    def times(x: Any, y: Any) -> Any:
        return None if x is None or y is None else b.call(target, x, y)

    (p, q), (r, s) = _parts(b, left), _parts(b, right)
    return join(b, _sum(b, times(p, r), times(q, s), -1), _sum(b, times(p, s), times(q, r)))


def _power(b: Builder, z: Complex) -> Any:
    squares = b.call(aten.square.default, z.pairs)
    return b.call(aten.sum.dim_IntList, squares, [rank_of(squares) - 1])


@rules.on("to")
def _cast(b: Builder, x: Any, dtype: torch.dtype, *_: Any) -> Any:
    return as_complex(b, x) if dtype.is_complex else b.cast(part(b, x, 0), dtype)


@rules.on("_conj conj conj_physical _conj_physical")
def conjugate(b: Builder, z: Complex) -> Complex:
    return Complex(b.call(aten.mul.Tensor, z.pairs, torch.tensor([1.0, -1.0])), conjugate_of=z)


@rules.on("abs absolute")
def _magnitude(b: Builder, z: Complex) -> Any:
    return b.call(aten.sqrt.default, _power(b, z))


@rules.on("linalg_vector_norm")
def _norm(b: Builder, z: Complex, order: float, axes: Any, keep: bool, *_: Any) -> Any:
    return b.call(aten.linalg_vector_norm.default, _magnitude(b, z), order, axes, keep)


@rules.on("polar")
def _polar(b: Builder, magnitude: Any, angle: Any) -> Any:
    unit = join(b, b.call(aten.cos.default, angle), b.call(aten.sin.default, angle))
    return unit if magnitude is None else _mul(b, unit, magnitude)


@rules.on("exp")
def _exp(b: Builder, z: Complex) -> Any:
    real = _parts(b, z)[0]
    return _polar(b, None if real is None else b.call(aten.exp.default, real), part(b, z, 1))


@rules.on("add")
def _add(b: Builder, left: Any, right: Any, alpha: Any = 1) -> Any:
    if alpha not in (1, -1):
        return _add(b, left, _mul(b, as_complex(b, right), constant(alpha)))
    (p, q), (r, s) = _parts(b, left), _parts(b, right)
    if any(x is None for x in (p, q, r, s)):
        shape = torch.broadcast_shapes(as_complex(b, left).shape, as_complex(b, right).shape)
        p, r = (None if x is None else _as_operand(b, x) for x in (p, r))
        total = join(b, _sum(b, p, r, alpha), _sum(b, q, s, alpha))
        return Complex(b.expand(total.pairs, (*shape, 2)))
    return Complex(_sum(b, left.pairs, right.pairs, alpha))


@rules.on("sub")
def _sub(b: Builder, left: Any, right: Any, alpha: Any = 1) -> Any:
    return _add(b, left, right, -alpha)


@rules.on("mul")
def _mul(b: Builder, left: Any, right: Any) -> Complex:
    if not isinstance(left, Complex):
        left, right = right, left
    if not isinstance(right, Complex):
        factor = _as_operand(b, right)
        return Complex(
            b.call(aten.mul.Tensor, left.pairs, b.reshape(factor, (*shape_of(factor), 1)))
        )
    if left.conjugate_of is right or right.conjugate_of is left:
        return join(b, _power(b, right if left.conjugate_of is right else left), None)
    return product(b, aten.mul.Tensor, left, right)


@rules.on("div true_divide")
def _div(b: Builder, left: Any, right: Any, *_: Any) -> Any:
    if isinstance(right, Complex):
        left, right = _mul(b, conjugate(b, right), left), _power(b, right)
    return _mul(b, left, b.call(aten.reciprocal.default, _as_operand(b, right)))


@rules.on("matmul mm bmm")
def _matmul(b: Builder, left: Any, right: Any) -> Complex:
    return product(b, aten.matmul.default, left, right)


rules["view_as_real"] = lambda b, z: z.pairs
rules["view_as_complex"] = lambda b, x: Complex(x)
rules["real"] = lambda b, z: part(b, z, 0)
rules["imag"] = lambda b, z: part(b, z, 1)
rules["complex"] = join
rules["neg"] = lambda b, z: _mul(b, z, -1)
rules["square"] = lambda b, z: _mul(b, z, z)
rules["pow"] = lambda b, z, power: _mul(b, z, z) if power == 2 else NotImplemented
rules["reciprocal"] = lambda b, z: _div(b, 1, z)
rules["rsub"] = lambda b, left, right, alpha: _sub(b, right, left, alpha)
rules["angle"] = lambda b, z: b.reshape(b.call(sound_operators.angle, z.pairs), z.shape)


def real_rules() -> Rules:
    """For decomposition: `atan2` is the angle of a complex number."""

    def atan2(b: Builder, y: Any, x: Any) -> Any:
        is_a_table = isinstance(x, Tensor) and x.numel() == 1
        return NotImplemented if is_a_table else rules["angle"](b, join(b, x, y))

    return Rules(atan2=atan2, arctan2=atan2)
