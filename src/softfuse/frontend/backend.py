"""The Dynamo backend: a captured graph in, a function with fused regions out."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported, report_fallback
from softfuse.frontend.call import RequirementFailed
from softfuse.frontend.capture import Captured, capture
from softfuse.frontend.checkpoints import runnable, without_checkpoints
from softfuse.frontend.custom_functions import refuse_second_derivatives
from softfuse.frontend.edits import aliases_an_argument, example, learns
from softfuse.frontend.inductor import inductor
from softfuse.frontend.labels import frames_of, is_api, is_in_fused_function, label_of
from softfuse.frontend.lowered import Lowered
from softfuse.frontend.norms import norms_of_scores
from softfuse.frontend.regions import Unfused, find_regions, has_seeds
from softfuse.frontend.seeds import guard_growth, kind, op_name, origin
from softfuse.frontend.skips import newly_skipped_checkpoints, skipped_after
from softfuse.frontend.splice import Splicer
from softfuse.frontend.stock_modules import fast_paths
from softfuse.options import Options
from softfuse.runtime.progress import log, working_on

_MAY_EXPAND = ("matmul", "mm", "einsum", "softmax", "attention", "cross_entropy", "logsumexp")
_machine_faults_reported: set[str] = set()


def is_disabled() -> bool:
    return os.environ.get("SOFTFUSE_DISABLE", "") not in ("", "0")


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable:
    """For `torch.compile`: regions are fused, and Inductor compiles the rest."""
    if unknown := ", ".join(repr(name) for name in options or () if name not in Options._fields):
        raise TypeError(f"softfuse has no option {unknown}; its options are 'strict', 'deterministic' and 'tune'")
    if is_disabled():
        raise compat.SkipFrame("SOFTFUSE_DISABLE is set")
    graph = CompiledGraph(module, Options(**{name: bool(x) for name, x in (options or {}).items()}))
    graph.unfused += newly_skipped_checkpoints()
    return graph.with_rest_by(inductor(mode), inputs)


def beside(outer: Callable, module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable:
    """For a fused function inside another `torch.compile`: its regions are fused, and that backend has the rest."""
    return CompiledGraph(module, options, only_marked=True).with_rest_by(outer, inputs)


def regions_only(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable:
    """For `fuse`: the rest runs op by op, so that the first call waits for nothing but the kernels."""
    return CompiledGraph(module, options)


class CompiledGraph:
    """Reports fallbacks when it is called, since Dynamo would wrap an error raised while compiling."""

    def __init__(self, original: fx.GraphModule, options: Options, only_marked: bool = False) -> None:
        self.original, self.strict, self.only_marked, self.warned = original, options.strict, only_marked, False
        self.options = options
        self.unfused: list[Unfused] = []
        self.fused: tuple[Captured, fx.GraphModule] | None = None
        self.optimised: Callable | None = None
        self.must_run_op_by_op = False
        self.edited: list[int] = []
        self.failed = False
        refuse_second_derivatives(original)
        self.eager = compat.bare_forward(runnable(compat.with_negative_bases_named(original)))
        try:
            with working_on(f"finding the regions of {compat.root_code().co_name}"):
                self.compile()
        except Exception as error:
            self.failed = not isinstance(error, Unsupported)
            self.give_up(error)
        self.unfused += fast_paths(x for x in original.graph.nodes if not only_marked or is_in_fused_function(x))
        self.unfused += [] if only_marked else skipped_after(original)
        if self.fused and compat.is_last_recompilation():
            message = "Dynamo has reached its recompile limit, so calls of any further kind will run unfused."
            self.unfused.append(Unfused(f"{message} Raise torch._dynamo.config.recompile_limit.", True))

    def with_rest_by(self, compiler: Callable, inputs: Sequence[Any]) -> CompiledGraph:
        if self.failed:
            return self
        if self.fused is None:
            self.optimised = compiler(self.original, inputs)
            return self
        captured, module = self.fused
        if self.must_run_op_by_op:
            return self
        if not captured.scalars and not compat.is_transformed() and captured.enables_grad == torch.is_grad_enabled():
            with compat.no_autocast():
                self.optimised = compiler(copy.deepcopy(module), inputs)
        return self

    def compile(self) -> None:
        whole = without_checkpoints(self.original)
        captured = capture(whole)
        graph = captured.module.graph
        if not has_seeds(graph, _parameters(whole, graph)):
            guard_growth(graph)
            return
        captured, lowered = self.analyse(whole, captured)
        if lowered.tracked:
            graph, splicer = (
                captured.module.graph,
                Splicer(captured, lowered, self.report_machine_fault, self.options),
            )
            self.edited = [at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in splicer.edits]
            self.must_run_op_by_op = _edits_mislead_inductor(splicer.edits, graph)
            self.fused = captured, compat.with_negative_bases_named(splicer.module())
            for site in splicer.sites:
                log.info("fused %d ops from %s", len(site.ops), site.region.place)

    def analyse(self, whole: fx.GraphModule, captured: Captured) -> tuple[Captured, Lowered]:
        graph = captured.module.graph
        foreign, norms = _foreign_calls(graph), norms_of_scores(graph, _parameters(whole, graph))
        captured = capture(whole, foreign, norms) if foreign or norms else captured
        graph = captured.module.graph
        outside = {node for node in graph.nodes if self.only_marked and not is_in_fused_function(node)}
        graph_break = compat.ends_in_graph_break(self.original)
        if not graph_break and compat.returns_across_a_break(lambda code: is_api(code.co_filename)):
            graph_break = "an earlier one keeps this function out of its caller's graph"
        lowered, self.unfused = find_regions(graph, _parameters(whole, graph), outside, graph_break)
        return captured, lowered

    def give_up(self, error: Exception) -> None:
        graphs = (x.graph for x in self.original.modules() if isinstance(x, fx.GraphModule))
        nodes = [node for graph in graphs for node in graph.nodes if any(x in str(node.target) for x in _MAY_EXPAND)]
        if nodes:
            cause = str(error) if isinstance(error, Unsupported) else f"could not be analysed ({error!r:.300})"
            message = f"The code around {label_of(nodes[0]).place} {cause}, so it runs unfused."
            advice = getattr(error, "advice", None) or "Fuse a smaller function, around the attention alone."
            self.unfused.append(Unfused(message, True, advice, frames_of(nodes[0])[-1]))

    def report_machine_fault(self, message: str) -> None:
        if Unfused(message, True).report(self.strict, is_new=message not in _machine_faults_reported):
            _machine_faults_reported.add(message)

    def __call__(self, *args: Any) -> Any:
        if self.failed:  # if the input is at fault, eager's error comes first
            result = self.eager(*args)
            self.report()
            return result
        if self.unfused:
            self.report()
        return self.run(args)

    def report(self) -> None:
        for unfused in self.unfused:
            unfused.report(self.strict, is_new=not self.warned)
        self.warned = True

    def run(self, args: Sequence[Any]) -> Any:
        if self.fused is None:
            return (self.optimised or self.eager)(*args)
        if self.edited and _overlap(args, self.edited):
            report_fallback(
                "An argument that is edited in place shares memory with another, so this call runs unfused.",
                self.strict,
            )
            return self.eager(*args)
        captured, module = self.fused
        scalars = [args[at].item() for at in captured.scalars] if captured.scalars else ()
        # The graph has its casts and detaches written out, so neither autocast nor no_grad may act again.
        try:
            compat.SET_GRAD_ENABLED(captured.enables_grad)
            with compat.no_autocast():
                return (self.optimised or module.forward)(*args, *scalars)
        except RequirementFailed:
            pass
        finally:
            compat.SET_GRAD_ENABLED(captured.final_grad_mode)
        return self.eager(*args)


def _parameters(whole: fx.GraphModule, graph: fx.Graph) -> set[fx.Node]:
    pairs = zip(graph.find_nodes(op="placeholder"), whole.graph.find_nodes(op="placeholder"), strict=False)
    return {node for node, source in pairs if isinstance(example(source), torch.nn.Parameter)}


def _edits_mislead_inductor(edits: Mapping[Any, Any], graph: fx.Graph) -> bool:
    """It drops copies of an argument. The backward pass, or the edit of another, then reads the new entries."""
    found = set(edits)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    is_saved = any(node.meta.get("is_recorded") for node in found)
    return is_saved or any(origin(new) in edits.keys() - {edited} for edited, new in edits.items())


def _overlap(args: Sequence[Any], edited: Sequence[int]) -> bool:
    storages = [compat.storage(x) if isinstance(x, Tensor) else None for x in args]
    return any(storages.count(storages[at]) > 1 for at in edited)


def _foreign_calls(graph: fx.Graph) -> set[fx.Node]:
    """Dynamo's nodes that we have no use for. Traced without gradients, some would choose ops that have none."""
    ops: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if "source" in node.meta and isinstance(node.target, compat.OpOverload):
            ops[node.meta["source"]].append(node)

    def is_foreign(source: fx.Node, nodes: list[fx.Node]) -> bool:
        results, arguments = compat.tree_leaves(example(source)), list(map(example, source.all_input_nodes))
        is_recorded = all(isinstance(x, Tensor) for x in results) and any(map(learns, results))
        passable = not any(isinstance(x, torch.SymFloat | torch.SymBool) for x in arguments)
        unknown = any(kind(node) is None and node.users and not op_name(node).startswith("sym_") for node in nodes)
        useful = any(kind(node) in ("product", "random") for node in nodes)
        return is_recorded and passable and unknown and not useful and not aliases_an_argument(source)

    with_effects = {node.meta["source"] for node in graph.nodes if node.target in compat.EFFECTS}
    return with_effects | {source for source, nodes in ops.items() if is_foreign(source, nodes)}
