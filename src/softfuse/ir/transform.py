"""Walking and rewriting graphs of nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

from softfuse.errors import Unsupported
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, same_size
from softfuse.ir.nodes import ALONG_AN_AXIS, Node, const, index, labelled, lowest, rebuild, scan, sum_over

Rule = Callable[[Node], Node | None]


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node once, arguments before their users. The arguments of a node that fails `enter` are skipped."""
    order: list[Node] = []
    seen: set[Node] = set()
    users: list[Node] = []
    waiting = [iter(list(roots))]
    while waiting:
        for node in waiting[-1]:
            if node in seen:
                continue
            seen.add(node)
            if (enter is None or enter(node)) and node.args:
                users.append(node)
                waiting.append(iter(node.args))
                break
            order.append(node)
        else:
            waiting.pop()
            if users:
                order.append(users.pop())
    return order


def frontier(roots: Iterable[Node], stop: Callable[[Node], bool]) -> list[Node]:
    """The nodes that satisfy `stop` and are reached without passing another that does."""
    return [node for node in walk(roots, lambda node: not stop(node)) if stop(node)]


def use_counts(roots: Iterable[Node]) -> Counter[Node]:
    """How often each node is an argument or a root."""
    roots = list(roots)
    return Counter([*roots, *(arg for node in walk(roots) for arg in node.args)])


def users_of(nodes: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    found = defaultdict(list)
    for node in nodes:
        for arg in dict.fromkeys(node.args):
            found[arg].append(node)
    return found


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
        elif node.op == "ranking" and any(len(table[axis][1]) != 1 for axis in node.over if axis in table):
            raise Unsupported("splits the axis of a ranking")
        elif node.op in ALONG_AN_AXIS and node.attr.axis in table:
            axis, *others = table[node.attr.axis][1]
            if others:
                raise Unsupported("splits the axis of a running sum or a sort")
            new[node] = rebuild(node, (new[arg] for arg in node.args), node.attr._replace(axis=axis))
        else:
            new[node] = reduced_along(
                node, [new[arg] for arg in node.args], {a: table[a][1] for a in node.over if a in table}
            )
    return new[root]


def reduced_along(node: Node, args: list[Node], parts: Mapping[Axis, tuple[Axis, ...]]) -> Node:
    """The same reduction of other arguments, over `parts` in place of some of its axes."""
    if not parts:
        return rebuild(node, args)
    over = frozenset(part for axis in node.over for part in parts.get(axis, (axis,)))
    return rebuild(node, args, over if isinstance(node.attr, frozenset) else node.attr._replace(over=over))


def rebind(node: Node, avoid: Container[Axis]) -> Node:
    """The same reduction, over fresh axes in place of those in `avoid`."""
    return rename(node, {axis: axis.fresh() for axis in sorted(node.over, key=lambda a: a.serial) if axis in avoid})


def _rises_by_ones(node: Node) -> bool:
    """Whether a subscript is one index, shifted and clamped."""
    moving = [arg for arg in node.args if arg.axes]
    is_step = node.op in ("add", "minimum", "maximum") or (node.op == "sub" and not node.args[1].axes)
    return node.op == "index" or (is_step and len(moving) == 1 and _rises_by_ones(moving[0]))


def _substitute_along(node: Node, values: Mapping[Axis, Node]) -> Node:
    """A scan binds its axis and has it too, so it must be rewritten as a scan along the new one."""
    axis, place = node.attr.axis, values.get(node.attr.axis) or index(node.attr.axis)
    elsewhere = frozenset().union(*((values.get(other) or index(other)).axes for other in node.axes - {axis}))
    form, new = affine(place), next(iter(place.axes), None)
    if new and len(place.axes) == 1 and new not in elsewhere and form and same_size(new.size, axis.size):
        args = (substitute(arg, values) for arg in node.args)
        if form == (0, {new: 1}):
            return rebuild(node, args, node.attr._replace(axis=new))
        if node.op == "scan" and form.steps[new] == -1 and same_size(form.offset, axis.size - 1):
            return rebuild(node, args, node.attr._replace(axis=new, reverse=not node.attr.reverse))
    if node.op != "scan" or (new and (new in elsewhere or not _rises_by_ones(place))):
        raise Unsupported("reorders or strides over the result of a running sum or a sort")

    # The sum up to the first position, and then each term at which the position moves on.
    x, reverse, own = node.args[0], node.attr.reverse, axis.fresh()
    start = const(new.size - 1 if new and reverse else 0)
    first = substitute(place, {new: start}) if new else place
    terms, in_logs = substitute(x, {**values, axis: index(own)}), node.attr.in_logs
    if in_logs:
        base = sum_over(index(own).apply("eq", first).where(scan(terms, own, reverse, True), 0), [own])
    else:
        base = sum_over((index(own) >= first if reverse else index(own) <= first).where(terms, 0), [own])
    if new is None:
        return base
    before = substitute(place, {new: index(new) + (1 if reverse else -1)})
    moves = index(new).apply("ne", start) & place.apply("ne", before)
    if in_logs:
        later = moves.where(substitute(x, values), lowest(x.dtype))
        return scan(index(new).apply("eq", start).where(base, later), new, reverse, True)
    return base + scan(moves.where(substitute(x, values), 0), new, reverse)


def substitute(root: Node, values: Mapping[Axis, Node]) -> Node:
    """Replace free occurrences of axes by index expressions."""
    mentioned = frozenset().union(*(value.axes for value in values.values()))
    new: dict[Node, Node] = {}

    def shadows(node: Node) -> bool:
        return any(axis in values or axis in mentioned for axis in node.over)

    for node in walk([root], lambda x: not x.axes.isdisjoint(values) and not shadows(x) and x.op not in ALONG_AN_AXIS):
        if node.axes.isdisjoint(values):
            new[node] = node
        elif node.op == "index":
            new[node] = values[node.attr]
        elif node.op in ALONG_AN_AXIS:
            new[node] = _substitute_along(node, values)
        elif shadows(node):
            free = {axis: value for axis, value in values.items() if axis in node.axes}
            apart = rebind(node, frozenset().union(*(value.axes for value in free.values())))
            new[node] = rebuild(apart, (substitute(arg, free) for arg in apart.args))
        else:
            new[node] = rebuild(node, (new[arg] for arg in node.args))
    return new[root]
