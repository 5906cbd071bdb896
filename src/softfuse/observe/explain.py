"""`explain`: what is fused, how, and why not."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.edits import example
from softfuse.frontend.labels import from_common_caller, modules_of
from softfuse.frontend.opaque import STAND_IN
from softfuse.frontend.regions import Unfused
from softfuse.frontend.seeds import kind, op_name
from softfuse.frontend.splice import Site
from softfuse.ir.axes import Symbols, evaluate
from softfuse.ir.text import Text, program_text
from softfuse.observe import recording
from softfuse.observe.pages import FUSED, UNFUSED, Code, Report, Section, amount, as_text
from softfuse.observe.plans import described_steps
from softfuse.observe.runs import Observation, Run
from softfuse.observe.sources import marked_source
from softfuse.observe.tiles import ABOUT, TileSurvey
from softfuse.observe.variables import dotted, module_path
from softfuse.runtime.launch import Listing


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """`regions` and `unfused` have the text of each. `kernels` has each printed kernel as a whole source file."""

    regions: tuple[str, ...]
    unfused: tuple[str, ...]
    bytes_not_stored: int
    kernels: tuple[str, ...] = ()
    _blocks: tuple[Any, ...] = ()

    def blocks(self) -> Sequence[Any]:
        count = f"{len(self.regions)} fused region{'' if len(self.regions) == 1 else 's'}"
        if self.regions:
            summary = f"{count}; {amount(self.bytes_not_stored)} of large values never stored."
        else:
            summary = (
                f"{count}.{'' if self.unfused else ' The manual lists what is left to PyTorch without a warning.'}"
            )
        return [summary, *self._blocks]


def explain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Describe the regions of one call of `target`, and anything that stays unfused. No kernel is built or run.

    The backward pass is described for the arguments and parameters that require gradients.
    """
    listings: list[Listing] = []
    alike: dict[int, list[tuple[int, str, list[Any]]]] = defaultdict(list)
    regions: list[str] = []
    described: dict[Any, list[Any]] = {}
    with recording.watching() as events:
        observation = Observation(target, args, kwargs, runs_kernels=False)
        for run in observation.runs:
            describe = _Describer(run, listings, described)
            for site in run.sites:
                blocks, path = describe(site), path_of(run, site)
                regions.append(as_text([Section(_title([path], site.region.place), blocks)]))
                alike[id(blocks)].append((len(regions), path, [site.region.place, *blocks]))
    unfused = list(dict.fromkeys([*observation.unfused, *(x[0] for x in events if isinstance(x[0], Unfused))]))
    sections = [*map(_not_fused, unfused), *map(_layers, alike.values())]
    kernels = tuple(f"{x.prelude}\n{x.source}".lstrip() for x in listings)
    for prelude in {x.prelude for x in listings} - {""}:
        sections.append(Section("What every C++ kernel begins with", [Code(prelude.splitlines())], True, True))
    messages = tuple(f"{x.message} {x.advice}".strip() for x in unfused)
    return Explanation(tuple(regions), messages, bytes_not_stored(observation), kernels, tuple(sections))


def path_of(run: Run, site: Site) -> str:
    return dotted(run.path, module_path(modules_of(next(op for op in site.ops if op in run.lowered.tracked))))


def symbols_of(run: Run, site: Site) -> Symbols:
    numbers: Any = site.call.args[1]
    return dict(zip(site.region.symbols, map(run.value, numbers), strict=True))


def _avoided(run: Run, site: Site) -> int:
    return sum(evaluate(size, symbols_of(run, site)) for size in site.region.avoided)


def bytes_not_stored(observation: Observation) -> int:
    return sum(_avoided(run, site) for run in observation.runs for site in run.sites)


def _title(paths: Sequence[str], place: str) -> str:
    return ", ".join(dict.fromkeys(filter(None, paths))) or place


def _layers(alike: Sequence[tuple[int, str, list[Any]]]) -> Section:
    """Equal layers are described once."""
    numbers, paths, (*_, (place, *blocks)) = zip(*alike, strict=True)
    return Section(f"Region{'s' * (len(alike) > 1)} {', '.join(map(str, numbers))}: {_title(paths, place)}", blocks)


def _not_fused(unfused: Unfused) -> Section:
    source = marked_source([unfused.frame], UNFUSED) if unfused.frame else []
    return Section(
        "Not fused", [unfused.message, *source, *([f"What to change: {unfused.advice}"] * bool(unfused.advice))]
    )


class _Describer:
    def __init__(self, run: Run, listings: list[Listing], described: dict[Any, list[Any]]) -> None:
        self.run, self.listings, self.learning = run, listings, _learning(run)
        self.described = described

    def __call__(self, site: Site) -> list[Any]:
        run, region, text, tracked = self.run, site.region.region, Text(), self.run.lowered.tracked
        given: Any = site.call.args[0]
        variant, symbols = region.variant(tuple(node in self.learning for node in given)), symbols_of(run, site)
        sources = {
            buffer: functools.partial(run.value, node) for buffer, node in zip(region.inputs, given, strict=True)
        }
        guessed = {x for x, node in zip(region.inputs, given, strict=True) if _follows_a_region(run, node)}
        # Planned first, since it may send the forward pass to PyTorch too.
        backward = variant.backward().executable if variant.cotangents else None
        survey = TileSurvey(variant.forward, sources, guessed, symbols)
        ops = [op for op in site.ops if kind(op) != "view" or (op in tracked and tracked[op].is_large)]
        source = marked_source((x for stack in from_common_caller(ops) for x in stack), FUSED)
        pictures = {sweep: survey.picture(sweep) for sweep in variant.forward.sweeps}
        key = variant, repr((symbols, source, list(pictures.values()))).replace(ABOUT, "")
        if key in self.described:
            return self.described[key]
        blocks: list[Any] = [*source, Section("As written", [Code(program_text(region.program, text).splitlines())])]
        blocks += described_steps("Forward", variant.forward, symbols, text, self.listings, pictures)
        if backward:
            saved = "".join(f", {text.names.of(buffer, buffer.name)}" for buffer in variant.derived.saved)
            blocks.append(f"Saved for the backward pass: the inputs{saved}.")
            blocks += described_steps("Backward", backward, symbols, text, self.listings, {})
        blocks.append(f"Not stored: {amount(_avoided(run, site))}, which eager allocates in the forward pass.")
        return self.described.setdefault(key, blocks)


def _follows_a_region(run: Run, node: fx.Node) -> bool:
    seen, waiting = {node}, [node]
    while waiting and run.way == "zeros":
        if (last := waiting.pop()) in run.site_of:
            return True
        waiting += set(last.all_input_nodes) - seen
        seen.update(last.all_input_nodes)
    return False


def _learning(run: Run) -> set[fx.Node]:
    """The nodes of the spliced graph that would require a gradient."""
    graph = run.captured.module.graph
    given = zip(graph.find_nodes(op="placeholder"), run.args, strict=False)
    found = {node for node, x in given if isinstance(x, Tensor) and x.requires_grad and run.captured.enables_grad}
    for node in graph.nodes:
        is_opaque = node.target is STAND_IN
        results = compat.tree_leaves(example(node.meta["source"]) if is_opaque else node.meta.get("val"))
        floats = [x for x in results if isinstance(x, Tensor) and x.is_floating_point()]
        passes = any(x.requires_grad for x in floats) if is_opaque else bool(floats) and op_name(node) != "detach"
        if passes and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return {new for node, new in run.splicer.copies.items() if node in found}
