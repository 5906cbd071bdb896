"""Prints a kernel as C++. Every tile is an array, with vectors along its last axis."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import NamedTuple

import torch

from softfuse.emit.arguments import Arguments, View
from softfuse.emit.cpp.loops import (
    LONGEST_UNROLLED,
    Accumulation,
    Nest,
    is_staged,
    nests,
    statements_of,
    with_epilogues,
)
from softfuse.emit.cpp.spelling import ELEMENT, STORED, VECTOR, literal, spell
from softfuse.emit.lines import Lines
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import BOOL, FLOAT, INT, Node, const, lowest
from softfuse.plan.skipping import DEAD, FULL
from softfuse.tile.statements import (
    Kernel,
    Let,
    Loop,
    Product,
    Statement,
    Store,
    Visit,
    every_statement,
    layout,
    reads,
    writes,
)

_HEADERS = ("vectors.h", "functions.h", "memory.h", "tables.h", "product.h")
_WIDEST_VECTOR = 16
_WIDEST_PAIRED = 256  # operands are packed on the stack
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
class compl concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template this
thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
xor xor_eq linux unix given scratch thread task item rest tasks items line at tile flush kernel run Given"""


class Printed(NamedTuple):
    """`source` defines `kernel(Given*)`. `Given` is three words for the threads, the pointers, then the numbers."""

    source: str
    arguments: Arguments
    scratch_bytes: int


@functools.cache
def prelude() -> str:
    return "\n".join(resources.files(__package__).joinpath(name).read_text() for name in _HEADERS)


@functools.cache
def _reserved() -> frozenset[str]:
    code = re.sub(r"//.*", "", prelude())
    callable_names = re.findall(r"(\w+)\s*[(<{]", code) + re.findall(r"\b[A-Z_]{3,}\b", code)
    spelled = re.findall(r"\w+", " ".join([*ELEMENT.values(), *VECTOR.values(), *STORED.values()]))
    by_macro = re.findall(r"(?:BY_LANE|COMPARISON)\((\w+)", code)
    return frozenset(name for name in (*callable_names, *spelled, *by_macro, *_KEYWORDS.split()) if len(name) > 1)


def print_kernel(kernel: Kernel) -> Printed:
    return _Printer(kernel).printed()


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.arguments = Arguments(kernel, _reserved())
        self.names = self.arguments.names
        self.out = Lines("  ", "//", depth=3)
        statements = [x for x in every_statement(kernel.body) if not isinstance(x, Loop)]
        statements = [Visit(x.axis, x.kind, (), ()) if isinstance(x, Visit) else x for x in statements]
        self.uses = Counter(x for statement in statements for x in {*reads(statement), *writes(statement)})
        self.declared: set[Node] = set()
        self.in_register: set[Node] = set()
        loads = (x for x in statements if isinstance(x, Let) and x.value.op == "load")
        self.bfloat16s = {x.target for x in loads if x.value.attr.dtype == torch.bfloat16}
        self.holders: dict[Node, str] = {}
        self.scratch_bytes = 0
        self.slots: dict[Node, tuple[int, int]] = {}
        self.free_slots: list[tuple[int, int]] = []

    def printed(self) -> Printed:
        kernel, arguments = self.kernel, self.arguments
        self.position("item", kernel.grid)
        for axis, size in kernel.sizes.items():
            if kernel.blocks[axis] >= size:
                self.out.add(f"constexpr int {self.names.axis(axis)} = 0, {self.count(axis)} = {size};")
        self.body(kernel.body)
        items, self.out = self.out, Lines("  ", "//", depth=1)

        tasks = (*kernel.owned, kernel.part)
        self.out.add(f"const i64 tasks = {' * '.join(map(self.positions, tasks))};")
        self.out.add(f"const i64 items = {' * '.join(map(self.positions, kernel.grid))};")
        with self.out.block("for (i64 task; (task = __atomic_fetch_add(&given->next_task, 1, 0)) < tasks;) {", "}"):
            self.position("task", tasks)
            with self.out.block(f"for (i64 item = part; item < items; item += {arguments.size(kernel.part)}) {{", "}"):
                self.out.lines += items.lines

        fields = [(f"{STORED[buffer.dtype]}*", name) for buffer, name in arguments.pointers.items()]
        fields += [(ELEMENT[p.dtype], p.name) for p in arguments.parameters.values()]
        source = [
            "struct Given {",
            "  i64 next_task, next_thread;",
            "  char* scratch;",
            *(f"  {kind} {name};" for kind, name in fields),
            "};",
            "",
            "// Every thread runs this, and takes tasks until none is left.",
            'extern "C" void kernel(Given* given) {',
            "  [[maybe_unused]] FlushDenormals flush;",
            "  const i64 thread = __atomic_fetch_add(&given->next_thread, 1, 0);",
            f"  char* const scratch = given->scratch + thread * {self.scratch_bytes};",
            *(f"  const auto {name} = given->{name};" for _, name in fields),
            str(self.out),
            "}",
        ]
        return Printed("\n".join(source) + "\n", arguments, self.scratch_bytes)

    # ---- axes -----------------------------------------------------------------------------------

    def count(self, axis: Axis) -> str:
        """The name for how much of the current block lies inside the axis."""
        return self.names.of(("count", axis), f"count_{self.names.axis(axis)}")

    def positions(self, axis: Axis) -> str:
        size = self.arguments.size(axis)
        return f"blocks_of({size}, {self.kernel.blocks[axis]})" if axis in self.kernel.blocks else size

    def position(self, number: str, axes: Dim) -> None:
        for axis in reversed(axes):
            name, positions = self.names.axis(axis), self.positions(axis)
            if axis in self.kernel.blocks:  # from the end, where a triangle's rows are longest
                self.out.add(
                    f"const i64 {name} = ({positions} - 1 - {number} % {positions}) * {self.kernel.blocks[axis]};"
                )
                self.define_count(axis)
            else:
                self.out.add(f"const i64 {name} = {number} % {positions};")
            number = f"{number} / {positions}"

    def define_count(self, axis: Axis) -> None:
        rest = f"{self.arguments.size(axis)} - {self.names.axis(axis)}"
        self.out.add(f"const int {self.count(axis)} = least({self.kernel.blocks[axis]}, {rest});")
        if counter := self.kernel.counters.get(axis):
            self.out.add(
                f"const i64 {self.names.axis(counter)} = {self.names.axis(axis)} / {self.kernel.blocks[axis]};"
            )

    def pitch(self, axes: Dim) -> str:
        block = self.kernel.blocks[axes[-1]]
        return str(block) if block % _WIDEST_VECTOR == 0 else f"padded({block})"

    # ---- storage --------------------------------------------------------------------------------

    def name(self, variable: Node) -> str:
        return self.names.of(variable, variable.attr.name)

    def space(self, variable: Node) -> str:
        """Scratch for a tile, where one of the same size lay before if possible: that is still in the cache."""
        *lines, lanes = (self.kernel.blocks[axis] for axis in layout(variable))
        width = 4 if variable.dtype == BOOL else variable.dtype.itemsize
        size = math.prod(lines) * -(-lanes // _WIDEST_VECTOR) * _WIDEST_VECTOR * width
        slot = next((slot for slot in reversed(self.free_slots) if slot[1] == size), None)
        if slot:
            self.free_slots.remove(slot)
        else:
            slot, self.scratch_bytes = (self.scratch_bytes, size), self.scratch_bytes + size
        self.slots[variable] = slot
        return f"({ELEMENT[variable.dtype]}*)(scratch + {slot[0]})"

    def declare(self, variable: Node) -> None:
        if variable not in self.declared:
            self.declared.add(variable)
            name, axes = self.name(variable), layout(variable)
            if len(axes) == 2:
                self.out.add(f"{ELEMENT[variable.dtype]}* const {name} = {self.space(variable)};")
            elif axes:
                array = self.names.of((variable, "array"), f"{name}_array")  # an epilogue captures the pointer
                size = f"alignas(64)[{self.pitch(axes)}]"
                self.out.add(f"{ELEMENT[variable.dtype]} {array} {size}, *const {name} = {array};")
            else:
                self.out.add(f"{VECTOR[variable.dtype]} {name};")

    # ---- statements -----------------------------------------------------------------------------

    def body(self, statements: Iterable[Statement], is_rare: bool = False) -> None:
        items = with_epilogues(nests(statements, self.kernel), self.uses, is_rare)
        outer = set(self.declared)
        last_use = {x: at for at, item in enumerate(items) for s in statements_of(item) for x in reads(s) + writes(s)}
        for at, item in enumerate(items):
            match item:
                case Nest():
                    self.nest(item)
                case Let(target, value) if value.op == "scan":
                    self.scan(target, value)
                case Let(target, value) if value.op == "take":
                    self.take(target, value)
                case Let(target, value, label):
                    self.out.cite(label)
                    self.stage(target, value)
                case Accumulation():
                    self.accumulation(*item)
                case Product():
                    self.product(item)
                case Store(place, value, add):
                    self.store(place, value, add)
                case Loop():
                    self.loop(item)
                case Visit():
                    self.visit(item)
            finished = [x for x in self.slots if last_use.get(x) == at and x not in outer]
            self.free_slots += map(self.slots.pop, finished)

    def loop(self, loop: Loop) -> None:
        name, step = self.names.axis(loop.axis), self.kernel.blocks.get(loop.axis, 1)
        with self.out.block(
            f"for (i64 {name} = 0; {name} < {self.arguments.size(loop.axis)}; {name} += {step}) {{", "}"
        ):
            if loop.axis in self.kernel.blocks:
                self.define_count(loop.axis)
            self.body(loop.body)

    def visit(self, visit: Visit) -> None:
        (tiles,) = layout(visit.kind)
        kind, first = f"{self.name(visit.kind)}[tile]", self.names.axis(tiles)
        with self.out.block(f"for (int tile = 0; tile < {self.count(tiles)}; tile++) {{", "}"):
            self.out.add(f"if ({kind} == {DEAD}) continue;")
            self.out.add(
                f"const i64 {self.names.axis(visit.axis)} = ({first} + tile) * {self.kernel.blocks[visit.axis]};"
            )
            self.define_count(visit.axis)
            if visit.full:
                with self.out.block(f"if ({kind} == {FULL}) {{", "}"):
                    self.body(visit.full)
                    self.out.add("continue;")
            self.body(visit.partial, is_rare=bool(visit.full))

    def piece(self, place: Node, axes: Dim) -> str:
        strides = {axis: self.arguments.stride(place, axis) for axis in axes}
        start = [*self.arguments.start(place), *(f"{self.names.axis(axis)} * {strides[axis]}" for axis in axes)]
        extents = ["1, 0"] * (2 - len(axes)) + [f"{self.count(axis)}, {strides[axis]}" for axis in axes]
        return f"Piece<{STORED[place.attr.dtype]}>{{{' + '.join(start)}, {', '.join(extents)}}}"

    def stage(self, target: Node, place: Node) -> None:
        self.declared.add(target)
        axes = layout(target)
        piece = self.looked_up(target, place) if View(place).gathered else self.piece(place, axes)
        staged = f"staged<{self.pitch(axes)}>({self.space(target)}, {piece})"
        self.out.add(f"const {ELEMENT[target.dtype]}* const {self.name(target)} = {staged};")

    def looked_up(self, target: Node, place: Node) -> str:
        """Rows of a table, each at an offset of its own."""
        view, axes, offsets = View(place), layout(target), self.names.of((target, "offsets"), "offsets")
        rows, feature = sorted(axes, key=view.axes.__contains__)
        subscripts = self.gathered(place, (rows,)).partition(", ")[2]
        self.out.add(f"i64 {offsets}[{self.pitch((rows,))}];")
        self.out.add(f"for (int at = 0; at < {self.pitch((rows,))}; at += LANES) locate({offsets} + at, {subscripts});")
        stride = self.arguments.stride(place, feature)
        start = " + ".join([*self.arguments.start(place), f"{self.names.axis(feature)} * {stride}"])
        kind = f"Rows<{STORED[place.attr.dtype]}, {str(rows is axes[1]).lower()}>"
        return f"{kind}{{{start}, {offsets}, {self.count(rows)}, {self.count(feature)}, {stride}}}"

    def scan(self, target: Node, scan: Node) -> None:
        self.declare(target)
        axes = layout(target)
        options = ", ".join(
            str(flag).lower() for flag in (scan.attr.axis is not axes[-1], scan.attr.reverse, scan.attr.in_logs)
        )
        tiles, counts = f"{self.name(target)}, {self.name(scan.args[0])}", ", ".join(["1", *map(self.count, axes)][-2:])
        self.out.add(f"scan<{self.pitch(axes)}, {options}>({tiles}, {counts});")

    def take(self, target: Node, take: Node) -> None:
        self.declare(target)
        axes, source = layout(target), layout(take.args[0])
        options = f"{self.pitch(axes)}, {self.pitch(source)}, {str(source[0] in take.over).lower()}"
        self.out.add(f"take<{options}>({', '.join(map(self.name, (target, *take.args)))}, {self.count(axes[0])});")

    def store(self, place: Node, value: Node, add: bool) -> None:
        axes = layout(value)
        if not axes and not add:
            self.out.add(f"put({' + '.join(self.arguments.start(place))}, 1, 1, {self.name(value)});")
            return
        self.out.add(f"store<{self.pitch(axes)}, {str(add).lower()}>({self.piece(place, axes)}, {self.name(value)});")

    def multiplication(self, product: Product) -> tuple[str, str]:
        """The template's arguments, and the two operands."""
        self.out.cite(product.label)
        lines, lanes = layout(product.target)
        a, b = (product.left, product.right) if lanes in product.right.axes else (product.right, product.left)
        options = [self.pitch(layout(b)), *[self.pitch(layout(a)), "1"][:: 1 if layout(a)[0] is lines else -1]]
        small = [x for x in (a, b) if not x.is_large]
        blocks = [self.kernel.blocks[axis] for axis in (product.depth, lines, lanes)]
        if self.bfloat16s.issuperset(small) and small and self.kernel.rows_last and max(blocks) <= _WIDEST_PAIRED:
            options += map(str, blocks[:2])
        return ", ".join(options), f"{self.name(a)}, {self.name(b)}"

    def product(self, product: Product) -> None:
        options, operands = self.multiplication(product)
        self.declare(product.target)
        axes, keep = layout(product.target), product.keep
        how = (
            "NOTHING"
            if keep is None
            else "ALL"
            if keep.op == "const"
            else "BY_LINE"
            if axes[0] in keep.axes
            else "SCALED"
        )
        tiles = ", ".join(map(self.name, [product.target, *([keep] if keep and keep.op != "const" else [])]))
        into = f"Into<{self.pitch(axes)}, {how}, {ELEMENT[product.target.dtype]}>{{{tiles}}}"
        self.out.add(f"product<{options}>({operands}, {self.count(axes[0])}, {self.count(product.depth)}, {into});")

    def accumulation(self, product: Product, store: Store) -> None:
        options, operands = self.multiplication(product)
        self.declare(product.target)
        to = f"{self.piece(store.place, layout(store.value))}, {self.name(product.target)}"
        self.out.add(f"add_product<{options}>({to}, {operands}, {self.count(product.depth)});")

    def nest(self, nest: Nest) -> None:
        lets = [statement for statement in nest.statements if isinstance(statement, Let)]
        here = Counter(x for statement in statements_of(nest) for x in {*reads(statement), *writes(statement)})
        for target in (x for statement in statements_of(nest) for x in writes(statement)):
            if nest.axes and layout(target) == nest.axes and here[target] == self.uses[target]:
                self.in_register.add(target)
            else:
                self.declare(target)
        reductions = [let for let in lets if let.value.over]
        along_lanes = [let for let in reductions if nest.axes[-1] in let.value.over]
        for let in reductions:
            if let not in along_lanes:
                start = f"write({self.name(let.target)} + at, {self.identity(let.value)})"
                self.out.add(f"for (int at = 0; at < {self.pitch(nest.axes)}; at += LANES) {start};")
        places = [x.place if isinstance(x, Store) else x.value for x in nest.statements]
        held = [place for place in dict.fromkeys(places) if self.neighbours(place, nest.axes) == "down"]
        for place in held:
            self.holders[place] = self.names.of((place, len(self.out.lines)), "held")
            self.out.add(f"Held {self.holders[place]}[{self.pitch(nest.axes)} / LANES];")
        with self.epilogue(nest.product) if nest.product else self.loops(nest, along_lanes):
            for statement in nest.statements:
                if isinstance(statement, Let):
                    self.let(statement, nest.axes)
                else:
                    self.scatter(statement, nest.axes)
        for place in dict.fromkeys(x.place for x in nest.statements if isinstance(x, Store) and x.place in held):
            start = " + ".join(self.arguments.start(place))
            self.out.add(f"for (const Held& rest : {self.holders[place]}) release(rest, splat(-1), {start});")

    def neighbours(self, place: Node, axes: Dim) -> str | None:
        """In which direction a table's elements may repeat: not down the lines, if each line has a row of its own."""
        if place.op != "load" or len(axes) < 2 or place.attr.dtype != FLOAT or not place.axes.issuperset(axes):
            return None
        subscripts = View(place).gathered.values()
        if any(x.dtype != torch.int32 for x in subscripts):
            return None
        return "across" if any(self.kernel.tile_axes(x) == {axes[0]} for x in subscripts) else "down"

    def call(self, function: str, place: Node, axes: Dim) -> str:
        """The start of a call to `gather` or `scatter`."""
        direction = self.neighbours(place, axes)
        if direction is None:
            return f"gather<{VECTOR[place.dtype]}>(" if function == "gather" else "scatter("
        return f"{function}_{direction}({f'{self.holders[place]}[at / LANES], ' if direction == 'down' else ''}"

    @contextlib.contextmanager
    def epilogue(self, product: Product) -> Iterator[None]:
        (options, operands), target = self.multiplication(product), product.target
        counts = f"{self.count(layout(target)[0])}, {self.count(product.depth)}"
        given = self.name(target) if target in self.in_register else self.names.of((target, "sum"), "result")
        function = f"[=](int line, int at, vf {given}) LAMBDA {{"
        with self.out.block(f"product<{options}>({operands}, {counts}, {function}", "});"):
            if target not in self.in_register:
                self.out.add(f"write({self.address(target)}, {given});")
            yield

    @contextlib.contextmanager
    def loops(self, nest: Nest, along_lanes: list[Let]) -> Iterator[None]:
        axes = nest.axes
        if not axes:
            yield
            return
        lines = self.count(axes[0]) if len(axes) == 2 else "1"
        plain = len(axes) == 1 and not along_lanes
        is_short = len(axes) == 2 and nest.cost <= LONGEST_UNROLLED and self.kernel.blocks[axes[1]] <= 64
        with (
            contextlib.nullcontext() if plain else self.out.block(f"for (int line = 0; line < {lines}; line++) {{", "}")
        ):
            for let in along_lanes:
                self.out.add(f"{VECTOR[let.target.dtype]} {self.lanes_of(let)} = {self.identity(let.value)};")
            with self.out.block(f"{'FOUR ' * is_short}for (int at = 0; at < {self.pitch(axes)}; at += LANES) {{", "}"):
                yield
            for let in along_lanes:
                join = f"[](auto a, auto b) {{ return {_joined(let.value, 'a', 'b')}; }}"
                total, name = f"across({self.lanes_of(let)}, {join})", self.name(let.target)
                self.out.add(f"{name}[line] = {total};" if len(axes) == 2 else f"{name} = splat({total});")

    def lanes_of(self, let: Let) -> str:
        return self.names.of(let, f"{self.name(let.target)}_lanes")

    def identity(self, reduction: Node) -> str:
        start = const(0, reduction.dtype) if reduction.op == "sum" else lowest(reduction.dtype)
        return f"splat({literal(start)})"

    def let(self, let: Let, axes: Dim) -> None:
        self.out.cite(let.label)
        name, value = self.name(let.target), let.value
        text = self.expression(value.args[0] if value.over else value, axes)
        if value.over and axes[-1] in value.over:
            inside = f"where(lt(lane_numbers(), splat({self.count(axes[-1])} - at)), {text}, {self.identity(value)})"
            self.out.add(f"{self.lanes_of(let)} = {_joined(value, inside, self.lanes_of(let))};")
        elif value.over:
            self.out.add(f"write({name} + at, {_joined(value, text, f'read({name} + at)')});")
        elif let.target in self.in_register:
            self.out.add(f"const {VECTOR[let.target.dtype]} {name} = {text};")
        elif axes:
            self.out.add(f"write({self.address(let.target)}, {text});")
        else:
            self.out.add(f"{name} = {text};")

    def scatter(self, store: Store, axes: Dim) -> None:
        value = self.expression(store.value, axes)
        call, count = self.call("scatter", store.place, axes), self.count(axes[-1])
        self.out.add(f"{call}{value}, {count} - at, {self.gathered(store.place, axes)});")

    # ---- expressions ----------------------------------------------------------------------------

    def address(self, variable: Node) -> str:
        axes = layout(variable)
        return f"{self.name(variable)} + {f'line * {self.pitch(axes)} + ' if len(axes) == 2 else ''}at"

    def gathered(self, place: Node, axes: Dim) -> str:
        subscripts = [
            f"subscript({self.expression(subscript, axes)}, {', '.join(self.arguments.dimension(place.attr, dim))})"
            for dim, subscript in View(place).gathered.items()
        ]
        return ", ".join([" + ".join(self.arguments.start(place)), *subscripts])

    def expression(self, node: Node, axes: Dim) -> str:
        element = ELEMENT[node.dtype]
        match node.op:
            case "var" if node in self.in_register or not layout(node):
                return self.name(node)
            case "var":
                along_lanes = layout(node)[-1] is axes[-1]
                return f"read({self.address(node)})" if along_lanes else f"splat({self.name(node)}[line])"
            case "const":
                parameter = self.arguments.constant(node)
                if parameter and node.dtype == BOOL:
                    return f"splat(-i32({parameter} != 0))"
                return f"splat({f'{element}({parameter})' if parameter else literal(node)})"
            case "size":
                return f"splat({element}({self.arguments.size(node.attr)}))"
            case "index" if axes and node.attr is axes[-1]:
                lanes = "as<vl>(lane_numbers())" if node.dtype == INT else "lane_numbers()"
                return f"({lanes} + {element}({self.names.axis(node.attr)} + at))"
            case "index":
                return f"splat({element}({self.names.axis(node.attr)}{' + line' if node.attr in axes else ''}))"
            case "load":
                assert not is_staged(node, self.kernel)
                return f"{self.call('gather', node, axes)}{self.gathered(node, axes)})"
        return spell(node, [self.expression(arg, axes) for arg in node.args])


def _joined(reduction: Node, term: str, total: str) -> str:
    if reduction.dtype == BOOL:
        return f"({term} | {total})"
    # A pivot may ignore a NaN, which reaches the result through its own exponential.
    return f"{ {'sum': 'sum', 'max': 'maximum', 'pivot': 'larger'}[reduction.op] }({term}, {total})"
