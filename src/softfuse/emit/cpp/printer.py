"""Prints a kernel as C++. Every tile is an array, with vectors along its last axis."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from softfuse.emit.arguments import Arguments, Binding, view_of
from softfuse.emit.cpp.elementwise import Elementwise
from softfuse.emit.cpp.loops import (
    Accumulation,
    Nest,
    nests,
    statements_of,
    with_epilogues,
)
from softfuse.emit.cpp.shelves import Shelf, shelf_for
from softfuse.emit.cpp.spelling import ELEMENT, STORED
from softfuse.emit.lines import Lines
from softfuse.ir.nodes import Node
from softfuse.plan.skipping import DEAD, FULL
from softfuse.tile.statements import (
    Kernel,
    Let,
    Loop,
    Product,
    Statement,
    Store,
    Strip,
    Visit,
    layout,
    reads,
    writes,
)


class Printed(NamedTuple):
    """`source` defines `kernel(Given*)`. `Given` is three words for the threads, the pointers, then the numbers."""

    source: str
    arguments: Arguments
    fixed_bytes: int
    shelves: tuple[Shelf, ...]
    has_pairs: bool  # of bfloat16 operands

    def scratch_bytes(self, binding: Binding) -> int:
        """For each thread."""
        return self.fixed_bytes + sum(shelf.slots(binding) * shelf.tile_bytes for shelf in self.shelves)


def print_kernel(kernel: Kernel) -> Printed:
    return _Printer(kernel).printed()


class _Printer(Elementwise):
    def printed(self) -> Printed:
        kernel, arguments = self.kernel, self.arguments
        self.position("item", kernel.grid)
        for axis, size in kernel.sizes.items():
            if kernel.blocks[axis] >= size:
                self.out.add(f"constexpr int {self.names.axis(axis)} = 0, {self.count(axis)} = {size};")
        self.body(kernel.body)
        items, self.out = self.out, Lines("  ", "//", depth=1)

        scratch_bytes = str(self.scratch_bytes)
        for key, shelf in self.shelves.items():
            name, element = self.names.of(key, "shelf"), ELEMENT[key[0].dtype]
            slots = arguments.number(("slots", key), f"{name}_slots", shelf.slots)
            options = f"{kernel.blocks[shelf.columns]}, {self.pitch(key[1])}, {shelf.most_slots}, {element}"
            start, lines = f"({element}*)(scratch + {scratch_bytes})", arguments.size(shelf.columns)
            self.out.add(f"Shelf<{options}> {name}{{{start}, {slots}, {lines}}};")
            scratch_bytes += f" + {slots} * {shelf.tile_bytes}"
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
            *["  [[maybe_unused]] MatrixUnit unit;"] * self.has_pairs,
            "  const i64 thread = __atomic_fetch_add(&given->next_thread, 1, 0);",
            *(f"  const auto {name} = given->{name};" for _, name in fields),
            f"  char* const scratch = given->scratch + thread * ({scratch_bytes});",
            str(self.out),
            "}",
        ]
        shelves = tuple(self.shelves.values())
        return Printed("\n".join(source) + "\n", arguments, self.scratch_bytes, shelves, self.has_pairs)

    def body(self, statements: Iterable[Statement], is_rare: bool = False) -> None:
        items = with_epilogues(nests(statements, self.kernel), self.uses, is_rare)
        outer = set(self.declared)
        last_use = {x: at for at, item in enumerate(items) for s in statements_of(item) for x in reads(s) + writes(s)}

        def spent(at: int) -> list[Node]:
            return [x for x in self.slots if last_use.get(x) == at and x not in outer]

        for at, item in enumerate(items):
            match item:
                case Nest():
                    self.nest(item, spent(at))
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
                case Strip():
                    self.strip(item)
            self.free_slots += map(self.slots.pop, spent(at))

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

    def strip(self, strip: Strip) -> None:
        """The body is a function, whose parameters hide the whole tile's names."""
        rows, (columns,) = strip.rows, layout(strip.live)
        first = f"{self.names.axis(strip.number)} * {strip.height}"
        self.out.add(f"const Span strip_rows = {{{first}, least({strip.height}, {self.count(rows)} - {first})}};")
        self.out.add(f"const Span strip_columns = true_span({self.name(strip.live)}, {self.count(columns)});")
        hidden: dict[str, str] = {}
        for axis, span in ((rows, "strip_rows"), (columns, "strip_columns")):
            hidden[f"i64 {self.names.axis(axis)}"] = f"{self.names.axis(axis)} + {span}.first"
            hidden[f"int {self.count(axis)}"] = f"{span}.count"
        for x in dict.fromkeys(reads(strip) + writes(strip)):
            assert x is strip.live or x not in self.declared or columns not in layout(x)
            if x in self.declared and rows in layout(x):
                step = "" if layout(x)[-1] is rows else f" * {self.pitch(layout(x))}"
                hidden[f"auto {self.name(x)}"] = f"{self.name(x)} + strip_rows.first{step}"
        self.out.add("if (strip_rows.count <= 0 || strip_columns.count <= 0) continue;")
        self.narrowed[rows] = strip.height
        with self.out.block(f"[&]({', '.join(hidden)}) LAMBDA {{", f"}}({', '.join(hidden.values())});"):
            self.body(strip.body, is_rare=True)
        del self.narrowed[rows]

    def stage(self, target: Node, place: Node) -> None:
        self.declared.add(target)
        axes = layout(target)
        piece = self.looked_up(target, place) if view_of(place).gathered else self.piece(place, axes)
        if shelf := shelf_for(target, place, self.kernel, self.widest_pitch(axes)):
            self.shelves[place, axes] = shelf
            name = self.names.of((place, axes), f"{place.attr.name}_shelf")
            staged = f"{name}.staged_at({self.names.axis(axes[0])}, {self.space(target)}, {piece})"
        else:
            staged = f"staged<{self.pitch(axes)}>({self.space(target)}, {piece})"
        self.out.add(f"const {ELEMENT[target.dtype]}* const {self.name(target)} = {staged};")

    def looked_up(self, target: Node, place: Node) -> str:
        """Rows of a table, each at an offset of its own."""
        view, axes, offsets = view_of(place), layout(target), self.names.of((target, "offsets"), "offsets")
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
