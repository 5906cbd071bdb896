"""Traces Dynamo's graph down to ATen ops without mutation, keeping what tracing alone would lose."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.decompositions import DECOMPOSITIONS, respelling
from softfuse.frontend.edits import (
    edited_by,
    edited_nodes,
    edited_storages,
    example,
    given_to,
    learns,
    require_visible_edits,
    reshaped_examples,
    tensors_in,
)
from softfuse.frontend.labels import label_of, place_near, target_name
from softfuse.frontend.layouts import Layouts, view_or_copy
from softfuse.frontend.norms import spelled_norm
from softfuse.frontend.opaque import STAND_IN, OpaqueCall, like
from softfuse.frontend.repeats import Layer, repeated_layers
from softfuse.frontend.snapshots import keep_snapshots
from softfuse.frontend.stops import stops_with_gradients, with_stops
from softfuse.frontend.triangles import filled_triangle
from softfuse.frontend.vmaps import is_part_of_vmap, mapped_nodes

# These act on autograd's own graph, of which a traced graph keeps nothing.
_ABOUT_AUTOGRAD = ("register_hook", "requires_grad_", "retain_grad", "backward", "grad", "_enter_inference_mode")
_TRANSFORMS = ("functorch", "forward_ad", "trace_wrapped")
_KEPT, _SPELLED = "kept", "spelled"


@dataclass
class Captured:
    """`module` takes Dynamo's arguments, and then the Python value of each of those listed in `scalars`."""

    module: fx.GraphModule
    scalars: list[int]
    opaque: list[OpaqueCall]
    enables_grad: bool
    final_grad_mode: bool
    named: list[tuple[Any, fx.Node]]  # each variable in the `assignments` of Dynamo's nodes, with the op for its value


def _stands_alone(reshaped: Container[int], mapped: Container[fx.Node], layer: Layer) -> bool:
    """Whether a layer is a pure function, with results that are new tensors."""
    given, results = ([example(node) for node in nodes] for nodes in (layer.inputs, layer.outputs))
    if not all(isinstance(x, Tensor | torch.SymInt) for x in given) or not all(isinstance(x, Tensor) for x in results):
        return False
    if layer.nodes[0] in mapped or layer.nodes[-1] in mapped or any(id(x) in reshaped for x in (*given, *results)):
        return False
    storages = {compat.storage(x) for x in tensors_in(given)}
    edited = edited_storages(*layer.nodes)
    is_new = len({compat.storage(x) for x in results} - storages) == len(results)
    switches = any(node.target is compat.SET_GRAD_ENABLED or "autocast" in target_name(node) for node in layer.nodes)
    has_state = any(node.op == "get_attr" or target_name(node) == "item" for node in layer.nodes)
    return is_new and storages.isdisjoint(edited) and not switches and not has_state


def capture(module: fx.GraphModule, opaque: Collection[fx.Node] = (), norms: Collection[fx.Node] = ()) -> Captured:
    """Nodes in `opaque`, and those with subgraphs, are not looked into. But `norms` are spelled out."""
    _require_plain_tensors(module.graph)
    require_visible_edits(module)
    is_transformed = compat.is_transformed()
    if is_transformed and (stop := next(filter(_stops_gradients, module.graph.nodes), None)):
        raise Unsupported(f"stops gradients at {place_near(stop)} under a transform", "Use `detach` for that.")
    with compat.without_transforms():
        return _capture(module, dict.fromkeys(opaque, _KEPT) | dict.fromkeys(norms, _SPELLED), is_transformed)


def _require_plain_tensors(graph: fx.Graph) -> None:
    for node in graph.nodes:
        for x in tensors_in(example(node)):
            kind = type(compat.unwrapped(x))
            if node.op == "placeholder" and (kind is not compat.FakeTensor or x.layout != torch.strided):
                raise Unsupported("takes a sparse tensor or a tensor subclass")
            if node.op.startswith("call") and kind not in (compat.FakeTensor, Tensor):  # tracing would leak into it
                raise Unsupported(f"makes a {kind.__name__} at {place_near(node)}")


def _is_opaque(target: Any) -> bool:
    return target is compat.SDPA or isinstance(target, compat.HigherOrderOperator)


def _stops_gradients(node: fx.Node) -> bool:
    """Under a transform, Dynamo's examples no longer tell where."""
    return node.target is compat.SET_GRAD_ENABLED or target_name(node) in ("_get_data_attr", "detach_", "asarray")


def _capture(module: fx.GraphModule, treatments: Mapping[fx.Node, str], is_transformed: bool) -> Captured:
    calls: list[OpaqueCall] = []
    stands_alone = functools.partial(_stands_alone, reshaped_examples(module.graph.nodes), mapped_nodes(module.graph))
    layers = repeated_layers(list(module.graph.nodes), treatments.get, stands_alone)
    tracer = _Tracer(module, treatments, calls, layers, is_transformed)
    traced, scalars = _trace(module, tracer)
    templates: dict[Any, tuple[fx.GraphModule, list[fx.Node]]] = {}
    for node in traced.graph.find_nodes(op="call_function", target=STAND_IN):
        if layer := tracer.stood_in.get(node.args[0]):
            call = calls[node.args[0]]
            key = layer.key, call.recording, tuple(call.autocast.items())
            if key not in templates:
                alone, nodes = layer.as_module()
                inner = {new: treatments[old] for old, new in zip(layer.nodes, nodes, strict=True) if old in treatments}
                with call.state():
                    templates[key] = _trace(alone, _Tracer(alone, inner, calls, (), is_transformed))[0], nodes
            _expand(node, layer, *templates[key], traced)
    _offer_seeds(traced.graph)
    marks = [node for node in traced.graph.nodes if "marks" in node.meta]
    named = [(x.meta["source"].meta["assignments"][x.meta["marks"]][1], x.all_input_nodes[0]) for x in marks]
    for node in marks:
        traced.graph.erase_node(node)
    if tracer.ever_recording:
        keep_snapshots(traced.graph, tracer.edited)
    return Captured(traced, scalars, calls, tracer.ever_recording, tracer.recording, named)


def _expand(stand_in: Any, layer: Layer, template: fx.GraphModule, sources: list[fx.Node], whole: Any) -> None:
    graph, source_of = whole.graph, dict(zip(sources, layer.nodes, strict=True))
    given = {True: iter(stand_in.args[1]), False: iter(stand_in.args[2])}
    places = template.graph.find_nodes(op="placeholder")
    new = {place: next(given[isinstance(example(x), Tensor)]) for place, x in zip(places, layer.inputs, strict=True)}
    with graph.inserting_before(stand_in):
        results: Any = graph.graph_copy(template.graph, new)
    for old, node in new.items():
        if old.op != "placeholder" and "source" in old.meta:
            node.meta["source"] = source_of.get(old.meta["source"], layer.nodes[-1])
        if old.op == "get_attr":  # a constant, whose name may be taken
            node.target = f"constant_{id(template)}{old.target}"
            setattr(whole, node.target, getattr(template, old.target))
    for user in list(stand_in.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(stand_in)


def _trace(module: fx.GraphModule, tracer: _Tracer) -> tuple[fx.GraphModule, list[int]]:
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    examples = list(map(example, placeholders))
    edited = tracer.edited & {compat.storage(x) for x in tensors_in(examples)}
    results = compat.tree_leaves(module.graph.output_node().args[0])
    aliases = {
        at: next((n for n, given in enumerate(examples) if given is x), None)
        for at, node in enumerate(results)
        for x in (tensors_in(example(node)) if isinstance(node, fx.Node) else ())
        if compat.storage(x) in edited
    }
    if None in aliases.values():
        raise Unsupported("returns a view of an argument that it has edited", "Return a `clone` of it.")
    # A float argument that changes between calls arrives as a tensor, and is read with `item`.
    items = [node for node in module.graph.find_nodes(op="call_method", target="item") if node.args[0] in placeholders]
    items = [node for node in items if compat.hint(example(node)) is not None]

    def run(*args: Any) -> Any:
        numbers = dict(zip(items, args[len(placeholders) :], strict=True))
        try:
            return tracer.run(*args[: len(placeholders)], initial_env=numbers)
        finally:
            compat.end_transforms()

    examples += map(example, items)
    with compat.fake_mode(), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        fresh = [like(x) if isinstance(x, Tensor) else x for x in examples]
        # Trying each view first takes time, and only edits need it.
        table = DECOMPOSITIONS | ({torch.ops.aten.view.default: view_or_copy} if tracer.edited else {})
        traced = compat.make_fx(compat.functionalised(run), table, tracing_mode="symbolic")(*fresh)
    given, output = traced.graph.find_nodes(op="placeholder"), traced.graph.output_node()
    for new, old in zip(given, (*placeholders, *items), strict=True):
        new.meta["label"] = label_of(old)
    if aliases:  # the caller gets the edited argument itself
        returned = compat.tree_leaves(output.args[0])
        output.args = ([x if (n := aliases.get(at)) is None else given[n] for at, x in enumerate(returned)],)
    return traced, [placeholders.index(node.args[0]) for node in items]


def _offer_seeds(graph: fx.Graph) -> None:
    """Draws the seeds that a dropout needs if it is fused. They are not drawn otherwise."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.native_dropout.default):
        device = node.meta["val"][0].device
        with graph.inserting_before(node), compat.fake_mode():
            seeds = graph.call_function(torch.randint, (2**30, (2,)), {"device": device})
            seeds.meta.update(
                source=node.meta["source"], val=torch.empty(2, dtype=torch.int64, device=device), optional=True
            )
        node.meta["seeds"] = seeds


class _Tracer(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        treatments: Mapping[fx.Node, str],
        calls: list[OpaqueCall],
        layers: Iterable[Layer],
        is_transformed: bool,
    ) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.treatments, self.calls, self.is_transformed = treatments, calls, is_transformed
        self.layers = {node: layer for layer in layers for node in layer.nodes}
        self.stood_in: dict[Any, Layer] = {}
        self.layouts, self.mapped = Layouts(module.graph), mapped_nodes(module.graph)
        self.recording, self.edited = torch.is_grad_enabled(), set(self.layouts.edits_to_come)
        switches = module.graph.find_nodes(op="call_function", target=compat.SET_GRAD_ENABLED)
        self.ever_recording = self.recording or any(node.args[0] for node in switches)
        self.copied, self.idle = stops_with_gradients(module.graph, is_transformed)
        values = (x for node in module.graph.nodes if node not in self.idle for x in tensors_in(example(node)))
        self.learning = {compat.storage(x) for x in values if learns(x)}

    def run_node(self, node: fx.Node) -> Any:
        if node.target is compat.SET_GRAD_ENABLED:
            self.recording = bool(node.args[0])
            return None
        if layer := self.layers.get(node):
            return self.stand_in(layer, node) if node is layer.nodes[0] else None
        edited = edited_by(node)
        self.check(node, edited)
        result = (
            self.call(node, bool(edited)) if node.op in ("call_function", "call_method") else super().run_node(node)
        )
        self.tag(node)
        if edited:
            self.layouts.after_edit(tensors_in([self.env[x] for x in edited_nodes(node)]), edited)
            self.tag(node)
        for at, (holder, _) in enumerate(node.meta.get("assignments", ())):
            self.mark(node, at, result if holder is node else self.env[holder])
        return result

    def records(self, node: fx.Node) -> bool:
        return self.recording and node not in self.idle

    def mark(self, node: fx.Node, at: int, value: Any) -> None:
        """An alias shows which op's result the user's variable holds, behind views and edits too."""
        if isinstance(value, Tensor):
            torch.ops.aten.alias(value)
            self.tag(node)
            next(iter(reversed(compat.graph_being_traced().nodes))).meta["marks"] = at

    def stand_in(self, layer: Layer, first: fx.Node) -> Any:
        self.stood_in[len(self.calls)] = layer
        arguments = [self.env[node] for node in layer.inputs]
        results = self.opaque_call(first.target, arguments, list(map(example, layer.outputs)), self.recording)
        self.env.update(zip(layer.outputs, results, strict=True))
        self.tag(first)
        return self.env.get(first)

    def check(self, node: fx.Node, edited: list[Tensor]) -> None:
        name = target_name(node)
        origin = f"{getattr(node.target, '__module__', '')}.{name}"
        transforms = any(part in origin for part in _TRANSFORMS) and (self.is_transformed or not is_part_of_vmap(node))
        if node.op.startswith("call") and (name in _ABOUT_AUTOGRAD or transforms):
            name = "vmap" if is_part_of_vmap(node) else name
            raise Unsupported(
                f"calls `{name}` at {place_near(node)}, which acts on autograd itself",
                "Call it outside the fused code, as in `torch.func.grad(softfuse.fuse(f))`.",
            )
        unseen = (x for x in edited if not (self.records(node) and learns(x)))
        if self.ever_recording and not self.learning.isdisjoint(map(compat.storage, unseen)):
            raise Unsupported(
                f"edits a tensor behind autograd's back at {label_of(node).place}",
                "Make that edit outside the fused code.",
            )

    def call(self, node: fx.Node, edits: bool) -> Any:
        args, kwargs = arguments = self.fetch_args_kwargs_from_env(node)
        may_stop = not self.is_transformed and any(map(learns, given_to(node)))
        if may_stop and not self.records(node) and edits:
            args, kwargs = compat.tree_map_only(Tensor, Tensor.detach, arguments)
        respelled = respelling(node.target, args, kwargs) or filled_triangle(node, self.env, self.edited)
        if respelled is not None:
            result = respelled(example(node))
        elif self.treatments.get(node) == _SPELLED and node not in self.mapped:
            result = spelled_norm(node.target, args, kwargs, example(node).dtype, self.later)
        elif node in self.treatments or _is_opaque(node.target):
            if node in self.mapped:
                raise Unsupported(
                    f"calls `{target_name(node)}` under `vmap` at {label_of(node).place}",
                    "Put the `vmap` outside, as in `torch.vmap(softfuse.fuse(f))`.",
                )
            if not self.layouts.reshaped.isdisjoint(map(id, tensors_in(example(node)))):
                raise Unsupported(
                    f"changes the shape of the result of {label_of(node).place} in place",
                    "Leave out the underscore, as in `unsqueeze` for `unsqueeze_`.",
                )
            result = self.opaque_call(node.target, arguments, example(node), self.recording)
        else:
            result = getattr(self, node.op)(node.target, args, kwargs)
        if edits:
            return result
        result = self.layouts.of_result(node, result, arguments)
        if node in self.copied:
            return result.detach().clone()
        return with_stops(node, result, arguments, self.records(node)) if may_stop else result

    def opaque_call(self, target: Any, arguments: Any, result: Any, recording: bool) -> Any:
        self.calls.append(OpaqueCall(target, arguments, recording))
        return self.calls[-1].trace(len(self.calls) - 1, arguments, result)

    def later(self, function: Any, *args: Any) -> None:
        self.opaque_call(function, (args, {}), None, recording=False)

    def tag(self, source: fx.Node) -> None:
        label = label_of(source)
        is_recorded = self.is_transformed or (self.records(source) and any(map(learns, given_to(source))))
        for node in reversed(compat.graph_being_traced().nodes):
            if "source" in node.meta or node.op == "placeholder":
                break
            node.meta.update(source=source, label=label, is_recorded=is_recorded)
            if not isinstance(node.meta.get("val"), (*compat.SYMBOLIC, int)):  # dynamic sizes are traced after it
                label = label._replace(name=None)  # only the last op yields the named value
