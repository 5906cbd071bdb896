"""The IR as text for people, and names for its parts."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Sequence

import torch

from softfuse.ir.axes import Axis, ordered
from softfuse.ir.nodes import ALONG_AN_AXIS, Node
from softfuse.ir.program import Program
from softfuse.ir.transform import walk

_INFIX = {
    "or": ("|", 1), "xor": ("^", 1), "and": ("&", 2),
    "lt": ("<", 3), "le": ("<=", 3), "eq": ("==", 3), "ne": ("!=", 3),
    "add": ("+", 4), "sub": ("-", 4),
    "mul": ("*", 5), "div": ("/", 5), "floordiv": ("//", 5), "mod": ("%", 5),
}  # fmt: skip
_PREFIX = {"neg": "-", "not": "~"}
_ATOM = 9


class Names:
    """Gives each thing a distinct ASCII identifier, as near as possible to the one asked for."""

    def __init__(self, reserved: Iterable[str] = (), beside: Names | None = None) -> None:
        self._taken = set(reserved)
        self._elsewhere: Container[str] = beside._taken if beside else ()
        self._given: dict[Hashable, str] = {}

    def of(self, thing: Hashable, wish: str | Sequence[str]) -> str:
        if thing not in self._given:
            stems = [identifier(wish)] if isinstance(wish, str) else wish
            numbered = (f"{stem}{n}" for n in itertools.count(2) for stem in stems)
            self._given[thing] = next(
                x for x in itertools.chain(stems, numbered) if x not in self._taken and x not in self._elsewhere
            )
            self._taken.add(self._given[thing])
        return self._given[thing]

    def axis(self, axis: Axis) -> str:
        return self.of(axis, ["i", "j"] if axis.long else list("abcdef"))


def identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    return name if name[:1].isalpha() else f"x{name}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Text:
    """Writes formulas. A value that is shared, or that the user named, gets a line of its own."""

    def __init__(self, names: Names | None = None) -> None:
        self.names = names or Names()
        self.defined: dict[Node, str] = {}
        self.own = Names(beside=self.names)

    def axes(self, axes: Iterable[Axis]) -> str:
        return ", ".join(map(self.names.axis, ordered(axes)))

    def lines(self, equations: Sequence[tuple[str, Node]], users: Sequence[Node] = ()) -> list[str]:
        """`users` are values that will be written later, and may share parts with these."""
        roots = [value for _, value in equations]
        order = walk(roots, lambda node: node not in self.defined)
        uses = Counter([*roots, *(arg for node in walk([*roots, *users]) for arg in node.args)])
        lines = []
        for node in order:
            name = node.label.name if node.label else None
            is_nested = bool(node.over) and not any(node in x.args for x in roots)
            worth_a_line = uses[node] > 1 or name or is_nested
            if node.args and node.op != "load" and node not in self.defined and worth_a_line and node not in roots:
                formula = self.formula(node)
                self.defined[node] = self.own.of(node, name or "t")
                lines.append(f"{self.defined[node]}[{self.axes(node.axes)}] = {formula}")
        return lines + [f"{target} = {self.formula(value)}" for target, value in equations]

    def formula(self, node: Node, binding: int = 0) -> str:
        text, strength = self._formula(node)
        return f"({text})" if strength < binding else text

    def _formula(self, node: Node) -> tuple[str, int]:
        if node in self.defined:
            return self.defined[node], _ATOM
        if node.op in _INFIX:
            sign, strength = _INFIX[node.op]
            left, right = (4, 4) if strength <= 3 else (strength, strength + 1)
            return f"{self.formula(node.args[0], left)} {sign} {self.formula(node.args[1], right)}", strength
        if node.op in _PREFIX:
            return _PREFIX[node.op] + self.formula(node.args[0], _ATOM), 6
        if node.op == "const":
            return (f"{node.attr:.6g}" if isinstance(node.attr, float) else str(node.attr)), _ATOM
        if node.op == "index":
            return self.names.axis(node.attr), _ATOM
        if node.op == "size":
            return f"size({self.names.axis(node.attr)})", _ATOM
        if node.op == "var":
            return self.names.of(node, node.attr.name), _ATOM
        over = "_" + "".join(map(self.names.axis, ordered(node.over))) if node.over else ""
        if node.op in ALONG_AN_AXIS:
            over = ("_back" if node.op == "scan" and node.attr.reverse else "") + f"_{self.names.axis(node.attr.axis)}"
        args = ", ".join(map(self.formula, node.args))
        if node.op == "load":
            return f"{self.names.of(node.attr, node.attr.name)}[{args}]", _ATOM
        if node.op == "scan" and node.attr.in_logs:
            return f"log_scan{over}(exp({args}))", _ATOM
        dtype = node.attr if node.op == "narrow" else node.dtype if node.op == "cast" else None
        return f"{dtype_name(dtype) if dtype else node.op}{over}({args})", _ATOM


def program_text(program: Program, text: Text | None = None) -> str:
    text = text or Text()
    return "\n".join(text.lines([(text.formula(output.read()), output.value) for output in program.outputs]))
