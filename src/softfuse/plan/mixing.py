"""Plans the mixing of many heads on batches of rows, where each mixing is a GEMM of stored scores.

In a kernel, each head that comes out would compute the scores of all that go in. So would each feature of a gradient
that needs a sum over the features; that sum is stored too.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from softfuse.algebra.factors import as_matrix_product, factors, split
from softfuse.algebra.sums import multiply_by_reciprocal
from softfuse.ir import transform
from softfuse.ir.axes import Axis, Dim, Size, extent, hinted_extent, ordered
from softfuse.ir.nodes import Node
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import frontier, walk
from softfuse.plan.batches import Batching, Gemm, RowBatches, Stage, as_scores, ends_of, product_axes, separable_rows
from softfuse.plan.grouping import needs_sweep
from softfuse.plan.target import Target

# Written out, 16 heads take a C++ compiler minutes. On a GPU, by an estimate, 64 products for each score take about as
# long as its trips through memory.
MOST_IN_A_TILE = 8
_MOST_REPEATS = 16  # of a sum without a product, before it is stored instead


def large_factors(total: Node) -> list[Node]:
    return [x for x in factors(total.args[0]) if x.is_large]


def new_axes(total: Node) -> frozenset[Axis]:
    return total.axes.difference(*(x.axes for x in large_factors(total)))


def _sums_scores(node: Node) -> bool:
    return node.op == "sum" and node.args[0].is_large and node.args[0].inexact and not as_matrix_product(node)


def mixings(nodes: Iterable[Node]) -> dict[Node, frozenset[Axis]]:
    """The large sums of scores that have new axes, each with those."""
    return {x: new for x in nodes if x.is_large and _sums_scores(x) and (new := new_axes(x))}


def repeats_of_a_score(nodes: Sequence[Node]) -> Size:
    """How often a kernel computes one. Each mixing that is not written out repeats all that lies below it."""
    added, chains = mixings(nodes), dict[Node, Dim]()
    for node in (x for x in nodes if x.is_large):
        below = max((chains.get(x, ()) for x in node.args), key=hinted_extent, default=())
        chains[node] = (*below, *added.get(node, ()))
    return extent(max([*chains.values(), *map(ordered, shared_by_heads(nodes))], key=hinted_extent, default=()))


def _looped(node: Node) -> frozenset[Axis]:
    """The axes that it reduces, but for the depth of a product."""
    product = as_matrix_product(node)
    return node.over - {product.depth} if product else node.over


def reduces_products(total: Node) -> bool:
    return total.args[0].inexact or as_matrix_product(total) is not None


def spread_again(nodes: Sequence[Node], counts: Callable[[Node], bool]) -> dict[Node, frozenset[Axis]]:
    """The large values that reduce some axes and then meet them again, as the gradient of an additive score does.

    With those axes on the grid, each of their positions would do the whole reduction, if that `counts`. For a
    reduction of products, such as a mean over heads, any other axes are as bad.
    """
    widths = {x.args[0]: product.width for x in nodes if (product := as_matrix_product(x))}
    beneath: dict[Node, set[Node]] = {}
    found: dict[Node, frozenset[Axis]] = {}
    for node in (x for x in nodes if x.is_large):
        below = [x for x in node.args if x.is_large]
        own = {node} if below and _looped(node) and counts(node) else set()
        beneath[node] = own.union(*(beneath[x] for x in below))
        for x in below:
            new = node.axes - x.axes - {widths.get(node)}
            if not any(map(reduces_products, beneath[x])):
                new &= set().union(*(total.over for total in beneath[x] if node not in widths))
            found |= {x: new} if new else {}
    return found


def shared_by_heads(nodes: Sequence[Node]) -> Iterable[frozenset[Axis]]:
    """For each reduction over many heads, the axes along which a kernel would repeat it."""
    return spread_again(nodes, lambda total: reduces_products(total) and _is_wide(total)).values()


def _is_wide(total: Node) -> bool:
    return hinted_extent(_looped(total)) > (MOST_IN_A_TILE if reduces_products(total) else _MOST_REPEATS)


def _worth_storing(nodes: Sequence[Node]) -> list[Node]:
    """Fewer heads stay within a tile."""
    return [x for x, axes in spread_again(nodes, _is_wide).items() if hinted_extent(axes) > MOST_IN_A_TILE]


def with_stored_mixings(program: Program, target: Target) -> list[Program | RowBatches] | None:
    """The heads that go in count too, since they come out in the backward pass."""
    nodes = walk(program.values)
    sides = [axes for node, new in mixings(nodes).items() for axes in (node.over, new)]
    sides = sides if any(hinted_extent(axes) > MOST_IN_A_TILE for axes in sides) else []
    if target.keeps_ties or not (sides or _worth_storing(nodes)):
        return None
    if (rows := separable_rows(ends := ends_of(program))) is None:
        return None
    batching = Batching(rows, ends)
    for end in ends:
        batching.gather(end)
    pieces = Program(tuple(piece for piece, _ in batching.gathered))
    stager = _Stager(pieces, frozenset().union(*sides), batching.batch, target.rows_last)
    return batching.steps(program, stager.finish(), has_weights=False)


class _Stager:
    """Cuts a program at each sum that pairs two `heads`: a mixing, or the gradient of its weights.

    What remains is cut where a reduction is spread over its own axis again.
    """

    def __init__(self, program: Program, heads: frozenset[Axis], rows: Axis, rows_last: bool) -> None:
        self.rest, self.heads, self.rows, self.rows_last = program, heads, rows, rows_last
        self.stages: list[Stage] = []
        self.stored: dict[Node, Output] = {}  # by the load that reads each
        self.unwritten: dict[Node, Output] = {}

    def finish(self) -> list[Stage]:
        while pairings := {x: sides for x in walk(self.rest.values) if (sides := self.sides(x))}:
            ready = {x: sides for x, sides in pairings.items() if pairings.keys().isdisjoint(walk(x.args))}
            gemms = {node: self.gemm(node, *sides) for node, sides in ready.items()}
            self.store_operands(gemms)
            self.stages += gemms.values()
        while spread := _worth_storing(walk(self.rest.values)):
            for x in (x for x in spread if set(spread).isdisjoint(walk(x.args))):
                self.unwritten[x] = self.laid_out(x, ordered(x.axes))
            self.store_operands({})
        return [*self.stages, self.rest]

    def sides(self, node: Node) -> tuple[Node, Node] | None:
        """The factors with a head that comes out, and the others, which must have a head that those lack."""
        for head in ordered(self.heads & node.axes) if _sums_scores(node) else ():
            left, right = _factors_with(head, node.args[0])
            if right.is_large and (not left.is_large or not self.heads.isdisjoint(right.axes - left.axes)):
                return left, right
        return None

    def gemm(self, node: Node, left: Node, right: Node) -> Gemm:
        kept = left.axes & right.axes & node.axes

        def operand(side: Node) -> Node | Output:
            if self.rows not in side.axes:
                return side
            output = self.stored.get(side)
            return output or self.unwritten.setdefault(side, self.laid_out(side, ordered(side.axes), kept))

        result = self.laid_out(node, product_axes(left, right, node), kept)
        return Gemm(operand(left), operand(right), result, node.dtype)

    def laid_out(self, value: Node, axes: Dim, batch: Container[Axis] = ()) -> Output:
        """In this order a GEMM over the `batch` needs no copy, and a kernel reads whole vectors."""

        def rank(axis: Axis) -> tuple[bool, ...]:
            return axis not in batch, axis not in self.heads, axis.long, (axis is self.rows) == self.rows_last

        dims = ((axis,) for axis in sorted(axes, key=rank))
        output = output_of(value, value.name_or("scores" if value.is_large else "weights"), dims)
        return as_scores(output) if value.is_large and value.inexact else output

    def store_operands(self, gemms: dict[Node, Gemm]) -> None:
        """With them go the statistics that they need, for which a later stage would have to sweep again."""
        made = self.unwritten | {node: gemm.result for node, gemm in gemms.items()}
        found = set(filter(needs_sweep, walk(self.unwritten)))
        used = frontier(self.rest.values, lambda x: x in made or x in found)
        statistics = {x: output_of(x, x.name_or(x.op)) for x in used if x not in made}
        if self.unwritten:
            self.stages.append(Program((*self.unwritten.values(), *statistics.values())))
        self.stored |= {output.read(): output for output in made.values()}
        reads = {node: output.read() for node, output in (made | statistics).items()}
        self.rest, self.unwritten = self.rest.with_values(transform.replace(self.rest.values, reads)), {}


def _factors_with(axis: Axis, term: Node) -> tuple[Node, Node]:
    """Those that have the axis, and the others."""
    others, numerator, denominator = split(term, lambda x: all(axis in y.axes for y in factors(x)))
    return multiply_by_reciprocal(own := numerator / denominator) or own, others
