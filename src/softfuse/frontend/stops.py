"""Where gradients stop. Tracing records neither `no_grad` nor `.data`, but Dynamo's examples tell.

An edit in place may give such a tensor a new gradient, as in `mask.detach().add_(bias)`. Tracing writes an edit to the
base of all aliases, and makes them anew from that, so a `detach` on the way would stop the new gradient too. The tensor
is therefore traced as a copy, which is right while nothing else reads its memory. If nothing reads the tensor itself,
as after `average.data.lerp_(new, 0.1)`, its gradient goes nowhere, and the edit is traced without one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.edits import aliases_an_argument, edited_nodes, example, given_to, learns, tensors_in
from softfuse.frontend.labels import label_of, target_name


class Stops(NamedTuple):
    """Dynamo's nodes: the stops that are traced as copies, and the aliases and edits whose gradient nothing reads."""

    copied: set[fx.Node]
    idle: set[fx.Node]


def with_stops(node: fx.Node, result: Any, arguments: Any, recording: bool) -> Any:
    """The traced result of one of Dynamo's nodes, detached where eager's has no gradient."""
    examples, given = iter(tensors_in(example(node))), list(map(compat.unwrapped, tensors_in(arguments)))

    def stopped(x: Tensor) -> Tensor:
        model = next(examples, x)
        flows = learns(model) and (recording or any(compat.unwrapped(x) is other for other in given))
        if flows or not (x.is_floating_point() or x.is_complex()):
            return x
        gains_a_gradient = learns(model) and not aliases_an_argument(node)
        return x.detach().clone() if gains_a_gradient else x.detach()

    return compat.tree_map_only(Tensor, stopped, result)


def stops_with_gradients(graph: fx.Graph, is_transformed: bool) -> Stops:
    """Under a transform, Dynamo's examples do not tell what has a gradient."""
    nodes, found = list(graph.nodes), Stops(set(), set())
    edits = [(at, x) for at, node in enumerate(nodes) for x in edited_nodes(node)]
    for start, stop in enumerate(nodes if edits else ()):
        if stop.op.startswith("call") and target_name(stop) == "detach_":
            _require_unused(stop, nodes[:start], [x for at, x in edits if at > start])
        if not _is_stop(stop):
            continue
        later = [(at, x) for at, x in edits if at > start and _storages(x) == _storages(stop)]
        views = _aliases(stop, nodes[start:], through_stops=False) if later else set()
        if not any(x in views and (is_transformed or any(map(learns, tensors_in(example(x))))) for _, x in later):
            continue
        if target_name(stop) == "asarray":  # which detaches or not, by its arguments and PyTorch's release
            raise Unsupported(f"edits what `asarray` gives at {label_of(stop).place}", "Use `clone` instead.")
        if not is_transformed and _are_only_edited(views, stop):
            found.idle.update(views, *(x.users for x in views))
            continue
        read = [*graph.find_nodes(op="placeholder"), *(x for y in nodes[later[0][0] :] for x in y.all_input_nodes)]
        own = _aliases(stop, nodes[start:], through_stops=True)
        if any(x not in own and not _storages(x).isdisjoint(_storages(stop)) for x in read):
            raise Unsupported(
                f"gives a gradient to what it has detached at {label_of(stop).place}, which shares its memory",
                "Edit a `clone` of it.",
            )
        found.copied.add(stop)
    return found


def _are_only_edited(views: set[fx.Node], stop: fx.Node) -> bool:
    users = {user for x in views for user in x.users}
    others = {x for user in users for x in user.all_input_nodes} - views
    are_edits = all(views.issuperset(edited_nodes(x)) and (x in views or edited_nodes(x)) for x in users)
    return are_edits and all(_storages(x).isdisjoint(_storages(stop)) for x in others)


def _is_stop(node: fx.Node) -> bool:
    return node.op.startswith("call") and target_name(node) in ("detach", "detach.default", "_get_data_attr", "asarray")


def _storages(node: fx.Node) -> set[int]:
    return set(map(compat.storage, tensors_in(example(node))))


def _aliases(first: fx.Node, nodes: list[fx.Node], through_stops: bool) -> set[fx.Node]:
    found = {first}
    for node in nodes:
        is_alias = not found.isdisjoint(node.all_input_nodes) and not _storages(node).isdisjoint(_storages(first))
        if is_alias and (through_stops or not _is_stop(node)):
            found.add(node)
    return found


def _require_unused(stop: fx.Node, earlier: list[fx.Node], edited_later: list[fx.Node]) -> None:
    """After `detach_`, the example has no gradient at earlier nodes either."""
    (tensor,) = given_to(stop)
    is_used = any(x is tensor for node in earlier for x in given_to(node))
    if is_used or stop.all_input_nodes[0].op == "placeholder" or _storages(stop) in map(_storages, edited_later):
        raise Unsupported(f"calls `detach_` at {label_of(stop).place}", "Use `detach` instead.")
