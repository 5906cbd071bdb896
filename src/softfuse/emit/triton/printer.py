"""Prints a kernel as a Triton module. One program runs one position of the grid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from softfuse.emit.arguments import view_of
from softfuse.emit.triton.signature import Described, Printed, Signature
from softfuse.emit.triton.spelling import helpers_for, spell, triton_type
from softfuse.emit.triton.values import Values
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import BOOL, DOUBLE, FLOAT, HALVES, Node
from softfuse.plan.skipping import DEAD, FULL, PARTIAL
from softfuse.tile.chains import Chain, in_chains
from softfuse.tile.statements import (
    Kernel,
    Let,
    Loop,
    Product,
    Statement,
    Store,
    Visit,
    downstream,
    every_statement,
    layout,
)


def print_kernel(kernel: Kernel, described: Described = ()) -> Printed:
    return _Printer(kernel, described).printed()


def _may_be_pipelined(body: Sequence[Statement], keeps_ties: bool) -> bool:
    """Triton leaves a product running into the next step, and 3.6 may overwrite its operand's registers there.

    That cannot happen to operands in shared memory, or to those that wait for scores from the same unit
    (triton-lang/triton#9433). Scores in float64, and float32 ones that may tie, come from another.
    """
    inner = list(every_statement(body))
    loads = {x.target: x.value.attr.dtype for x in inner if isinstance(x, Let) and x.value.op == "load"}

    def waits(product: Product) -> bool:
        is_half = all(loads[x] in HALVES for x in (product.left, product.right) if x in loads)
        return product.target.is_large and product.target.dtype != DOUBLE and (is_half or not keeps_ties)

    scores = {x.target for x in inner if isinstance(x, Product) and waits(x)}
    waiting, products = downstream(body, scores), [x for x in body if isinstance(x, Product)]
    finished = {x.target for x in products if not x.keep}
    return all(
        not waiting.isdisjoint((x.left, x.right)) or loads.get(x.left) == loads.get(x.right) in HALVES
        for x in products
        if x.target not in finished
    )


class _Printer(Values):
    def __init__(self, kernel: Kernel, described: Described) -> None:
        super().__init__(kernel, Signature(kernel, described))
        loops = (x for x in every_statement(kernel.body) if isinstance(x, Loop | Visit))
        self.columns = {x.axis for x in loops if x.axis.long}
        cotangents = {x.target for x in kernel.loads if x.value.attr.cotangent}
        products = (x for x in every_statement(kernel.body) if isinstance(x, Product) and x.target.is_large)
        self.scores = {x.target for x in products if cotangents.isdisjoint((x.left, x.right))}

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

        text, functions = str(self.out), self.signature.definitions("triton")
        return self.signature.printed("triton", text, [*helpers_for("".join([text, *functions])), *functions])

    # ---- axes -----------------------------------------------------------------------------------

    def lanes(self, axis: Axis, axes: Dim = ()) -> str:
        return self.names.of(("lanes", axis), f"lanes_{self.names.axis(axis)}")

    def inside(self, axis: Axis, axes: Dim = ()) -> str:
        return self.names.of(("inside", axis), f"inside_{self.names.axis(axis)}")

    def positions(self, axis: Axis, axes: Dim) -> str:
        if axis not in self.columns:
            return super().positions(axis, axes)
        return f"across({self.names.axis(axis)}, {self.lanes(axis)}, 1)"

    def addresses(self, place: Node, axes: Dim) -> str:
        """Triton loads a column term in every thread that needs it, and would keep a pointer for each element."""
        if len(axes) != 1 or axes[0] not in self.columns.intersection(place.axes) or view_of(place).gathered:
            return super().addresses(place, axes)
        self.signature.aligned.add(stride := self.arguments.stride(place, axes[0]))
        return f"across({self.corner(place, axes)}, {self.lanes(axes[0])}, {stride})"

    def enter(self, axis: Axis) -> None:
        self.out.add(f"{self.lanes(axis)} = tl.arange(0, {self.kernel.blocks[axis]})")
        if counter := self.kernel.counters.get(axis):
            number = f"tl.cast({self.names.axis(axis)} // {self.kernel.blocks[axis]}, tl.int64)"
            self.out.add(f"{self.names.axis(counter)} = {number}")
        if axis not in self.whole:
            self.out.add(f"{self.inside(axis)} = {self.positions(axis, (axis,))} < {self.arguments.size(axis)}")

    # ---- statements -----------------------------------------------------------------------------

    def body(self, statements: Iterable[Statement]) -> None:
        for statement in in_chains(statements):
            match statement:
                case Let():
                    self.assign(statement)
                case Chain():
                    self.chain(statement)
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
            is_pipelined = _may_be_pipelined(loop.body, self.kernel.keeps_ties)
            steps = f"range({size})" if is_pipelined else f"tl.range({size}, num_stages=1)"
            with self.out.block(f"for {step} in {steps}:"):
                self.out.add(f"{self.names.axis(axis)} = tl.cast({step}, tl.int64)")
                self.body(loop.body)
        elif axis.long:  # only the last block pays for edge masks
            edge = f"{size} // {self.kernel.blocks[axis]} * {self.kernel.blocks[axis]}"
            self.run(axis, "0", edge, loop.body, whole=True)
            self.run(axis, edge, size, loop.body, whole=False, is_long=False)
        else:
            self.run(axis, "0", size, loop.body, whole=axis in self.whole)

    def run(
        self, axis: Axis, start: str, stop: str, body: Sequence[Statement], whole: bool, is_long: bool = True
    ) -> None:
        is_pipelined = is_long and _may_be_pipelined(body, self.kernel.keeps_ties)
        before, options = set(self.whole), "" if is_pipelined else ", num_stages=1"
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
            self.run(visit.axis, start, stop, visit.full or visit.partial, whole=True)
            self.out.add(f"first, stop = stop, next_tile({kind} != {PARTIAL}, stop, {count})")
            self.run(visit.axis, start, stop, visit.partial, whole=False)
            self.out.add(f"first = next_tile({kind} != {DEAD}, stop, {count})")

    def product(self, product: Product) -> None:
        self.out.cite(product.label)
        axes, target = layout(product.target), self.name(product.target)
        a, b = (product.left, product.right) if axes[0] in product.left.axes else (product.right, product.left)
        stored = {self.stored_as[x] for x in (a, b) if x in self.stored_as and any(not y.long for y in x.axes)}
        dtype = stored.pop() if len(stored) == 1 and stored <= {*HALVES} else product.target.dtype

        def side(x: Node, depth_at: int, limb: int) -> str:
            text = f"rounded_off({self.name(x)})" if limb and x is product.left else self.name(x)
            if x not in self.stored_as and (mask := self.mask([product.depth], layout(x))):
                text = f"tl.where({mask}, {text}, 0.0)"
            if x not in self.stored_as and any(y.itemsize == 1 for y in self.stored_as.values()):
                text = f"untraced({text})"  # or it is laid out to suit the narrowest load behind it, even a mask's
            text += "" if self.stored_as.get(x, x.dtype) == dtype else f".to({triton_type(dtype)})"
            return text if layout(x)[depth_at] is product.depth else f"tl.trans({text})"

        start = [self.expression(product.target * product.keep, axes)] if product.keep is not None else []
        # The three passes add up in another order once a tile is turned, or its features are cut otherwise.
        precision = "ieee" if self.kernel.keeps_ties and product.target.is_large else "tf32x3"
        options = {FLOAT: [f'input_precision="{precision}"'], DOUBLE: ["out_dtype=tl.float64"]}.get(dtype, [])
        for limb in range(product.limbs):
            operands = [side(a, 1, limb), side(b, 0, limb), *([target] if limb else start), *options]
            self.out.add(f"{target} = tl.dot({', '.join(operands)})")

    def let(self, let: Let) -> str:
        if let not in self.signature.described:
            return super().let(let)
        self.stored_as[let.target] = let.value.attr.dtype
        (name, _, axes), tile = self.signature.descriptor(let), layout(let.target)
        at = ", ".join(self.names.axis(x) if x in tile else f"tl.cast({self.names.axis(x)}, tl.int32)" for x in axes)
        text = f"{name}.load([{at}]).reshape({self.shape(tile)})"
        return f"{text} != 0" if let.value.dtype == BOOL else text  # which TMA loads as bytes

    def expression(self, node: Node, axes: Dim) -> str:
        if node.op != "add" or self.scores.isdisjoint(node.args) or self.scalars:  # a chain hides the sum as well
            return super().expression(node, axes)
        # Triton would start a product that has no other use from the other term, so that sweeps would round apart.
        terms = ((x, self.expression(x, axes)) for x in node.args)
        return spell(node, [f"untraced({text})" if x in self.scores else text for x, text in terms])
