"""Races softfuse against its rivals, forward and training, and prints Markdown tables.

examples:
  run.py plain causal --rivals sdpa --length 1024 4096
  run.py score --device cuda --jobs 16
  run.py plain causal --length 512 1024 4096 --dim 64 128 --tokens 16384 --plot speed.svg
  run.py causal sliding_window --relative-to plain --rivals  (with no names, softfuse runs alone)
  run.py score --rivals tuned
  run.py softcap --memory --rivals eager
  run.py softcap --first-call
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import multiprocessing
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import first_call
import peers
import plots
import torch
import workloads
from programs import PROGRAMS, Shape
from tables import Table, figure, summary

import softfuse
from softfuse.observe import measure

RIVALS = ("eager", "inductor", "flex", "sdpa", "keops", "cudnn")
GROUPS = dict.fromkeys(program.group for program in PROGRAMS.values())
DEFAULTS = {
    "cpu": {"batch": 1, "heads": 8, "length": [2048], "dim": [64], "dtype": "float32", "rivals": RIVALS[:-1]},
    "cuda": {"batch": 2, "heads": 16, "length": [4096], "dim": [128], "dtype": "bfloat16", "rivals": RIVALS},
}
# Inductor's backward pass for these does one atomic per score on a GPU, which takes seconds to minutes a step.
TOO_SLOW = {(name, "inductor", "train", "cuda") for name in ("relative_bias", "relative_keys", "contextual_positions")}


class Contest:
    """One table: programs at one shape."""

    def __init__(self, shape: Shape, options: argparse.Namespace) -> None:
        self.shape, self.options = shape, options
        self.succeeded = True
        self.ratios: dict[str, list[float]] = {}
        self.points: list[plots.Point] = []
        columns = ["program", "mode", "softfuse", *options.rivals]
        caption = f"Milliseconds, median of {options.rounds} shuffled rounds."
        if options.rivals:
            columns += ["best rival", "speed-up"]
            caption += " Speed-up is the best rival's time over softfuse's. A dash: the rival has no such program."
        if options.relative_to:
            columns += [f"share of {options.relative_to}"]
        if options.memory:
            columns += [f"{who} peak MiB" for who in ("softfuse", *options.rivals)]
        self.table = Table(shape, caption, columns)

    def run(self, names: Sequence[str]) -> bool:
        """Prints the table, and returns whether softfuse ran every program."""
        for name in names:
            self.race(name)
        self.table.close()
        means = [f"{mode} {statistics.geometric_mean(ratios):.2f}x" for mode, ratios in self.ratios.items()]
        if means and len(names) > 1:
            print(f"Geometric mean of the speed-ups: {', '.join(means)}.\n")
        return self.succeeded

    def race(self, name: str) -> None:
        torch.compiler.reset()  # or Dynamo would reach its recompile limit, and run later rivals uncompiled
        try:
            entries = self.entries(name)
        except Exception as error:
            self.table.row([name, f"no input {self.table.note(summary(error))}"])
            self.succeeded = False
            return
        for mode, works in self.works(name, entries):
            self.table.row([name, mode, *self.cells(name, mode, works)])

    def works(self, name: str, entries: dict[str, tuple]) -> Iterator[tuple[str, dict[str, measure.Work]]]:
        for mode in ["forward"] if PROGRAMS[name].group == "decode" else self.options.modes:
            yield mode, {who: workloads.MODES[mode](*entry) for who, entry in entries.items()}

    def entries(self, name: str) -> dict[str, tuple[Callable, tuple]]:
        """Each contestant's function and arguments."""
        fn, args = PROGRAMS[name].fn, workloads.inputs(name, self.shape)
        functions, rivals = {"softfuse": softfuse.fuse(fn)}, peers.rivals(name, args)
        rivals["tuned"] = softfuse.fuse(fn, tune=True)
        functions |= {who: rivals[who] for who in self.options.rivals if who in rivals}
        entries = {who: (function, args) for who, function in functions.items()}
        if (reference := self.options.relative_to) not in (None, name):
            entries["reference"] = softfuse.fuse(PROGRAMS[reference].fn), workloads.inputs(reference, self.shape)
        return entries

    def cells(self, name: str, mode: str, works: dict[str, measure.Work]) -> list[str]:
        options, device = self.options, self.shape.device
        ready, marks = self.warm_up(name, mode, works)
        timed = {who: work for who, work in ready.items() if who in ("softfuse", "reference", *options.rivals)}
        laps = measure.race(timed, device, options.rounds)

        def cell(who: str, value: Callable[[str], float]) -> str:
            text = figure(value(who)) if who in ready else "cannot" if who in works else "-"
            return f"{text} {marks[who]}" if who in marks else text

        cells = [cell(who, lambda who: statistics.median(laps[who]) * 1e3) for who in ("softfuse", *options.rivals)]
        if "softfuse" not in ready:
            self.succeeded = False
            return cells
        if ratios := [(measure.paired_ratio(laps[r], laps["softfuse"]), r) for r in options.rivals if r in laps]:
            self.points += [plots.Point(name, mode, self.shape, rival, ratio) for ratio, rival in ratios]
            ratio, best = min(ratios)
            self.ratios.setdefault(mode, []).append(ratio)
            cells += [best, f"{ratio:.2f}x"]
        elif options.rivals:
            cells += ["-", "-"]
        if options.relative_to:
            reference = "reference" if "reference" in works else "softfuse"
            cells += [cell(reference, lambda who: measure.paired_ratio(laps["softfuse"], laps[who]))]
        if options.memory:
            for who in ("softfuse", *options.rivals):
                cells += [cell(who, lambda who: measure.peak_bytes(ready[who], device) / 2**20)]
        return cells

    def warm_up(
        self, name: str, mode: str, works: dict[str, measure.Work]
    ) -> tuple[dict[str, measure.Work], dict[str, str]]:
        """Compiles everyone. Returns those that can run, and footnotes for those that cannot or that fell back."""
        ready, marks = {}, {}
        for who, work in works.items():
            if (name, who, mode, self.shape.device) in TOO_SLOW:
                marks[who] = self.table.note(f"{who}: not tried, since one step takes seconds to minutes")
                continue
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", softfuse.FallbackWarning)
                    work()
            except Exception as error:
                marks[who] = self.table.note(f"{who}: {summary(error)}")
                continue
            ready[who] = work
            if fallbacks := [w.message for w in caught if issubclass(w.category, softfuse.FallbackWarning)]:
                marks[who] = self.table.note(f"{who}: {summary(fallbacks[0])}")
        return ready, marks


def fill_caches(options: argparse.Namespace, shape: Shape, name: str) -> None:
    """Runs beside others, so it must keep no choice that was made by timing."""
    options.rivals = [who for who in options.rivals if who != "tuned"]
    torch._inductor.config.autotune_local_cache, torch._inductor.config.compile_threads = False, 1
    torch.compiler.reset()
    with contextlib.redirect_stdout(None), measure.bounded_memory(shape.device):
        contest = Contest(shape, options)
        for mode, works in contest.works(name, contest.entries(name)):
            contest.warm_up(name, mode, works)


def compile_in_parallel(options: argparse.Namespace, shapes: Sequence[Shape]) -> None:
    """Whatever fails here fails again in the race, which reports it."""
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for shape, name in itertools.product(shapes, options.names):
            pool.submit(fill_caches, options, shape, name)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def defaults(option: str) -> str:
        return f"default: {DEFAULTS['cpu'][option]} on a CPU, {DEFAULTS['cuda'][option]} on a GPU"

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", default=["plain", "causal", "softcap"], help=f"programs, or groups: {', '.join(GROUPS)}")
    add("--device", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16", "float64"], help=defaults("dtype"))
    add("--rivals", nargs="*", choices=(*RIVALS, "tuned"), help="default: all but softfuse with tune=True")
    for size in ("length", "dim"):
        add(f"--{size}", nargs="+", type=positive, help=f"one table for each; {defaults(size)}")
    add("--heads", type=positive, help=defaults("heads"))
    batch = parser.add_mutually_exclusive_group()
    batch.add_argument("--batch", type=positive, help=defaults("batch"))
    batch.add_argument("--tokens", type=positive, help="a batch of this many tokens at each length, or of one sequence")
    add("--modes", nargs="+", choices=workloads.MODES, default=list(workloads.MODES), help="decode is always forward")
    add("--rounds", type=positive, default=7, help="default: 7")
    add("--jobs", type=positive, default=1, help="compile in this many processes first; races still run one at a time")
    add("--memory", action="store_true", help="add everyone's peak memory")
    add("--relative-to", metavar="NAME", help="add softfuse's time as a share of its time on this program")
    add("--plot", type=Path, metavar="FILE.svg", help="draw the speed-up over each rival against the length")
    add("--first-call", action="store_true", help="instead of a race, time the first call, with and without a cache")
    parser.set_defaults(**DEFAULTS[parser.parse_args(argv).device])
    options = parser.parse_args(argv)

    known = f"The programs are: {', '.join(PROGRAMS)}."
    if unknown := [name for name in options.names if name not in PROGRAMS and name not in GROUPS]:
        parser.error(f"no program or group is named {', '.join(unknown)}. {known} The groups are: {', '.join(GROUPS)}.")
    if options.relative_to not in (None, *PROGRAMS):
        parser.error(f"--relative-to: no program is named {options.relative_to}. {known}")
    if options.first_call and (options.memory or options.relative_to or options.jobs > 1):
        parser.error("--first-call runs no race, so it takes none of --memory, --relative-to and --jobs")
    if options.plot and (options.first_call or not options.rivals):
        parser.error("--plot draws a race, so it needs rivals and does not take --first-call")
    if options.plot and (options.plot.suffix not in (".svg", ".png", ".pdf") or not options.plot.parent.is_dir()):
        parser.error(f"--plot: {options.plot} is not an .svg, .png or .pdf file in a folder that exists")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib. Install it with `pip install matplotlib`")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no CUDA device")
    chosen = (name for given in options.names for name, program in PROGRAMS.items() if given in (name, program.group))
    options.names = list(dict.fromkeys(chosen))
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options, succeeded, points, shapes = parse(argv), True, [], []
    for length, dim in itertools.product(options.length, options.dim):
        batch = max(1, options.tokens // length) if options.tokens else options.batch
        shapes.append(Shape(batch, options.heads, length, dim, getattr(torch, options.dtype), options.device))
    if options.jobs > 1:
        compile_in_parallel(options, shapes)
    for shape in shapes:
        if options.first_call:
            succeeded &= first_call.report(options.names, shape)
        else:
            with measure.bounded_memory(options.device):
                succeeded &= (contest := Contest(shape, options)).run(options.names)
            points += contest.points
            if options.plot and points:  # after each table, since a run may be cut short
                plots.draw(points, options.tokens, options.plot)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
