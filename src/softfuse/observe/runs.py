"""Follows one call graph by graph, and computes any of its tensors when it is asked for.

A call that is one whole graph is stopped before anything runs. After a graph break Python needs real values, so
each graph then runs to its end.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.api import configure
from softfuse.frontend.backend import CompiledGraph
from softfuse.frontend.call import RequirementFailed
from softfuse.frontend.capture import capture
from softfuse.frontend.checkpoints import without_checkpoints
from softfuse.frontend.regions import Unfused
from softfuse.frontend.skips import skips_so_far, worth_reporting
from softfuse.frontend.splice import Site, Splicer
from softfuse.ir.interpret import allocate
from softfuse.observe import recording
from softfuse.observe.targets import recompiled
from softfuse.observe.variables import add_implicit_variables, current_module, noting_variables
from softfuse.options import Options
from softfuse.runtime.region import Region

# How regions get their results.
Way: TypeAlias = Literal["kernels", "chunks", "zeros"]

_current: contextvars.ContextVar[Observation] = contextvars.ContextVar("observation")


class ObservedGraph(CompiledGraph):
    """`splicer` is None where the graph could not be analysed."""

    def __init__(self, original: fx.GraphModule) -> None:
        self.splicer: Splicer | None = None
        self.code, self.is_cut = compat.root_code(), compat.ends_in_graph_break(original) is not None
        super().__init__(original, Options())

    def compile(self) -> None:
        whole = without_checkpoints(self.original)
        for node in whole.graph.nodes:
            node.meta.pop("checkpoints", None)
        add_implicit_variables(whole.graph)
        splicer = Splicer(*self.analyse(whole, capture(whole)), self.report_machine_fault, edits_last=True)
        splicer.module()
        self.splicer = splicer
        tags = (getattr(node.target, "tags", ()) for node in splicer.old.nodes)
        self.is_random = any(torch.Tag.nondeterministic_seeded in own for own in tags)

    def __call__(self, *args: Any) -> Any:
        return torch.compiler.disable(_current.get().enter)(self, args)


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
    return ObservedGraph(module)


class _Stopped(BaseException):
    """The user's own `except Exception` must let it pass."""


class Observation:
    def __init__(self, target: Any, args: tuple, kwargs: dict[str, Any], runs_kernels: bool = True) -> None:
        self.runs: list[Run] = []
        self.unfused: list[Unfused] = []
        self.runs_kernels, self.is_waiting = runs_kernels, False
        self.modes = torch.is_grad_enabled(), _autocasts()
        args, kwargs = compat.tree_map_only(Tensor, _of_fixed_size, (args, kwargs))
        self.call = functools.partial(recompiled(target, self.compiled), *args, **kwargs)
        try:
            self.result = self.observed()
        except _Stopped:
            self.is_waiting = True

    def compiled(self, function: Any) -> Callable:
        self.code = function.__code__
        return torch.compile(function, backend=_backend, dynamic=False)

    def observed(self) -> Any:
        self.frame = inspect.currentframe()
        token, restore, before = _current.set(self), configure(), skips_so_far()
        try:
            with recording.observing(), noting_variables(), compat.faking_meta_constants():
                result = self.call()
        except compat.TorchRuntimeError as error:
            cause = error.__cause__ or error.__context__ or str(error).splitlines()[0]
            raise RuntimeError(f"The call fails on these arguments: {cause}") from None
        finally:
            restore()
            _current.reset(token)
            self.frame = None
        if skip := worth_reporting(skips_so_far() - before, any(run.sites for run in self.runs)):
            self.unfused.append(skip)
        return result

    def enter(self, graph: ObservedGraph, args: Sequence[Any]) -> Any:
        if self.is_waiting:
            return self.runs[0].finish()
        self.unfused += graph.unfused
        if graph.splicer is None:
            return graph.eager(*args)
        is_whole = graph.code is self.code and not graph.is_cut and not self.runs
        is_whole &= not (self.runs_kernels and graph.is_random)  # or the order of look-ups would decide the numbers
        way: Way = "kernels" if self.runs_kernels else "zeros" if is_whole else "chunks"
        self.runs.append(Run(graph, graph.splicer, args, current_module(self.frame), way))
        if is_whole:
            raise _Stopped
        return self.runs[-1].finish()

    def output(self) -> Any:
        """The call is made again, and this time its graph returns."""
        if self.is_waiting:
            with torch.set_grad_enabled(self.modes[0]), self.modes[1][0], self.modes[1][1]:
                self.result = self.observed()
            self.is_waiting = False
        return self.result


def _autocasts() -> list[Any]:
    kinds = ("cpu", "cuda" if torch.cuda.is_available() else "cpu")
    return [torch.autocast(x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in kinds]


def _of_fixed_size(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if compat.is_marked_dynamic(tensor) else tensor


def _state(node: fx.Node, tensor: Tensor) -> Any:
    """Fused optimisers leave a parameter's version as it was, so a few of its numbers are kept too."""
    if node.op != "placeholder" or not tensor.requires_grad or tensor.is_meta or not tensor.is_contiguous():
        return compat.version(tensor)
    return compat.version(tensor), repr(tensor.detach().view(-1)[:: tensor.numel() // 16 + 1].tolist())


class Run:
    """One graph on one set of arguments. `path` is that of the module whose frame it is."""

    def __init__(self, graph: ObservedGraph, splicer: Splicer, args: Sequence[Any], path: str, way: Way) -> None:
        self.graph, self.splicer, self.args, self.path, self.way = graph, splicer, args, path, way
        self.captured, self.lowered, self.sites = splicer.captured, splicer.lowered, splicer.sites
        self.site_of = {site.call: site for site in self.sites}
        self.values: dict[fx.Node, Any] = {}
        self.versions: dict[fx.Node, Any] = {}
        given = (*args, *(args[at].item() for at in self.captured.scalars))
        with torch.set_grad_enabled(self.captured.enables_grad):
            for node, x in zip(splicer.new.find_nodes(op="placeholder"), given, strict=True):
                # An alias gathers the gradient of this call alone.
                self.keep(node, x.view_as(x) if isinstance(x, Tensor) and x.requires_grad else x)

    def keep(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, Tensor):
            self.versions[node] = _state(node, value)
            if value.requires_grad:
                value.retain_grad()

    def value(self, node: fx.Node) -> Any:
        """Of a node of the spliced graph, or of an op of the ATen graph that is in no region."""
        waiting = [self.splicer.copies.get(node, node)]
        while waiting:
            if waiting[-1] in self.values:
                waiting.pop()
            elif missing := [x for x in self.operands(waiting[-1]) if x not in self.values]:
                waiting += missing
            else:
                self.keep(waiting[-1], self.computed(waiting[-1]))
        return self.recall(node)

    def operands(self, node: fx.Node) -> list[fx.Node]:
        return [self.splicer.copies.get(arg, arg) for arg in node.all_input_nodes]

    def recall(self, node: fx.Node) -> Any:
        node = self.splicer.copies.get(node, node)
        if node in self.versions and _state(node, self.values[node]) != self.versions[node]:
            name = node.meta["label"].name if "label" in node.meta else None
            raise RuntimeError(f"{f'`{name}`' if name else 'A tensor'} was changed in place since the call was made.")
        return self.values[node]

    def computed(self, node: Any) -> Any:
        if node.op == "get_attr":
            return getattr(self.captured.module, node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.recall)
        with torch.set_grad_enabled(self.captured.enables_grad), compat.no_autocast():
            if node.op == "call_method":
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            if node not in self.site_of:
                return args[0] if node.op == "output" else node.target(*args, **kwargs)
            try:
                return self.results(self.site_of[node], *args)
            except RequirementFailed:
                pass
        self.graph.eager(*self.args)  # which raises in eager's own words
        raise IndexError(f"{self.site_of[node].region.place}: an index is out of range, or a divisor is 0")

    def results(self, site: Site, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
        if self.way == "kernels":
            return site.region(tensors, numbers)
        region, symbols = site.region.region, dict(zip(site.region.symbols, numbers, strict=True))
        if self.way == "zeros":
            return [allocate(output.buffer, symbols, region.device).zero_() for output in region.program.outputs]
        in_chunks = Region(region.program, region.setting._replace(builds_kernels=False), region.check)
        return in_chunks([x.to(region.device) for x in tensors], symbols)

    def finish(self) -> Any:
        nodes = list(self.splicer.new.nodes)
        for node in nodes:
            if node not in self.values:
                self.value(node)
        torch.set_grad_enabled(self.captured.final_grad_mode)
        return self.values[nodes[-1]]

    def gradient(self, node: fx.Node) -> Tensor | None:
        """What a backward pass has left at an op of the ATen graph, if that op was run as it stands."""
        value = self.values.get(self.splicer.copies.get(node, node))
        return value.grad if isinstance(value, Tensor) and value.requires_grad else None
