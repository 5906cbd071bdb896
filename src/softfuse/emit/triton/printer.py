"""Prints a kernel as a Triton module. One program runs one position of the grid."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

import torch

from softfuse.emit.arguments import Arguments, View
from softfuse.emit.lines import Lines
from softfuse.emit.triton.spelling import HELPERS, bare_literal, spell, takes_bare_literals, triton_type, typed_literal
from softfuse.ir.axes import Axis, Dim, ordered
from softfuse.ir.nodes import BOOL, DOUBLE, FLOAT, HALVES, Node, const, lowest
from softfuse.ir.transform import walk
from softfuse.plan.skipping import DEAD, FULL, PARTIAL
from softfuse.tile.statements import Kernel, Let, Loop, Product, Statement, Store, Visit, layout

_RESERVED = (*keyword.kwlist, *dir(builtins), *HELPERS, "tl", "triton", "libdevice", "kernel", "task", "first", "stop")
# Names that Triton's launcher takes for itself.
_RESERVED += ("grid", "warmup", "options", "params", "specialization", "backend", "num_warps", "num_stages", "debug")


class Descriptor(NamedTuple):
    """A view that is loaded by the tensor memory accelerator. `axes` end with the tile's."""

    name: str
    view: View
    axes: Dim


class Printed(NamedTuple):
    """`source` defines `kernel`, which takes the pointers, the descriptors and then the numbers."""

    source: str
    arguments: Arguments
    descriptors: tuple[Descriptor, ...]


def descriptor_axes(kernel: Kernel, let: Let) -> Dim:
    """A batch axis that only pads the kernel is kept, so that a batch of one prints the same."""
    view, tile = View(let.value), layout(let.target)
    batch = [axis for axis in (*kernel.owned, *kernel.grid) if axis not in kernel.blocks]
    others = ordered(view.axes.difference(batch, tile))
    return (*(axis for axis in batch if axis in view.axes or axis.size == 1), *others, *tile)


def print_kernel(kernel: Kernel, by_descriptor: Container[Let] = ()) -> Printed:
    return _Printer(kernel, by_descriptor).printed()


class _Printer:
    def __init__(self, kernel: Kernel, by_descriptor: Container[Let]) -> None:
        self.kernel, self.by_descriptor = kernel, by_descriptor
        self.arguments = Arguments(kernel, _RESERVED)
        self.names = self.arguments.names
        self.out = Lines("    ", "#", depth=1)
        self.descriptors: dict[Node, Descriptor] = {}
        self.stored_as: dict[Node, torch.dtype] = {}
        self.aligned: set[str] = set()
        # Tile axes whose current block is known to lie wholly inside.
        self.whole = {axis for axis, size in kernel.sizes.items() if size % kernel.blocks[axis] == 0}

    def printed(self) -> Printed:
        kernel, arguments = self.kernel, self.arguments
        self.out.add("task, part = tl.program_id(0), 0")
        for axis in reversed((*kernel.owned, *kernel.grid)):
            name, size = self.names.axis(axis), arguments.size(axis)
            if axis in kernel.blocks:  # from the end, where a triangle's rows are longest
                blocks = f"tl.cdiv({size}, {kernel.blocks[axis]})"
                self.out.add(
                    f"{name}, task = ({blocks} - 1 - task % {blocks}) * {kernel.blocks[axis]}, task // {blocks}"
                )
                self.enter(axis)
            else:
                self.out.add(f"{name}, task = (task % {size}).to(tl.int64), task // {size}")
        for axis, width in kernel.sizes.items():
            if kernel.blocks[axis] >= width:
                self.out.add(f"{self.names.axis(axis)} = 0")
                self.enter(axis)
        self.body(kernel.body)

        body, numbers = str(self.out), arguments.parameters.values()
        names = [*arguments.pointers.values(), *(x.name for x in self.descriptors.values())]
        names += [f"{x.name}: tl.float64" if x.dtype == DOUBLE else x.name for x in numbers]
        # Only the alignment of a matrix is worth a kernel of its own.
        varying = [x.name for x in numbers if x.dtype != DOUBLE and x.name not in self.aligned]
        source = [
            "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n",
            *(text for name, text in HELPERS.items() if re.search(rf"\b{name}[(,]", body)),
            f"\n@triton.jit(do_not_specialize={varying!r})",
            "def kernel(",
            *(f"    {name}," for name in names),
            "):",
            body,
        ]
        return Printed("\n".join(source) + "\n", arguments, tuple(self.descriptors.values()))

    # ---- axes -----------------------------------------------------------------------------------

    def lanes(self, axis: Axis) -> str:
        return self.names.of(("lanes", axis), f"lanes_{self.names.axis(axis)}")

    def inside(self, axis: Axis) -> str:
        return self.names.of(("inside", axis), f"inside_{self.names.axis(axis)}")

    def enter(self, axis: Axis) -> None:
        self.out.add(f"{self.lanes(axis)} = tl.arange(0, {self.kernel.blocks[axis]})")
        if counter := self.kernel.counters.get(axis):
            number = f"tl.cast({self.names.axis(axis)} // {self.kernel.blocks[axis]}, tl.int64)"
            self.out.add(f"{self.names.axis(counter)} = {number}")
        if axis not in self.whole:
            self.out.add(
                f"{self.inside(axis)} = {self.lanes(axis)} < {self.arguments.size(axis)} - {self.names.axis(axis)}"
            )

    def spread(self, text: str, axis: Axis, axes: Dim) -> str:
        return text if len(axes) < 2 else f"{text}[:, None]" if axis is axes[0] else f"{text}[None, :]"

    def mask(self, over: Iterable[Axis], axes: Dim) -> str:
        return " & ".join(self.spread(self.inside(axis), axis, axes) for axis in over if axis not in self.whole)

    def shape(self, axes: Dim) -> str:
        return str([self.kernel.blocks[axis] for axis in axes])

    # ---- statements -----------------------------------------------------------------------------

    def name(self, variable: Node) -> str:
        return self.names.of(variable, variable.attr.name)

    def body(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            match statement:
                case Let():
                    self.out.cite(statement.label)
                    self.out.add(f"{self.name(statement.target)} = {self.let(statement)}")
                case Product():
                    self.product(statement)
                case Store():
                    self.store(statement)
                case Loop():
                    self.loop(statement)
                case Visit():
                    self.visit(statement)

    def loop(self, loop: Loop) -> None:
        axis, size = loop.axis, self.arguments.size(loop.axis)
        if axis not in self.kernel.blocks:
            step = self.names.of(("step", axis), "step")
            with self.out.block(f"for {step} in range({size}):"):
                self.out.add(f"{self.names.axis(axis)} = tl.cast({step}, tl.int64)")
                self.body(loop.body)
        elif axis.long:  # only the last block pays for edge masks
            edge = f"{size} // {self.kernel.blocks[axis]} * {self.kernel.blocks[axis]}"
            self.blocks(axis, "0", edge, loop.body, whole=True)
            self.blocks(axis, edge, size, loop.body, whole=False, options=", num_stages=1")
        else:
            self.blocks(axis, "0", size, loop.body, whole=axis in self.whole)

    def blocks(
        self, axis: Axis, start: str, stop: str, body: Iterable[Statement], whole: bool, options: str = ""
    ) -> None:
        before = set(self.whole)
        self.whole |= {axis} if whole else set()
        with self.out.block(
            f"for {self.names.axis(axis)} in tl.range({start}, {stop}, {self.kernel.blocks[axis]}{options}):"
        ):
            self.enter(axis)
            self.body(body)
        self.whole = before

    def visit(self, visit: Visit) -> None:
        """Tiles of one kind come in runs, and each run is a plain loop that Triton can pipeline."""
        (tiles,) = layout(visit.kind)
        kind, count = self.name(visit.kind), self.kernel.blocks[tiles]
        self.out.add(f"{kind} = tl.where({self.inside(tiles)}, {kind}, {DEAD})")
        self.out.add(f"first = next_tile({kind} != {DEAD}, 0, {count})")
        start, stop = (
            f"({self.names.axis(tiles)} + {x}) * {self.kernel.blocks[visit.axis]}" for x in ("first", "stop")
        )
        with self.out.block(f"while first < {count}:"):
            self.out.add(f"stop = next_tile({kind} != {FULL}, first, {count})")
            self.blocks(visit.axis, start, stop, visit.full or visit.partial, whole=True)
            self.out.add(f"first, stop = stop, next_tile({kind} != {PARTIAL}, stop, {count})")
            self.blocks(visit.axis, start, stop, visit.partial, whole=False)
            self.out.add(f"first = next_tile({kind} != {DEAD}, stop, {count})")

    def let(self, let: Let) -> str:
        value, axes = let.value, layout(let.target)
        if value.op == "load":
            self.stored_as[let.target] = value.attr.dtype
            return self.described(let) if let in self.by_descriptor else self.load(value, axes)
        if value.op == "scan":
            return self.scan(value, axes)
        if value.op == "take":
            (source, at), (axis,) = value.args, value.over
            text = self.expression(source, layout(source))
            return f"tl.gather({text}, {self.name(at)}.to(tl.int32), {layout(source).index(axis)})"
        if value.over:
            return self.reduction(value, axes)
        if value.number is not None:
            return f"tl.full({self.shape(axes)}, {bare_literal(value)}, {triton_type(value.dtype)})"
        return self.filled(value, axes)

    def scan(self, value: Node, axes: Dim) -> str:
        text, (axis, reverse, _, in_logs) = self.expression(value.args[0], axes), value.attr
        if mask := self.mask([axis], axes):
            text = f"tl.where({mask}, {text}, {bare_literal(lowest(value.dtype)) if in_logs else 0})"
        if in_logs:
            return f"tl.associative_scan({text}, {axes.index(axis)}, logaddexp, reverse={reverse})"
        return f"tl.cumsum({text}, {axes.index(axis)}, reverse={reverse})"

    def filled(self, value: Node, axes: Dim) -> str:
        text = self.expression(value, axes)
        return text if value.axes.issuperset(axes) else f"tl.broadcast_to({text}, {self.shape(axes)})"

    def reduction(self, value: Node, kept: Dim) -> str:
        (axis,), x = value.over, value.args[0]
        layouts = (layout(y) for y in walk([x]) if y.op == "var" and len(layout(y)) > len(kept))
        axes = next(layouts, (*kept, axis))
        text, dim = self.filled(x, axes), axes.index(axis)
        if mask := self.mask([axis], axes):
            identity = const(0, x.dtype) if value.op == "sum" else lowest(x.dtype)
            text = f"tl.where({mask}, {text}, {typed_literal(identity)})"
        if x.dtype == BOOL:
            return f"tl.max({text}.to(tl.int32), {dim}) > 0"
        function = (
            "tl.sum"
            if value.op == "sum"
            else "max_with_nan"
            if value.op == "max" and x.dtype.is_floating_point
            else "tl.max"
        )
        return f"{function}({text}, {dim})"

    def product(self, product: Product) -> None:
        self.out.cite(product.label)
        axes, target = layout(product.target), self.name(product.target)
        a, b = (product.left, product.right) if axes[0] in product.left.axes else (product.right, product.left)
        stored = {self.stored_as[x] for x in (a, b) if x in self.stored_as and any(not y.long for y in x.axes)}
        dtype = stored.pop() if len(stored) == 1 and stored <= {*HALVES} else product.target.dtype

        def side(x: Node, depth_at: int) -> str:
            text = self.name(x)
            if x not in self.stored_as and (mask := self.mask([product.depth], layout(x))):
                text = f"tl.where({mask}, {text}, 0.0)"
            text += "" if self.stored_as.get(x, x.dtype) == dtype else f".to({triton_type(dtype)})"
            return text if layout(x)[depth_at] is product.depth else f"tl.trans({text})"

        operands = [side(a, 1), side(b, 0)]
        if product.keep is not None:
            operands.append(self.expression(product.target * product.keep, axes))
        operands += {FLOAT: ['input_precision="tf32x3"'], DOUBLE: ["out_dtype=tl.float64"]}.get(dtype, [])
        self.out.add(f"{target} = tl.dot({', '.join(operands)})")

    # ---- memory ---------------------------------------------------------------------------------

    def corner(self, place: Node, axes: Dim) -> str:
        """The address of the tile's first element, in 64 bits."""
        steps = (f"tl.cast({self.names.axis(x)}, tl.int64) * {self.arguments.stride(place, x)}" for x in axes)
        return " + ".join([*self.arguments.start(place), *steps])

    def addresses(self, place: Node, axes: Dim) -> str:
        view = View(place)
        if not view.gathered:
            own = tuple(axis for axis in axes if axis in place.axes)
            offsets = [self.spread(f"({self.lanes(x)} * {self.arguments.stride(place, x)})", x, axes) for x in own]
            text = self.corner(place, own) + (f" + ({' + '.join(offsets)})" if own else "")
            strides = {self.arguments.stride(place, x) for x in (*self.arguments.batch, *own)}
            self.aligned |= (
                strides if len(own) == 2 and not place.is_large else {self.arguments.stride(place, x) for x in own}
            )
            return text
        terms = self.arguments.start(place)
        for axis in (x for x in axes if x in view.axes):  # the features of a row that is looked up
            stride = self.arguments.stride(place, axis)
            terms.append(self.spread(f"(({self.names.axis(axis)} + {self.lanes(axis)}) * {stride})", axis, axes))
            self.aligned |= {stride, *(self.arguments.dimension(view.buffer, dim)[1] for dim in view.gathered)}
            self.aligned |= {self.arguments.stride(place, x) for x in self.arguments.batch}
        for dim, subscript in view.gathered.items():
            last, stride = self.arguments.dimension(view.buffer, dim)
            terms.append(
                f"tl.minimum(tl.maximum({self.expression(subscript, axes)}, 0), {last}).to(tl.int64) * {stride}"
            )
        return " + ".join(terms)

    def load(self, place: Node, axes: Dim) -> str:
        mask = "" if View(place).axes.isdisjoint(axes) else self.mask(axes, axes)
        return f"tl.load({self.addresses(place, axes)}{f', {mask}, 0' if mask else ''})"

    def described(self, let: Let) -> str:
        view, axes, tile = View(let.value), descriptor_axes(self.kernel, let), layout(let.target)
        name = self.names.of(("tiles", let.value), f"{view.buffer.name}_tiles")
        self.descriptors[let.value] = Descriptor(name, view, axes)
        at = ", ".join(self.names.axis(x) if x in tile else f"tl.cast({self.names.axis(x)}, tl.int32)" for x in axes)
        return f"{name}.load([{at}]).reshape({self.shape(tile)})"

    def store(self, store: Store) -> None:
        place, axes = store.place, layout(store.value)
        value, mask = self.expression(store.value, axes), self.mask(axes, axes) or "None"
        view = View(place)
        if not store.add:
            self.out.add(
                f"tl.store({self.addresses(place, axes)}, {value}.to({triton_type(view.buffer.dtype)}), {mask})"
            )
        elif not view.gathered and len(axes) == 2 and view.is_constant_along_diagonals(*axes):
            rest = ", ".join(f"{self.arguments.size(x)} - {self.names.axis(x)}" for x in axes)
            down, blocks = self.arguments.stride(place, axes[0]), self.shape(axes)[1:-1]
            self.out.add(
                f"add_diagonals({self.corner(place, axes)}, {down}, tl.where({mask}, {value}, 0.0), {rest}, {blocks})"
            )
        else:
            addresses = f"tl.broadcast_to({self.addresses(place, axes)}, {self.shape(axes)})"
            self.out.add(f'tl.atomic_add({addresses}, {value}, {mask}, sem="relaxed")')

    # ---- expressions ----------------------------------------------------------------------------

    def expression(self, node: Node, axes: Dim) -> str:
        match node.op:
            case "var":
                text = self.name(node) + (
                    "" if self.stored_as.get(node, node.dtype) == node.dtype else f".to({triton_type(node.dtype)})"
                )
                if len(own := layout(node)) == 2:
                    return text if own == axes else f"tl.trans({text})"
                return self.spread(text, own[0], axes) if own else text
            case "const":
                parameter = self.arguments.constant(node)
                return f"tl.full([], {parameter}, {triton_type(node.dtype)})" if parameter else typed_literal(node)
            case "size":
                return f"tl.full([], {self.arguments.size(node.attr)}, {triton_type(node.dtype)})"
            case "index" if node.attr in axes:
                text = self.spread(f"({self.names.axis(node.attr)} + {self.lanes(node.attr)})", node.attr, axes)
                return text if node.dtype == torch.int32 else f"{text}.to(tl.int64)"
            case "index":
                return f"tl.cast({self.names.axis(node.attr)}, {triton_type(node.dtype)})"
        bare = takes_bare_literals(node) and any(x.op != "const" for x in node.args)
        literals = {x for x in node.args if bare and x.number is not None and not self.arguments.constant(x)}
        return spell(node, [bare_literal(x) if x in literals else self.expression(x, axes) for x in node.args])
