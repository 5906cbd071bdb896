"""Decides which of a region's operands are recomputed in the tile, and which are read from memory."""

from __future__ import annotations

from torch import Tensor, fx

from softfuse.frontend.seeds import joins_scores, kind, matrices, op_name, origin, spans_distances
from softfuse.frontend.sizes import area, hinted_shape, numel

IS_READ = "is_read"  # in the `meta` of a node that must have PyTorch's own bits
_CHEAP = ("view", "move", "creation", "pointwise", "lookup", "assignment")
# Longer chains than this are rare, and Python's stack would not hold their recursion.
_DEEPEST = 60
_NARROW = 64


class Inlining:
    def __init__(self) -> None:
        self._stored: dict[fx.Node, int] = {}

    def pays(self, node: fx.Node, pair: int | None, scores: int = 0) -> bool:
        """Masks and biases are made from less than they hold. So is anything as big as a `pair` of long axes."""
        if IS_READ in node.meta or not self.is_cheap(node) or self.is_better_stored(node, pair or 0, scores):
            return False
        inputs = _tensor_inputs(node)
        if kind(node) in ("view", "move") and numel(node) <= max(map(numel, inputs), default=0):
            return any(self.pays(arg, pair, scores) or arg.op == "get_attr" for arg in inputs)
        return self.stored(node) < numel(node) or (pair is not None and numel(node) >= pair)

    def is_better_stored(self, node: fx.Node, pair: int, scores: int) -> bool:
        """Whether it is slow to find for each of the `scores`, and takes far less memory than they would."""
        if kind(node) == "assignment":  # such as a table of chosen blocks, which is sooner looked up than searched
            return area(node) * 8 <= pair
        if kind(node) == "lookup":  # by a given index for each pair, for a whole batch
            return 0 < pair <= self.stored(node) and numel(node) * 8 <= scores
        return op_name(node) == "bmm" and numel(node) * 4 <= scores

    def is_cheap(self, node: fx.Node, depth: int = 0) -> bool:
        return kind(node) in _CHEAP or self.maps_pairs(node, depth) or self.sums_segments(node, depth)

    def sums_segments(self, node: fx.Node, depth: int) -> bool:
        """Whether this is a running sum along one side of a square that is made from far less."""
        *batch, rows, columns = [0, 0, *hinted_shape(node)]
        if (
            op_name(node) != "cumsum"
            or not rows
            or rows != columns
            or node.args[1] not in (-1, -2, len(batch) - 2, len(batch) - 1)
        ):
            return False
        return self.stored(node.all_input_nodes[0], depth + 1) * 8 < numel(node)

    def maps_pairs(self, node: fx.Node, depth: int = 0) -> bool:
        """Whether this is a narrow linear layer with a row for each pair of positions, or a product with such rows."""
        if op_name(node) == "bmm":
            return any(map(self.is_table_by_pairs, matrices(node))) or self.is_table_by_distance(node)
        if op_name(node) == "sum":
            term = node.all_input_nodes[0]
            return op_name(term) == "mul" and any(map(self.is_table_by_pairs, _tensor_inputs(term)))
        if op_name(node) == "mm" and self.is_table_by_distance(node):
            return True
        if op_name(node) not in ("mm", "addmm"):
            return False
        rows, weight = matrices(node)
        is_narrow = all(size is not None and size <= _NARROW for size in hinted_shape(weight))
        return is_narrow and self.stored(rows, depth + 1) * 8 < (hinted_shape(rows)[0] or 0) > _NARROW**2 / 4

    def is_table_by_pairs(self, node: fx.Node) -> bool:
        """Whether this has a row of a table for each pair of positions."""
        node = origin(node)
        while (
            kind(node) == "pointwise" and len(big := [x for x in _tensor_inputs(node) if numel(x) == numel(node)]) == 1
        ):
            node = origin(big[0])
        return kind(node) == "lookup" and self.looks_up_by_pairs(node)

    def is_table_by_distance(self, product: fx.Node) -> bool:
        """Whether this has a column for each distance, and only serves to look scores up in."""
        node = product
        while len(node.users) == 1 and kind(user := next(iter(node.users))) == "view":
            node = user
        rows, columns = [0, 0, *(size or 0 for size in hinted_shape(node))][-2:]
        gathers = [op_name(x) == "gather" and self.looks_up_by_pairs(x) and joins_scores(x) for x in node.users]
        return gathers == [True] and (0 < rows <= columns <= 2 * rows + 1 or spans_distances(node, *node.users))

    def looks_up_by_pairs(self, lookup: fx.Node) -> bool:
        if len(inputs := _tensor_inputs(lookup)) != 2:
            return False
        places = origin(inputs[1])
        return sum((size or 0) > 1 for size in hinted_shape(places)) == 2 and self.stored(places) * 8 < numel(places)

    def stored(self, node: fx.Node, depth: int = 0) -> int:
        """The size of the largest tensor that must be in memory for this one to be computed."""
        if node not in self._stored:
            least = numel(node)
            if depth < _DEEPEST and self.is_cheap(node, depth):
                least = min(least, max((self.stored(arg, depth + 1) for arg in _tensor_inputs(node)), default=0))
            self._stored[node] = least
        return self._stored[node]


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [arg for arg in node.all_input_nodes if isinstance(arg.meta.get("val"), Tensor | tuple | list)]
