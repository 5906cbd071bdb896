"""The reference interpreter: each node as one PyTorch call on whole tensors, or on a window of them."""

from __future__ import annotations

import functools
import math
import string
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from softfuse.ir.affine import affine, factors_of
from softfuse.ir.axes import Axis, Symbols, evaluate, ordered
from softfuse.ir.nodes import Buffer, Node, make
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output, Program
from softfuse.ir.transform import walk

_META = torch.device("meta")
_SHORTEST_SLICE = 256  # a CPU takes about a microsecond to start on each


class Named(NamedTuple):
    """A tensor with one dimension per axis."""

    tensor: Tensor
    axes: tuple[Axis, ...]

    def along(self, axes: Sequence[Axis]) -> Tensor:
        """The tensor with its dimensions in this order, and of size 1 where it lacks an axis."""
        if tuple(axes) == self.axes:
            return self.tensor
        permuted = self.tensor.permute([self.axes.index(axis) for axis in axes if axis in self.axes])
        return permuted[tuple(slice(None) if axis in self.axes else None for axis in axes)]


def allocate(buffer: Buffer, symbols: Symbols, device: torch.device) -> Tensor:
    shape = [evaluate(size, symbols) for size in buffer.shape]
    return torch.empty_permuted(shape, buffer.order or tuple(range(len(shape))), dtype=buffer.dtype, device=device)


_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.add_, "sub": Tensor.sub_, "mul": Tensor.mul_, "div": Tensor.div_, "exp": Tensor.exp_,
}  # fmt: skip
# PyTorch's last bit of these depends on whether an element falls in a CPU's whole vector or in the rest.
_BY_POSITION = ("sigmoid", "exp2", "pow")


class Recipe:
    """The order in which to compute some roots, and when each value is spent.

    `own` has the nodes whose tensors nobody else holds: new ones, and those of `donated` buffers.
    """

    def __init__(self, roots: Sequence[Node], known: Container[Node] = (), donated: Container[Buffer] = ()) -> None:
        self.roots = roots
        needs: dict[Node, tuple[Node, ...]] = {}
        wanted, order = set(roots), walk(roots, lambda node: node not in known)
        for node in reversed(order):
            if node in wanted and node not in known:
                needs[node] = operands_of(node)
                wanted.update(needs[node])
        users = Counter([*roots, *(arg for args in needs.values() for arg in args)])
        once = {node for node, count in users.items() if count == 1}
        loads = Counter(node.attr for node in needs if node.op == "load")
        self.own: set[Node] = set()
        self.steps: list[tuple[Node, tuple[Node, ...], list[Node], bool]] = []
        for node in filter(needs.__contains__, order):
            first = next(iter(needs[node]), None)
            is_free = first in self.own and first in once
            is_donated = node.op == "load" and node.attr in donated and loads[node.attr] == 1 and _is_whole(node)
            if node.op in OPS or is_donated or (node.op == "sum" and (is_free or len(needs[node]) == 2)):
                self.own.add(node)
            users.subtract(needs[node])
            overwrites = (
                is_free and node.op in _IN_PLACE and node.args[0].axes == node.axes and node.dtype.is_floating_point
            )
            self.steps.append(
                (node, needs[node], [arg for arg in dict.fromkeys(needs[node]) if not users[arg]], overwrites)
            )
        self.own &= once


def _is_whole(load: Node) -> bool:
    dims = [factors_of(at, size) for at, size in zip(load.args, load.attr.shape, strict=True)]
    return None not in dims and sum(len(dim or ()) for dim in dims) == len(load.axes)


class Interpreter:
    """Evaluates nodes. `windows` limits axes to a range of positions, in reductions too."""

    def __init__(
        self,
        buffers: Mapping[Buffer, Tensor],
        symbols: Symbols,
        device: torch.device,
        windows: Mapping[Axis, range] | None = None,
        repeatable: bool = False,
    ) -> None:
        self.buffers, self.symbols, self.device, self.windows = buffers, symbols, device, windows or {}
        self.repeatable = repeatable

    def window(self, axis: Axis) -> range:
        return self.windows[axis] if axis in self.windows else range(evaluate(axis.size, self.symbols))

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        return [len(self.window(axis)) for axis in axes]

    def run(self, roots: Sequence[Node], known: Mapping[Node, Named] | None = None) -> list[Named]:
        return self.follow(Recipe(roots, known or ()), known)

    def follow(self, recipe: Recipe, known: Mapping[Node, Named] | None = None) -> list[Named]:
        values = dict(known or {})
        for node, operands, spent, overwrites in recipe.steps:
            args = [values[arg] for arg in operands]
            if overwrites and not any(arg.tensor.requires_grad and torch.is_grad_enabled() for arg in args):
                _IN_PLACE[node.op](args[0].tensor, *(arg.along(args[0].axes) for arg in args[1:]))
                values[node] = args[0]
            else:
                values[node] = self._node(node, args)
            for arg in spent:
                del values[arg]
        return [values[root] for root in recipe.roots]

    def destination(self, output: Output) -> Tensor:
        """The output's window of its buffer, with one dimension per axis."""
        assert not output.places
        whole = self.buffers[output.buffer].view([evaluate(axis.size, self.symbols) for axis in output.axes])
        return whole[tuple(slice(w.start, w.stop) for w in map(self.window, output.axes))]

    def add_to(self, output: Output, value: Named) -> None:
        if output.places:
            places = tuple(x.along(output.axes) for x in self.run(output.places))
            self.buffers[output.buffer][places] += value.along(output.axes)
        else:
            self.destination(output).add_(value.along(output.axes))

    def _node(self, node: Node, args: list[Named]) -> Named:
        axes = ordered(node.axes)
        if node.op in _BY_POSITION and self.repeatable and self.device.type == "cpu":
            return Named(OPS[node.op].meaning(*(_evenly(arg.along(axes)) for arg in args)).to(node.dtype), axes)
        if node.op in OPS:
            return Named(OPS[node.op].meaning(*(arg.along(axes) for arg in args)), axes)
        match node.op:
            case "const":
                value = evaluate(node.attr, self.symbols)
                wide = torch.float64 if node.dtype.is_floating_point else node.dtype
                return Named(torch.full((), value, dtype=wide, device=self.device).to(node.dtype), ())
            case "size":
                return Named(
                    torch.full((), evaluate(node.attr.size, self.symbols), device=self.device, dtype=node.dtype), ()
                )
            case "index":
                window = self.window(node.attr)
                return Named(torch.arange(window.start, window.stop, device=self.device), axes)
            case "load":
                return self._load(node, args)
            case "cast" | "detach":
                return Named(args[0].tensor.to(node.dtype), args[0].axes)
            case "narrow":
                return Named(args[0].tensor.to(node.attr).to(node.dtype), args[0].axes)
            case "foreign":
                return Named(node.attr(*(arg.along(axes).expand(self.shape(axes)) for arg in args)), axes)
            case "take":
                (x, at), (axis,) = args, node.over
                source = x.along((*axes, axis)).expand(self.shape((*axes, axis)))
                return Named(source.gather(-1, at.along(axes).long().expand(self.shape(axes))[..., None])[..., 0], axes)
            case "scan" | "rowwise" | "ranking":
                return self._along_rows(node, args)
            case "scatter":
                return self._scatter(node, args)
            case "sum" if len(args) == 2:
                return (contract_repeatably if self.repeatable and node.is_large else contract)(args[0], args[1], axes)
        return self._reduce(node, args)

    def _load(self, node: Node, subscripts: list[Named]) -> Named:
        tensor, axes = self.buffers[node.attr], ordered(node.axes)
        if subscripts:
            clamped = (at.along(axes).clamp(0, size - 1) for at, size in zip(subscripts, tensor.shape, strict=True))
            return Named(tensor[tuple(clamped)].to(node.dtype), axes)
        strides, offset = dict.fromkeys(axes, 0), tensor.storage_offset()
        for form, stride in zip(filter(None, map(affine, node.args)), tensor.stride(), strict=True):
            offset += evaluate(form.offset, self.symbols) * stride
            for axis, step in form.steps.items():
                strides[axis] += evaluate(step, self.symbols) * stride
        offset += sum(self.window(axis).start * stride for axis, stride in strides.items())
        return Named(tensor.as_strided(self.shape(axes), list(strides.values()), offset).to(node.dtype), axes)

    def _reduce(self, node: Node, args: list[Named]) -> Named:
        # Keeping the operand's order in memory saves a transposition here, and another when it is stored.
        strides = dict(zip(args[0].axes, args[0].tensor.stride(), strict=True))
        kept = tuple(sorted(ordered(node.axes), key=lambda axis: -strides.get(axis, 0)))
        axes = (*kept, *ordered(node.over))
        x, *positions = (arg.along(axes).expand(self.shape(axes)) for arg in args)
        dims = tuple(range(len(kept), len(axes)))
        if node.op == "sum" and all(x.shape[dim] == 1 for dim in dims):
            return Named(x.squeeze(dims), kept)
        if node.op in ("sum", "centre") and self.repeatable and node.is_large and x.is_floating_point():
            terms = x.flatten(len(kept)).unbind(-1)  # in the order of a kernel's loop; PyTorch's depends on the layout
            total = functools.reduce(torch.add, terms, x.new_zeros(self.shape(kept)))
            return Named(total if node.op == "sum" else total / len(terms), kept)
        if node.op in ("sum", "centre"):
            return Named(x.sum(dims) if node.op == "sum" else x.mean(dims), kept)
        top = x.amax(dims, keepdim=node.op == "argmax")
        if node.op == "argmax":
            top = torch.where((x == top) | (x != x), positions[0], torch.iinfo(torch.int64).max).amin(dims)
        return Named(top.clamp(min=torch.finfo(top.dtype).min) if node.op == "pivot" else top, kept)

    def _along_rows(self, node: Node, args: list[Named]) -> Named:
        (axis,), new = node.over or [node.attr.axis], node.attr.targets if node.over else (node.attr.axis,)
        others = ordered(node.axes.difference(new))
        rows = [arg.along((*others, axis)).expand(self.shape((*others, axis))) for arg in args]
        result = _running_sum(rows[0], *node.attr[1:]) if node.op == "scan" else node.attr.function(*rows)
        return Named(result, (*others, *new))

    def _scatter(self, node: Node, args: list[Named]) -> Named:
        """Axes that no bin depends on go in whole slices. A GPU sorts every position that it is given."""
        targets = node.attr.targets
        sliced = ordered(node.axes.difference(targets, *(at.axes for at in node.args[1:])))
        sliced = sliced if math.prod(self.shape(sliced)) >= _SHORTEST_SLICE else ()
        kept = ordered(node.axes.difference(targets, sliced))
        axes, results = (*kept, *ordered(node.over)), (*kept, *targets, *sliced)
        places = [Named(torch.arange(len(self.window(axis)), device=self.device), (axis,)) for axis in kept]
        sizes = self.shape((*kept, *targets))
        at = [x.along(axes).clamp(0, size - 1) for x, size in zip([*places, *args[1:]], sizes, strict=True)]
        flat = functools.reduce(torch.add, (x * math.prod(sizes[n + 1 :]) for n, x in enumerate(at)))
        flat = flat.expand(self.shape(axes)).reshape(-1)
        values = args[0].along((*axes, *sliced)).expand(self.shape((*axes, *sliced)))
        values = values.reshape(len(flat), *self.shape(sliced))
        total = torch.zeros(math.prod(sizes), *self.shape(sliced), dtype=node.dtype, device=self.device)
        # On the other device, either would add in an order that varies between runs.
        total = (
            total.index_add_(0, flat, values) if self.device.type == "cpu" else total.index_put_((flat,), values, True)
        )
        return Named(total.view(self.shape(results)), results)


def _evenly(x: Tensor) -> Tensor:
    """An operand whose result does not depend on its place: with bits to spare, or else not in vectors at all."""
    return torch.stack([x, x], -1)[..., 0] if x.dtype == torch.float64 else x.double()


def _running_sum(x: Tensor, reverse: bool, block: int | None, in_logs: bool) -> Tensor:
    size, (run, nothing) = x.shape[-1], (torch.logcumsumexp, -torch.inf) if in_logs else (torch.cumsum, 0)
    x = pad(x, (0, -size % block), value=nothing).unflatten(-1, (-1, block)) if block else x[..., None, :]
    return (run(x.flip(-1), -1).flip(-1) if reverse else run(x, -1)).flatten(-2)[..., :size]


def operands_of(node: Node) -> tuple[Node, ...]:
    """What must be computed first. Views need no subscripts, and products never form their terms."""
    if node.op == "load":
        forms = [affine(arg) for arg in node.args]
        backwards = any(isinstance(step, int) and step < 0 for form in forms if form for step in form.steps.values())
        return node.args if None in forms or backwards else ()
    term = node.args[0] if node.op == "sum" and node.dtype.is_floating_point else None
    if term and term.op == "mul" and all(node.over <= x.axes < term.axes for x in term.args):
        return term.args
    return node.args


def as_stored(node: Node) -> Node:
    """A load that is not widened, which would copy it."""
    return make("load", node.args, node.attr.dtype, node.attr) if node.op == "load" else node


def contract(a: Named, b: Named, axes: tuple[Axis, ...]) -> Named:
    letters = dict(zip(dict.fromkeys(a.axes + b.axes), string.ascii_letters, strict=False))
    left, right, result = ("".join(letters[axis] for axis in group) for group in (a.axes, b.axes, axes))
    return Named(torch.einsum(f"{left},{right}->{result}", a.tensor, b.tensor), axes)


def contract_repeatably(a: Named, b: Named, axes: tuple[Axis, ...]) -> Named:
    """A GEMM's last bits vary with its shape. These do not, so that a score equals the maximum that it once was."""
    if a.tensor.dtype != torch.float64 and a.tensor.device.type != "mps":
        wide = contract(Named(a.tensor.double(), a.axes), Named(b.tensor.double(), b.axes), axes)
        return Named(wide.tensor.to(a.tensor.dtype), axes)
    summed = ordered({*a.axes, *b.axes}.difference(axes))
    x, y = (side.along((*summed, *axes)).flatten(0, len(summed) - 1) for side in (a, b))
    return Named(functools.reduce(torch.add, map(torch.mul, x, y)), axes)


def run_program(
    program: Program,
    buffers: MutableMapping[Buffer, Tensor],
    symbols: Symbols,
    device: torch.device,
    recipe: Recipe | None = None,
    repeatable: bool = False,
) -> list[Tensor]:
    """Compute the program's outputs, and add them to `buffers`."""
    interpreter = Interpreter(buffers, symbols, device, repeatable=repeatable)
    recipe = recipe or Recipe(program.values)
    values = interpreter.follow(recipe)
    for output in program.outputs:
        tensor, wanted = values.pop(0).along(output.axes), allocate(output.buffer, symbols, _META)
        is_laid_out = tensor.is_contiguous() and wanted.is_contiguous() and tensor.numel() == wanted.numel()
        if output.value in recipe.own and is_laid_out and tensor.dtype == wanted.dtype:
            buffers[output.buffer] = tensor.view(wanted.shape).data  # autograd must not see a view
        else:
            buffers[output.buffer] = allocate(output.buffer, symbols, device)
            interpreter.destination(output).copy_(tensor)
    return [buffers[output.buffer] for output in program.outputs]
