"""Follows a NaN or an infinity back from a result to where it arose."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.labels import Frame, frames_of, modules_of, target_name
from softfuse.frontend.seeds import kind, op_name
from softfuse.observe.gradients import formula_of, gradient_of
from softfuse.observe.inspection import Place, named_places
from softfuse.observe.lazy import LazyTensor
from softfuse.observe.pages import UNFUSED
from softfuse.observe.runs import Observation, Run
from softfuse.observe.sources import marked_source
from softfuse.observe.variables import dotted, module_path

_TESTS: dict[str, Callable[[Any], Any]] = {
    "NaN": torch.isnan,
    "an infinity": torch.isinf,
    "NaN or an infinity": lambda x: torch.isnan(x) | torch.isinf(x),
}


class Origin(NamedTuple):
    """The first tensor that has a NaN or an infinity. In the `backward` pass, it is this tensor's gradient that has."""

    name: str
    file: str
    line: int
    index: tuple[int, ...]  # type: ignore[assignment]
    value: float
    backward: bool


class Finding(NamedTuple):
    origin: Origin
    blocks: list[Any]


def first_true(flags: Any) -> tuple[int, ...] | None:
    """Of a lazy tensor, the row is found first."""
    if isinstance(flags, Tensor):
        at = torch.unravel_index(flags.flatten().byte().argmax(), flags.shape or (1,)) if flags.any() else None
        return None if at is None else tuple(map(int, at))[: flags.ndim]
    row = first_true(flags.any(-1))
    return row if row is None else (*row, *(first_true(flags[row]) or (0,)))


def _is_float(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()


def _operands(node: fx.Node) -> list[fx.Node]:
    """Floating-point tensors, from the earliest. An op with several results is looked through."""
    return sorted({x for arg in node.all_input_nodes for x in ([arg] if _is_float(arg) else _through(arg, _operands))})


def _users(node: fx.Node) -> list[fx.Node]:
    return sorted({x for user in node.users for x in ([user] if _is_float(user) else _through(user, _users))})


def _through(node: fx.Node, further: Callable[[fx.Node], list[fx.Node]]) -> list[fx.Node]:
    return further(node) if isinstance(node.meta.get("val"), tuple | list) else []


def _is_written_out(node: fx.Node) -> bool:
    """Whether an infinity is a mask that the user meant."""
    numbers = (x for x in compat.tree_leaves((node.args, node.kwargs)) if isinstance(x, float))
    return node.op == "get_attr" or any(map(math.isinf, numbers))


class Hunter:
    def __init__(self, observation: Observation, run: Run) -> None:
        self.run, self.graph = run, run.captured.module.graph
        places = reversed(named_places(observation).items())
        self.names = {place: name for name, place in sorted(places, key=lambda pair: "#" not in pair[0])}
        self.found: dict[tuple[fx.Node, str, bool], tuple[int, ...] | None] = {}

    def lazy(self, node: fx.Node, backward: bool) -> LazyTensor | None:
        formula = (gradient_of if backward else formula_of)(self.run, node)
        return LazyTensor(formula, node.name) if formula else None

    def find(self, node: fx.Node, what: str, backward: bool = False) -> tuple[int, ...] | None:
        if (node, what, backward) not in self.found:
            lazy = self.lazy(node, backward)
            self.found[node, what, backward] = None if lazy is None else first_true(_TESTS[what](lazy))
        return self.found[node, what, backward]

    def first_with(self, nodes: Iterable[fx.Node], what: str, backward: bool = False) -> fx.Node | None:
        return next((node for node in nodes if self.find(node, what, backward) is not None), None)

    def source_of(self, node: fx.Node, what: str) -> fx.Node:
        while earlier := self.blamed(node, what):
            node = earlier
        return node

    def blamed(self, node: fx.Node, what: str) -> fx.Node | None:
        """Of an elementwise op, only the same element counts: another may be masked."""
        if kind(node) != "pointwise":
            return self.first_with(_operands(node), what)
        for operand in _operands(node):
            shape, lazy = operand.meta["val"].shape, self.lazy(operand, False)
            index = (self.find(node, what) or ())[node.meta["val"].ndim - len(shape) :]
            index = tuple(at % size for at, size in zip(index, shape, strict=True))
            if lazy is not None and _TESTS[what](lazy[index]):
                self.found[operand, what, False] = index
                return operand
        return None

    def name(self, node: fx.Node) -> str:
        """That of the variable which holds this value, a view of it, or the result of the same call."""
        same = [node]
        while same[-1].op != "placeholder" and Place(self.run, same[-1]) not in self.names:
            source = same[-1].meta.get("source")
            follows = [x for x in same[-1].users if kind(x) == "view" or x.meta.get("source", self) is source]
            if not follows:
                op = target_name(source).strip("_") if (source := node.meta.get("source")) else op_name(node)
                return dotted(self.run.path, module_path(modules_of(node)), f"{op}(...)")
            same.append(follows[0])
        return self.names.get(Place(self.run, same[-1]), node.name)

    def origin(self, node: fx.Node, what: str, backward: bool, frame: Frame) -> Origin:
        index, lazy = self.find(node, what, backward), self.lazy(node, backward)
        assert index is not None and lazy is not None
        return Origin(self.name(node), frame.file, frame.line, index, float(lazy[index]), backward)

    def describe(self, node: fx.Node, what: str) -> tuple[Origin, list[Any]]:
        frame = frames_of(node)[-1]
        origin = self.origin(node, what, False, frame)
        has = f"{origin.value} at {list(origin.index)}"
        if node.op == "placeholder":
            return origin._replace(file="", line=0), [f"`{origin.name}` comes in with {has}."]
        return origin, [f"{frame.place}: `{origin.name}` has {has}.", *marked_source([frame], UNFUSED)]

    def forward(self, what: str) -> Finding | None:
        last = self.first_with(_operands(self.graph.output_node()), what)
        if last is None:
            return None
        node = self.source_of(last, what)
        origin, blocks = self.describe(node, what)
        infinite = self.first_with(_operands(node), "an infinity") if what == "NaN" else None
        if infinite is None:
            return Finding(origin, blocks)
        start = self.source_of(infinite, "an infinity")
        first, before = self.describe(start, "an infinity")
        if _is_written_out(start) or (start.op == "placeholder" and first.value < 0):
            where = f"`{first.name}`" if start.op == "placeholder" else frames_of(start)[-1].place
            hint = "A softmax of a row that is all -inf is NaN, and so are 0 * inf and inf - inf."
            return Finding(origin, [*blocks, f"Its operand has infinities from the mask of {where}. {hint}"])
        return Finding(first, [*before, "It becomes a NaN here:", *blocks])

    def backward(self) -> Finding | None:
        what = "NaN or an infinity"
        node = self.first_with(filter(_is_float, self.graph.find_nodes(op="placeholder")), what, True)
        while node and (later := self.first_with(reversed(_users(node)), what, True)):
            node = later
        if node is None:
            return None
        frames = list(dict.fromkeys(frames_of(user)[-1] for user in self.suspects(node) or [node]))
        origin = self.origin(node, what, True, frames[0])
        has = f"the gradient of `{origin.name}` has {origin.value} at {list(origin.index)}"
        there = float(self.lazy(node, False)[origin.index])  # type: ignore[index]
        places = " or ".join(frame.place for frame in frames)
        text = f"{places}: in the backward pass, {has}, where its value is {there:.6g}."
        return Finding(origin, [text, *marked_source(frames, UNFUSED)])

    def suspects(self, node: fx.Node) -> Sequence[fx.Node]:
        """Of the ops that read a value, those whose derivative can be infinite come first."""
        harmless = ("add", "sub", "neg", "sum", "mean", "where", "masked_fill")
        users = _users(node)
        return [x for x in users if kind(x) not in ("view", "move", "product") and op_name(x) not in harmless] or users


def hunt(observation: Observation, backward: bool) -> Finding | None:
    hunters = [Hunter(observation, run) for run in observation.runs]
    if backward:
        findings: Iterable[Finding | None] = (hunter.backward() for hunter in reversed(hunters))
    else:
        findings = (hunter.forward(what) for what in ("NaN", "an infinity") for hunter in hunters)
    return next(filter(None, findings), None)
