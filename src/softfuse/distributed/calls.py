"""A fused function that is called with DTensors.

Dynamo sees plain tensors of the global shapes, which take no memory. The graph that it captures is run on the
DTensors: regions by `ShardedRegion`, and the ops around them by PyTorch's own rules.
"""

from __future__ import annotations

import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor, Replicate

from softfuse import compat
from softfuse.api import configure
from softfuse.distributed.region import ShardedRegion
from softfuse.errors import FusionError, report_fallback
from softfuse.frontend.backend import CompiledGraph
from softfuse.frontend.call import RequirementFailed
from softfuse.frontend.capture import capture
from softfuse.frontend.checkpoints import without_checkpoints
from softfuse.frontend.edits import edited_storages, example
from softfuse.frontend.labels import quoted
from softfuse.frontend.seeds import op_name
from softfuse.frontend.splice import Site, Splicer
from softfuse.ir.text import Names
from softfuse.options import Options

_originals: contextvars.ContextVar[dict[int, DTensor]] = contextvars.ContextVar("originals")
_REMEMBERED_PLANS = 64


def on_shards(function: Callable, options: Options) -> Callable:
    def traced(arguments: dict[str, Tensor], leaves: list[Any], structure: Any) -> Any:
        # A copy has ordinary strides. It is a value of the graph too, so whoever keeps it is given a DTensor.
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in arguments.items()}
        args, kwargs = compat.tree_unflatten([x if name is None else copies[name] for name, x in leaves], structure)
        return function(*args, **kwargs)

    traced.__code__ = traced.__code__.replace()  # Dynamo counts recompilations for each code object
    compiled = torch.compile(traced, backend=_backend(options), fullgraph=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = compat.tree_flatten((args, kwargs))
        given = {id(x): x for x in leaves if isinstance(x, DTensor)}
        if len({x.device_mesh for x in given.values()}) > 1:
            raise ValueError("The DTensors of a fused call must all be on one device mesh.")
        wishes, distinct = dict(zip(map(id, args), function.__code__.co_varnames, strict=False)), Names()
        names = {key: distinct.of(key, wishes.get(key, "x")) for key in given}
        arguments = {names[key]: _stand_in(x) for key, x in given.items()}
        token, restore = _originals.set({id(arguments[names[key]]): x for key, x in given.items()}), configure()
        try:
            return compiled(
                arguments, [(names[id(x)], None) if id(x) in given else (None, x) for x in leaves], structure
            )
        except compat.GraphBreak as error:
            cause = str(error).strip().splitlines()[0]
            raise FusionError(f"With DTensors a fused function must be one graph, but Dynamo says: {cause}") from error
        finally:
            restore()
            _originals.reset(token)

    return call


def _stand_in(x: DTensor) -> Tensor:
    plain = torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
    return (
        torch.nn.Parameter(plain, x.requires_grad)
        if isinstance(x, torch.nn.Parameter)
        else plain.requires_grad_(x.requires_grad)
    )


@functools.cache
def _backend(options: Options) -> Callable:
    def sharded(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        return ShardedGraph(module, options)

    return sharded


class ShardedGraph(CompiledGraph):
    splicer: Splicer | None = None

    def compile(self) -> None:
        whole = without_checkpoints(self.original)
        for node in whole.graph.nodes:
            node.meta.pop("checkpoints", None)
        splicer = Splicer(*self.analyse(whole, capture(whole)), self.report_machine_fault, self.options)
        self.module, self.sites = splicer.module(), {site.call: site for site in splicer.sites}
        self.plans: dict[tuple, ShardedRegion] = {}
        copies = (
            user for node in whole.graph.find_nodes(op="placeholder") for user in node.users if user.target == "clone"
        )
        given = {compat.storage(example(node)) for node in copies}
        edits = given & edited_storages(*whole.graph.nodes)
        self.splicer = None if splicer.edits or edits else splicer

    def __call__(self, *args: Any) -> Any:
        originals = _originals.get()
        if self.splicer is None:
            causes = " ".join(x.message for x in self.unfused) or "It edits an argument, or has a DTensor that is none."
            raise FusionError(f"This function cannot be fused for DTensors. {causes}")
        self.report()
        captured, mesh = self.splicer.captured, next(iter(originals.values())).device_mesh
        given = [*(originals.get(id(x), x) for x in args), *(args[at].item() for at in captured.scalars)]
        with torch.set_grad_enabled(captured.enables_grad), compat.no_autocast():
            return _Runner(self, mesh).run(*given)


class _Runner(fx.Interpreter):
    def __init__(self, graph: ShardedGraph, mesh: Any) -> None:
        super().__init__(graph.module)
        self.owner, self.mesh, self.extra_traceback = graph, mesh, False

    def spread(self, x: Tensor, from_first_rank: bool = False) -> DTensor:
        everywhere = [Replicate()] * self.mesh.ndim
        if isinstance(x, DTensor):
            return x
        return DTensor.from_local(x.to(self.mesh.device_type), self.mesh, everywhere, run_check=from_first_rank)

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = given = self.fetch_args_kwargs_from_env(node)
        if site := self.owner.sites.get(node):
            return self.region(site, *args)
        function: Any = node.target
        if node.meta.get("optional"):  # dropout's seeds: a block has the same bits whichever rank computes it
            return self.spread(function(*args, **kwargs), from_first_rank=True)
        if function is operator.getitem or not any(isinstance(x, DTensor) for x in compat.tree_leaves(given)):
            return function(*args, **kwargs)
        args, kwargs = compat.tree_map_only(Tensor, self.spread, given)
        try:
            return function(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if "harding" not in str(error):
                raise
        return self.gathering(node, given)

    def gathering(self, node: Any, given: Any) -> Any:
        cause = f"{quoted(node)} uses `{op_name(node)}`, for which DTensor has no rule here"
        report_fallback(f"{cause}, so every rank gathers its operands.", self.owner.strict)
        args, kwargs = compat.tree_map_only(DTensor, DTensor.full_tensor, given)
        return compat.tree_map_only(Tensor, self.spread, node.target(*args, **kwargs))

    def region(self, site: Site, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
        call, plans = site.region, self.owner.plans
        given = list(map(self.spread, call.region.without_idle_edges(tensors)))
        learns = tuple(torch.is_grad_enabled() and x.requires_grad for x in given)
        key = call, self.mesh, learns, tuple(numbers), tuple(x.placements for x in given)
        if (plan := plans.get(key)) is None:
            plan = ShardedRegion(call.region, given, learns, dict(zip(call.symbols, numbers, strict=True)))
            for cause in plan.gathered:
                report_fallback(f"The region at {call.place} {cause}.", self.owner.strict)
            if len(plans) >= _REMEMBERED_PLANS:
                plans.clear()
            plans[key] = plan
        try:
            return plan(given)
        except RequirementFailed:
            raise IndexError(f"{call.place}: an index is out of range, or a divisor is 0") from None
