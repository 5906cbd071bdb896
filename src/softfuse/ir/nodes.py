"""The one node type of the IR.

A node is a tensor whose dimensions are named by axes. Nodes are interned, so equal expressions are one
object and `==` is identity. Besides the elementwise ops of `ops.py` there are:

    const     a number, or a sympy expression of run-time symbols
    index     the position along an axis
    size      the length of an axis, which a kernel takes at run time even where it is known now
    load      a buffer's element, at one integer argument per dimension
    cast      conversion to the node's dtype
    narrow    rounding or wrapping to a smaller dtype, while staying in the node's own
    detach    the argument, without a gradient
    sum, max  reductions over the axes in `attr`; `max` may take positions too, and then the first tie wins
    argmax    the position (second argument) of the first maximum
    pivot     a maximum, or nearly, that is never -inf, and `centre` a mean: shifts that no result depends on
    scatter   a sum, sorted into bins along new axes by the remaining arguments
    take      the first argument at the position along one axis that the second gives
    scan      a running sum along an axis, or within each block of it; of exponentials if `in_logs`
    rowwise   a PyTorch function of whole rows; `ranking` is one that returns a few positions along a new axis
    foreign   an elementwise PyTorch function that has no formula here
    flat      a position that a reshape cuts into new rows; only the front end has it
    var       a named tile, in recurrences and kernels
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from softfuse.ir.axes import Axis, Dim, Size, extent, is_symbolic, long_axes, simplified
from softfuse.ir.ops import OPS

BOOL, INT, FLOAT, DOUBLE = torch.bool, torch.int64, torch.float32, torch.float64
HALVES = (torch.float16, torch.bfloat16)
REDUCTIONS = frozenset({"sum", "max", "argmax", "pivot", "centre", "scatter", "take", "ranking"})
ALONG_AN_AXIS = ("scan", "rowwise")
# As the `attr` of an elementwise function: eager rounds its result to 8 bits, so that 11 are enough.
ROUGH = "rough"
# Its region multiplies in half precision, and 18 bits are enough for what follows from it.
QUICK = "quick"
# The same, and its last argument is never denormal.
OF_NORMAL = "quick, of a normal number"
# Its result may be compared, or have to cancel another's, so it must not be found in a cheaper way.
FINE = "fine"
# Of a sum of matrix products: they share one accumulator.
IN_PLACE = "in place"
# Of a sum of scores and a bias: that looks like a mask, which is mostly 0.
MASKING = "masking"
# Of a comparison: it holds all over most tiles that are live.
LIKELY = "likely"
# Of the terms of a matrix product: its weights are not rounded once, but multiplied as a sum of two halves.
IN_LIMBS = "in limbs"

Operand: TypeAlias = "Node | int | float | bool"


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of nodes that stand for tensors of this one."""
    if dtype in (BOOL, DOUBLE):
        return dtype
    return FLOAT if dtype.is_floating_point else INT


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory. `order` lists its dimensions from the largest stride down, if we allocate it.

    An `inexact` one holds scores that a product has left there. A `cotangent` is one, or is made from one.
    An `upcast` one is float32, but has only numbers of bfloat16.
    """

    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None
    inexact: bool = False
    cotangent: bool = False
    upcast: bool = False


class Label(NamedTuple):
    """Where a value comes from in the user's code."""

    name: str | None
    place: str
    code: str


class Bins(NamedTuple):
    over: frozenset[Axis]
    targets: tuple[Axis, ...]


class Ranking(NamedTuple):
    over: frozenset[Axis]
    targets: tuple[Axis, ...]
    function: Callable[..., torch.Tensor]


class Scan(NamedTuple):
    axis: Axis
    reverse: bool
    block: int | None = None
    in_logs: bool = False


class RowFunction(NamedTuple):
    axis: Axis
    function: Callable[..., torch.Tensor]


class Node:
    __slots__ = ("__weakref__", "args", "attr", "axes", "dtype", "inexact", "label", "op")
    op: str
    args: tuple[Node, ...]
    attr: Any
    dtype: torch.dtype
    axes: frozenset[Axis]
    inexact: bool  # depends on a sum of floats, whose last bits the numerical contract leaves open
    label: Label | None

    @property
    def over(self) -> frozenset[Axis]:
        """The axes that this node reduces."""
        if self.op not in REDUCTIONS:
            return frozenset()
        return self.attr if isinstance(self.attr, frozenset) else self.attr.over

    @property
    def is_elementwise(self) -> bool:
        return not self.over and self.op not in ALONG_AN_AXIS

    @property
    def is_approximate(self) -> bool:
        return self.op in OPS and OPS[self.op].approximate

    @property
    def is_routine(self) -> bool:
        """Whether a GPU takes more than a few instructions for it."""
        is_short = self.op in ("exp", "exp2", "sigmoid") or self.attr == ROUGH
        return self.op in ("div", "fmod", "scramble") or (self.is_approximate and not is_short)

    @property
    def is_stepwise(self) -> bool:
        return self.op in OPS and OPS[self.op].stepwise

    @property
    def is_large(self) -> bool:
        return spans_large(self.axes)

    @property
    def reduces_large(self) -> bool:
        """Whether this is a small value that is taken straight from a large one."""
        return bool(long_axes(self.over)) and spans_large(self.over.union(*(arg.axes for arg in self.args)))

    @property
    def number(self) -> Any:
        """The value of a constant that is known now, else None."""
        return self.attr if self.op == "const" and not is_symbolic(self.attr) else None

    def name_or(self, otherwise: str) -> str:
        return (self.label and self.label.name) or otherwise

    def apply(self, op: str, *others: Operand) -> Node:
        return apply(op, self, *others)

    def where(self, yes: Operand, no: Operand) -> Node:
        return apply("where", self, yes, no)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)

    def __repr__(self) -> str:
        return f"<{self.op} {self.attr if self.attr is not None else ''} {set(self.axes) or ''}>"


def spans_large(axes: Iterable[Axis]) -> bool:
    return sum(axis.long for axis in axes) >= 2


_interned: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()


def make(op: str, args: tuple[Node, ...], dtype: torch.dtype, attr: Any = None) -> Node:
    """The node with exactly these parts, without simplification."""
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, tuple(map(id, args)), dtype, repr(attr) if isinstance(attr, float) else attr)
    if (node := _interned.get(key)) is not None:
        return node
    node = Node()
    node.op, node.args, node.dtype, node.attr, node.label = op, args, dtype, attr, None
    node.axes = frozenset().union(*(arg.axes for arg in args)) - node.over
    if op == "index":
        node.axes = frozenset({attr})
    elif op == "var":
        node.axes = frozenset(attr.axes)
    elif op in ("scatter", "ranking"):
        node.axes |= frozenset(attr.targets)
    elif op in ALONG_AN_AXIS:
        node.axes |= {attr.axis}
    node.inexact = (op in ("sum", "scan") and dtype.is_floating_point) or any(arg.inexact for arg in args)
    node.inexact |= op == "load" and attr.inexact
    return _interned.setdefault(key, node)


@dataclass(frozen=True, eq=False)
class Var:
    name: str
    axes: tuple[Axis, ...]


def var(name: str, axes: Iterable[Axis], dtype: torch.dtype) -> Node:
    return make("var", (), dtype, Var(name, tuple(axes)))


def const(value: Any, dtype: torch.dtype = INT) -> Node:
    value = simplified(value)
    if not is_symbolic(value):
        value = bool(value) if dtype == BOOL else float(value) if dtype.is_floating_point else int(value)
    return make("const", (), dtype, value)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def index(axis: Axis) -> Node:
    return make("index", (), INT, axis)


def size_of(axis: Axis) -> Node:
    return make("size", (), INT, axis)


def position(dim: Dim) -> Node:
    """The index along a whole dimension, from those of its factors."""
    total = const(0)
    for axis in dim:
        total = total * const(axis.size) + index(axis)
    return total


def load(buffer: Buffer, subscripts: Iterable[Node]) -> Node:
    return make("load", tuple(subscripts), compute_dtype(buffer.dtype), buffer)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if x.number is not None:
        return const(_fold(dtype, x), dtype)
    return make("cast", (x,), dtype)


def narrow(x: Node, dtype: torch.dtype) -> Node:
    stored = x.attr.dtype if x.op == "load" else x.attr if x.op == "narrow" else None
    if dtype in (x.dtype, stored):
        return x
    if x.number is not None:
        return const(_fold(dtype, x), x.dtype)
    return make("narrow", (x,), x.dtype, dtype)


def reduce(op: str, x: Node, over: Iterable[Axis], *positions: Node) -> Node:
    over = frozenset(over)
    return make(op, (x, *positions), INT if op == "argmax" else x.dtype, over)


def lowest(dtype: torch.dtype) -> Node:
    """The identity of a maximum."""
    if dtype == BOOL:
        return FALSE
    return const(-math.inf if dtype.is_floating_point else torch.iinfo(dtype).min, dtype)


def opposite(x: Node) -> Node:
    """Reverses the order of values, and never overflows."""
    return -x if x.dtype.is_floating_point else ~x


def sum_over(x: Node, over: Iterable[Axis]) -> Node:
    over = frozenset(over)
    total = reduce("sum", x, over & x.axes) if over & x.axes else x
    return total * const(extent(over - x.axes), x.dtype)


def scatter(x: Node, over: Iterable[Axis], bins: dict[Axis, Node]) -> Node:
    return make("scatter", (x, *bins.values()), x.dtype, Bins(frozenset(over), tuple(bins)))


def take(x: Node, axis: Axis, at: Node) -> Node:
    return make("take", (x, at), x.dtype, frozenset({axis}))


def scan(x: Node, axis: Axis, reverse: bool = False, in_logs: bool = False) -> Node:
    return make("scan", (x,), x.dtype, Scan(axis, reverse, None, in_logs))


def logaddexp(a: Node, b: Node) -> Node:
    gap = a.apply("eq", b).where(0, a - b)  # two equal infinities have no difference
    return a.apply("maximum", b) + (-gap.apply("abs")).apply("exp").apply("log1p")


def has_sign_bit(x: Node) -> Node:
    """The reciprocal tells -0 from 0."""
    return (x + 1 / x if x.dtype.is_floating_point else cast(x, INT)) < 0


def with_precision(x: Node, precision: str) -> Node:
    return labelled(make(x.op, x.args, x.dtype, precision), x.label) if x.op in OPS else x


def clamped(place: Node, size: Size) -> Node:
    return place.apply("maximum", 0).apply("minimum", const(size - 1, place.dtype))


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise op on operands of one dtype, with constants folded."""
    values = operands[1:] if op == "where" else operands
    dtype = next(x.dtype for x in values if isinstance(x, Node))
    args = tuple(x if isinstance(x, Node) else const(x, dtype) for x in operands)
    assert all(x.dtype == dtype for x in args[-len(values) :]), f"{op} of mixed dtypes"
    result = BOOL if OPS[op].predicate else dtype
    if all(x.number is not None for x in args):
        return const(_fold(op, *args), result)
    return _identity(op, args) or make(op, args, result)


@functools.lru_cache(maxsize=4096)
def _fold(op: str | torch.dtype, *args: Node) -> Any:
    """The value of an op, or of a conversion to a dtype."""
    # Constants are also folded while PyTorch traces, and must not be traced themselves.
    with torch._C._DisableTorchDispatch():
        values = [torch.tensor(x.attr, dtype=x.dtype, device="cpu") for x in args]
        return (OPS[op].meaning(*values) if isinstance(op, str) else values[0].to(op)).item()


_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1, "or": 0, "xor": 0}


def _identity(op: str, args: tuple[Node, ...]) -> Node | None:
    """Simplifications that hold for every input, NaN and infinity included."""
    first, last = args[0], args[-1]
    if op == "where":
        if first.op == "not":
            return apply("where", first.args[0], last, args[1])
        if (args[1], last) == (TRUE, FALSE):
            return first
        return last if args[1] is last or first is FALSE else args[1] if first is TRUE else None
    if op in ("neg", "not"):
        return first.args[0] if first.op == op else None
    if op in ("maximum", "minimum", "and", "or") and first is last:
        return first
    if op in _NEUTRAL and last.number == _NEUTRAL[op]:
        return first
    if op in ("add", "mul", "or") and first.number == _NEUTRAL[op]:
        return last
    for a, b in ((first, last), (last, first)):
        if (op, a) in (("and", FALSE), ("or", TRUE)) or (op == "mul" and a.dtype == INT and a.number == 0):
            return a
        if op == "and" and a is TRUE:
            return b
    return None


def rebuild(node: Node, args: Iterable[Node], attr: Any = None) -> Node:
    """The same operation on other arguments, under the same label."""
    args = tuple(args)
    if attr is None and args == node.args:
        return node
    if node.op in OPS:
        rebuilt = apply(node.op, *args)
        rebuilt = with_precision(rebuilt, node.attr) if node.attr and rebuilt.args == args else rebuilt
    elif node.op == "cast":
        rebuilt = cast(args[0], node.dtype)
    elif node.op == "narrow":
        rebuilt = narrow(args[0], node.attr)
    else:
        rebuilt = make(node.op, args, node.dtype, node.attr if attr is None else attr)
    return labelled(rebuilt, node.label)


def labelled(node: Node, label: Label | None) -> Node:
    """Attach a label, unless the node has a better one or is shared between regions."""
    if label and node.axes and (node.label is None or (label.name and not node.label.name)):
        node.label = label
    return node
