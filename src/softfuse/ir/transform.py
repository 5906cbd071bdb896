"""Walking and rewriting graphs of nodes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from softfuse.errors import Unsupported
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, same_size
from softfuse.ir.nodes import ALONG_AN_AXIS, Node, index, labelled, rebuild

Rule = Callable[[Node], Node | None]


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """Every node once, arguments before their users. The arguments of a node that fails `enter` are skipped."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, done = stack.pop()
        if done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def frontier(roots: Iterable[Node], stop: Callable[[Node], bool]) -> list[Node]:
    """The nodes that satisfy `stop` and are reached without passing another that does."""
    return [node for node in walk(roots, lambda node: not stop(node)) if stop(node)]


def dependents(roots: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """The sources under `roots`, and everything there that is computed from one."""
    found: set[Node] = set()
    for node in walk(roots):
        if is_source(node) or any(arg in found for arg in node.args):
            found.add(node)
    return found


def replace(roots: Iterable[Node], table: Mapping[Node, Node]) -> list[Node]:
    roots = list(roots)
    new: dict[Node, Node] = {}
    for node in walk(roots, lambda node: node not in table):
        new[node] = table[node] if node in table else rebuild(node, (new[arg] for arg in node.args))
    return [new[root] for root in roots]


def rewrite(roots: Iterable[Node], *rules: Rule) -> list[Node]:
    """Apply the first rule that fires to each node, from the leaves up, until none does."""
    new: dict[Node, Node] = {}

    def settle(root: Node) -> Node:
        for node in walk([root], lambda node: node not in new):
            if node in new:
                continue
            result = rebuild(node, (new[arg] for arg in node.args))
            if result not in new:
                better = next(filter(None, (rule(result) for rule in rules)), result)
                new[result] = result if better is result else labelled(settle(better), result.label)
            new[node] = new[result]
            new.setdefault(new[node], new[node])
        return new[root]

    return [settle(root) for root in roots]


def rename(root: Node, names: Mapping[Axis, Axis]) -> Node:
    """Rename axes, bound ones too, so that a value and the reductions of it go on sharing their nodes.

    `names` is one-to-one. It is completed to a permutation, under which nothing can be captured.
    """
    names = {old: new for old, new in names.items() if old is not new}
    if not names:
        return root
    sources = {new: old for old, new in names.items()}
    for end in [axis for axis in sources if axis not in names]:
        start = end
        while start in sources:
            start = sources[start]
        names[end] = start if start.long == end.long else end.fresh()
    return expand_axes(root, {old: (index(new), (new,)) for old, new in names.items()})


def expand_axes(root: Node, table: Mapping[Axis, tuple[Node, tuple[Axis, ...]]]) -> Node:
    """Replace each axis, free or bound, by an index expression that covers it once over the given axes."""
    new: dict[Node, Node] = {}
    for node in walk([root]):
        if node.op == "index":
            new[node] = table[node.attr][0] if node.attr in table else node
        elif node.op in ALONG_AN_AXIS and node.attr.axis in table:
            axis, *others = table[node.attr.axis][1]
            if others:
                raise Unsupported("splits the axis of a running sum or a sort")
            new[node] = rebuild(node, (new[arg] for arg in node.args), node.attr._replace(axis=axis))
        else:
            new[node] = _rebind(
                node, [new[arg] for arg in node.args], {a: table[a][1] for a in node.over if a in table}
            )
    return new[root]


def _rebind(node: Node, args: list[Node], parts: Mapping[Axis, tuple[Axis, ...]]) -> Node:
    if not parts:
        return rebuild(node, args)
    over = frozenset(part for axis in node.over for part in parts.get(axis, (axis,)))
    return rebuild(node, args, over if isinstance(node.attr, frozenset) else node.attr._replace(over=over))


def rebind(node: Node, avoid: Container[Axis]) -> Node:
    """The same reduction, over fresh axes in place of those in `avoid`."""
    return rename(node, {axis: axis.fresh() for axis in sorted(node.over, key=lambda a: a.serial) if axis in avoid})


def _moved_along(node: Node, values: Mapping[Axis, Node]) -> Any:
    """A scan's axis may be renamed or reversed. Read at any other position, it would be another scan."""
    axis = node.attr.axis
    form = affine(values.get(axis) or index(axis))
    elsewhere = [values.get(other) or index(other) for other in node.axes - {axis}]
    for new, step in form.steps.items() if form and len(form.steps) == 1 else ():
        if form and same_size(new.size, axis.size) and not any(new in value.axes for value in elsewhere):
            if (step, form.offset) == (1, 0):
                return node.attr._replace(axis=new)
            if node.op == "scan" and step == -1 and same_size(form.offset, axis.size - 1):
                return node.attr._replace(axis=new, reverse=not node.attr.reverse)
    raise Unsupported("slices or shifts the result of a running sum or a sort")


def substitute(root: Node, values: Mapping[Axis, Node]) -> Node:
    """Replace free occurrences of axes by index expressions."""
    mentioned = frozenset().union(*(value.axes for value in values.values()))
    new: dict[Node, Node] = {}

    def shadows(node: Node) -> bool:
        return any(axis in values or axis in mentioned for axis in node.over)

    for node in walk([root], lambda node: not node.axes.isdisjoint(values) and not shadows(node)):
        if node.axes.isdisjoint(values):
            new[node] = node
        elif node.op == "index":
            new[node] = values[node.attr]
        elif node.op in ALONG_AN_AXIS:
            new[node] = rebuild(node, (new[arg] for arg in node.args), _moved_along(node, values))
        elif shadows(node):
            free = {axis: value for axis, value in values.items() if axis in node.axes}
            apart = rebind(node, frozenset().union(*(value.axes for value in free.values())))
            new[node] = rebuild(apart, (substitute(arg, free) for arg in apart.args))
        else:
            new[node] = rebuild(node, (new[arg] for arg in node.args))
    return new[root]
