"""The small set of operators that the quantizer works on, and which of their results are stored.

A *chain* is any tangle of elementwise operators that depends on one tensor, its root. It becomes
one lookup table, so nothing inside it is stored.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream
from mcu_core.fx.builder import arguments_of, constant_of, example_of, is_float, is_integer, name_of
from mcu_core.stages.registry import registry

QUANTIZE = "quantized_decomposed::quantize_per_tensor"
DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"

# The key in `meta` of the number of values, from 0, that an integer tensor can hold.
INDEX_BOUND = "mcuflow_index_bound"

WEIGHTED = frozenset({"conv2d", "conv_transpose2d", "linear"})
RECURRENT = frozenset({"lstm", "gru"})
# Results are values of the first input, so that both share one grid.
SELECTING = frozenset(
    {"reshape", "permute", "expand", "slice", "index_select", "constant_pad_nd"}
    | {"amax", "max_pool2d", "mcuflow::branch_input"}
)
# Results are values of several inputs.
JOINING = frozenset({"cat", "minimum", "maximum", "mcuflow::scatter", "mcuflow::select"})
AVERAGING = frozenset({"mean", "avg_pool2d"})
CLAMPS = frozenset({"relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max"})
# Operators that end by clamping, and so can take over a clamp that follows.
_CLAMPING = WEIGHTED | {"add", "sub", "mul", "addcmul", "matmul", "sum"}

_UNTAGGED_ELEMENTWISE = CLAMPS | {
    *("to", "celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "leaky_relu"),
    *("log_sigmoid", "mish", "selu", "silu", "softplus", "softshrink", "threshold", "square"),
    *("where", "masked_fill", "floor_divide", "negative", "absolute", "fix", "isfinite"),
    *("arctan", "arcsin", "arccos", "arcsinh", "arccosh", "arctanh", "special_expit"),
    *("__and__", "__or__", "__xor__", QUANTIZE, DEQUANTIZE),
}


def ends_by_clamping(node: Node) -> bool:
    lowering = registry().lowerings().get(name_of(node))
    return name_of(node) in _CLAMPING or (lowering is not None and lowering.clamps)


def is_elementwise(target: Any) -> bool:
    name = upstream.operator_name(target)
    return name in _UNTAGGED_ELEMENTWISE or upstream.has_pointwise_tag(target)


def variable_inputs(node: Node) -> list[Node]:
    """All inputs but single constant values."""
    return [x for x in node.all_input_nodes if x.op != "get_attr" or example_of(x).numel() > 1]


def root_of(node: Node, roots: dict[Node, Node]) -> Node | None:
    """The root of the chain that a node extends, given those of earlier nodes."""
    if node.op != "call_function" or not is_elementwise(node.target):
        return None
    sources = {roots.get(x, x) for x in variable_inputs(node)}
    return sources.pop() if len(sources) == 1 else None


def chain_roots(graph: Graph) -> dict[Node, Node]:
    roots: dict[Node, Node] = {}
    for node in graph.nodes:
        if (root := root_of(node, roots)) is not None:
            roots[node] = root
    return roots


@dataclass(frozen=True)
class Chain:
    """A function of `source`'s value. `members` are in execution order."""

    source: Node
    members: tuple[Node, ...]

    @classmethod
    def ending_at(cls, end: Node, is_available: Callable[[Node], bool]) -> "Chain":
        """Reaches back to the nearest available node on which all the rest depends."""
        members, frontier = [end], set(variable_inputs(end))
        while len(frontier) > 1 or not is_available(max(frontier)):
            members.append(max(frontier))
            frontier = frontier - {members[-1]} | set(variable_inputs(members[-1]))
        return cls(frontier.pop(), tuple(reversed(members)))

    def __call__(self, values: Tensor) -> Tensor:
        known = {self.source: values}
        for node in self.members:
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda x: known[x] if x in known else constant_of(x)
            )
            assert callable(node.target)
            known[node] = node.target(*args, **kwargs)
        return known[self.members[-1]].flatten()


def clamp_limits(node: Node) -> tuple[float, float] | None:
    """The lowest and highest result, if the node only clamps."""
    name, infinity = name_of(node), float("inf")
    if name not in CLAMPS or len(node.all_input_nodes) > 1 or not is_float(node):
        return None
    given = arguments_of(node)[1:]
    named: dict[str, list[Any]] = {"relu": [0, None], "relu6": [0, 6], "clamp_min": [*given, None]}
    low, high = (named | {"clamp_max": [None, *given]}).get(name, given)
    limits = (-infinity if low is None else low, infinity if high is None else high)
    return limits if limits[0] <= limits[1] else None


def parameter_inputs(node: Node) -> list[Node]:
    """The constants that become part of the operator, unlike those that it reads as tensors."""
    name, args = name_of(node), node.args
    if name == "addcmul":
        chosen: Any = (args[0], args[2])
    elif name in RECURRENT:
        chosen = args[2]
    elif name in WEIGHTED | {"prelu"}:
        chosen = args[1:]
    else:
        lowering = registry().lowerings().get(name)
        chosen = [arguments_of(node)[i] for i in lowering.parameters] if lowering else ()
    return [x for x in chosen if isinstance(x, Node)]


class Structure:
    """Which float tensors of a decomposed graph reach memory, and so need a grid."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.roots = chain_roots(graph)
        self._lowerings = registry().lowerings()
        self._before_moves: dict[Node, Node] = {}
        self._kinds: dict[Node, str] = {}
        self.stored = dict.fromkeys(filter(self._is_stored, graph.nodes))
        self.chains = {
            node: Chain.ending_at(node, lambda x: x in self.stored or x not in self.roots)
            for node in graph.nodes
            if node in self.roots
            and self.producer(node) is node
            and (node in self.stored or self._leaves_chain(node))
        }
        self.readers: dict[Node, list[Node]] = {node: [] for node in self.stored}
        for node in graph.nodes:
            gives_integers = name_of(node) and node not in self.roots and is_integer(node)
            if node in self.stored or node in self.chains or node.op == "output" or gives_integers:
                for source in self.sources(node):
                    self.readers[source].append(node)

    def producer(self, node: Node) -> Node:
        """The node that does the work: the one before a fused clamp, or a tuple's maker."""
        if node.target is operator.getitem:
            return node.all_input_nodes[0]
        if clamp_limits(node) is not None:
            before = node.all_input_nodes[0]
            if ends_by_clamping(before) and before not in self.roots and len(before.users) == 1:
                return before
        return node

    def kind(self, node: Node) -> str:
        """The producer's name, "chain", "placeholder", "get_attr" or "output"."""
        if node not in self._kinds:
            is_chain = node in self.chains
            self._kinds[node] = "chain" if is_chain else name_of(self.producer(node)) or node.op
        return self._kinds[node]

    def selects(self, node: Node) -> bool:
        """Whether a node's values are those of its first input."""
        return self._has_grid_of(node, SELECTING, "first input")

    def joins(self, node: Node) -> bool:
        """Whether a node's values are those of its several inputs."""
        return self._has_grid_of(node, JOINING, "all inputs")

    def moves(self, node: Node) -> bool:
        return self.selects(node) or self.joins(node)

    def before_moves(self, node: Node) -> Node:
        """The one tensor from which a node's values are moved, through any number of steps."""
        if node not in self._before_moves:
            found = {self.before_moves(x) for x in self.sources(node)} if self.moves(node) else ()
            self._before_moves[node] = next(iter(found)) if len(found) == 1 else node
        return self._before_moves[node]

    def _has_grid_of(self, node: Node, built_in: frozenset[str], declared: str) -> bool:
        lowering = self._lowerings.get(self.kind(node))
        return self.kind(node) in built_in or (lowering is not None and lowering.grid == declared)

    def consumers(self, reader: Node, source: Node) -> list[Node]:
        """The nodes that take a stored tensor as an argument, on behalf of one of its readers."""
        layer = self.producer(reader)
        parts = [layer, *filter(is_fused_padding, layer.all_input_nodes)]
        members = self.chains[reader].members if reader in self.chains else parts
        return [node for node in members if source in node.all_input_nodes]

    def sources(self, node: Node) -> list[Node]:
        """The stored tensors from which a node is computed."""
        if node in self.chains:
            found = [self.chains[node].source]
        else:
            inputs = self.producer(node).all_input_nodes
            found = [x.all_input_nodes[0] if is_fused_padding(x) else x for x in inputs]
        return [x for x in found if x in self.stored]

    def _leaves_chain(self, node: Node) -> bool:
        return any(user not in self.roots for user in node.users)

    def _is_stored(self, node: Node) -> bool:
        if node.op == "output" or not is_float(node) or is_fused_padding(node):
            return False
        if fraction_bits(node) is not None:
            return False
        if node.op == "get_attr":
            return any(u not in self.roots and node not in parameter_inputs(u) for u in node.users)
        if node in self.roots:
            return self.producer(node) is not node or self._leaves_chain(node)
        return not any(clamp_limits(user) and self.producer(user) is node for user in node.users)


def fraction_bits(node: Node) -> int | None:
    """Set for an input that is stored in fixed point. See `frontend.float_indices`."""
    readers = (x for x in node.users if name_of(x) == "mcuflow::to_fixed_point")
    return next((int(arguments_of(x)[1]) for x in readers), None)


def is_fused_padding(node: Node) -> bool:
    """Whether this is the uneven padding of a convolution: the one use of `aten.pad`."""
    return name_of(node) == "pad"
