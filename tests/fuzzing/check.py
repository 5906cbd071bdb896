"""Holds one random region against eager. Run `python -m fuzzing.check --help` in tests/ to do so for long."""

import argparse
import collections
import contextlib
import gc
import itertools
import random
import sys
import traceback
import warnings
from unittest import mock

import hypothesis
import torch
from backends import Chunks, FewBlocks, gluon_simulator, in_slices, running_on, tile_interpreter, triton_interpreter
from oracle import is_float, step

import softfuse
from fuzzing.programs import case_by, cases
from fuzzing.structures import structure_by
from softfuse import compat
from softfuse.frontend.call import RegionCall
from softfuse.frontend.capture import Captured
from softfuse.frontend.decompositions import DECOMPOSITIONS
from softfuse.frontend.regions import find_regions
from softfuse.frontend.splice import Splicer
from softfuse.plan import splitting
from softfuse.plan.target import CPU, GPU
from softfuse.runtime import executable, gpu, toolchain
from softfuse.runtime.cpu import CppBackend

FAMILIES = {"ops": case_by, "structures": structure_by}
BACKENDS = {
    "ir": lambda: Chunks,
    "tiles": lambda: tile_interpreter(CPU, 32),
    "gpu-tiles": lambda: tile_interpreter(GPU, 32),
    "cut-tiles": lambda: tile_interpreter(GPU, 32, widest=4, shares=3),
    "cpp": lambda: CppBackend,
    "triton": triton_interpreter,
    "gluon": gluon_simulator,
    "ptx-80": lambda: gpu.TritonBackend,
    "ptx-90": lambda: gpu.TritonBackend,
    "ptx-gluon": lambda: FewBlocks,
}


def without_dynamo(function, args):
    """Dynamo takes most of the time, and does not depend on what the region computes."""
    with torch.no_grad():
        trace = compat.make_fx(lambda *given: compat.tree_leaves(function(*given)), DECOMPOSITIONS, "fake")
        module = trace(*args)
    lowered, _ = find_regions(module.graph, (), (), None)
    return Splicer(Captured(module, [], [], True, True, []), lowered, _refuse).module()


def _refuse(message):
    if "failed to build" in message or "could not build" in message:
        raise AssertionError(message)


def _step(function, args, frozen, dtype=None):
    def leaf(n, x):
        return x.detach().to(dtype or x.dtype).requires_grad_(n not in frozen) if is_float(x) else x

    return step(function, list(itertools.starmap(leaf, enumerate(args))))


def _nudged(args, seed):
    """The same arguments, but for an error in their last bits."""
    generator = torch.Generator().manual_seed(seed)

    def nudged(x):
        return x.double() * (1 + 2 * torch.finfo(x.dtype).eps * torch.randn(x.shape, generator=generator).double())

    return [nudged(x) if is_float(x) else x for x in args]


def _disagreement(got, eager, exact, nearby, precision):
    """A random program may be ill-conditioned, so what rounding its inputs would change is allowed too."""
    scale = max(
        [float(x[x.isfinite()].abs().max()) for x in (*exact[0], *exact[1]) if x.isfinite().any() and is_float(x)] + [1]
    )
    for kind, *results in zip(("output", "gradient"), got, eager, exact, *nearby, strict=True):
        if kind == "gradient" and not all(x.isfinite().all() for x in (*eager[0], *eager[1], *exact[1])):
            return None  # the contract lets a NaN stay out of some of these
        for n, (mine, theirs, truth, *near) in enumerate(zip(*results, strict=True)):
            if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
                return f"{kind} {n}: shape or dtype"
            stable = torch.stack(
                [(x.isfinite() == truth.isfinite()) & (x.isnan() == truth.isnan()) for x in (theirs, *near)]
            ).all(0)
            if (~mine.isfinite() & truth.isfinite() & stable).any():
                return f"{kind} {n}: NaN or infinity where eager has none"
            finite = truth.isfinite() & stable & mine.isfinite()
            gaps = [(x.double() - truth.double())[finite] for x in (mine, theirs, *near)]
            errors = [float(x.norm()) for x in gaps]
            floor = max(100 * precision if precision < 1e-6 else precision, 1e-12)
            noise = floor * (float(truth.double()[finite].norm()) + min(scale, 1e4) * max(1, mine.numel()) ** 0.5)
            if errors[0] > 4 * max(errors[1:]) + (noise if is_float(mine) else 0):
                return f"{kind} {n}: error {errors[0]:.1e}, eager's {errors[1]:.1e}, noise {noise:.1e}"
            # The noise of many elements would hide a fault in one, such as a tie that a gradient misses.
            worst, *others = (float(x.abs().max()) if x.numel() else 0 for x in gaps)
            if precision < 1e-6 and is_float(mine) and worst > 8 * max(others) + 2 * floor * scale:
                return f"{kind} {n}: one element is {worst:.1e} out, eager's {others[0]:.1e}, scale {scale:.1e}"
    return None


def _for_a_pipeline(case):
    """Several tiles of matrices, some of them in two pieces. In a fifth of the cases it must copy them."""
    *batch, rows, columns, depth, width = case.sizes
    is_awkward = case.seed % 5 == 0
    widths = ({3: 96, 17: 136}.get(n, -(-n // 8) * 8) - is_awkward * (n % 7) for n in (depth, width))
    multiple = 8 if case.seed % 2 else 1  # so that TMA can load a bias
    padded = -(-3 * columns // multiple) * multiple
    sizes = (*batch, padded if rows == columns else 3 * rows, padded, *widths)  # one tensor may have both roles
    dtype = torch.float16 if case.dtype == torch.float16 else torch.bfloat16
    layouts = tuple(x if is_awkward or n >= 3 else "contiguous" for n, x in enumerate(case.layouts))
    return case._replace(sizes=sizes, dtype=dtype, layouts=layouts)


def check(case, backend):
    """Returns whether any region ran."""
    if backend == "triton" and case.dtype == torch.bfloat16:  # which its interpreter multiplies wrongly
        case = case._replace(dtype=torch.float16)
    if backend.endswith("gluon"):
        case = _for_a_pipeline(case)
    function, args, calls = case.function(), case.arguments(), RegionCall.calls
    try:
        eager = _step(function, args, case.frozen)
    except (RuntimeError, IndexError):
        return False
    # A mask of finfo.min must mean the same in the reference.
    with mock.patch.object(torch, "finfo", lambda dtype, info=torch.finfo(case.dtype): info):  # noqa: B008
        inputs = (args, _nudged(args, 0), _nudged(args, 1))
        exact, *nearby = (_step(function, x, case.frozen, torch.float64) for x in inputs)
    kind = BACKENDS[backend]()
    running = running_on(kind) if backend == "cpp" else _quickly_on(kind)
    slicing = in_slices() if case.seed % 3 == 0 else contextlib.nullcontext()
    with warnings.catch_warnings(), running, slicing, _card_for(backend, case):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*(failed to build|could not|gave up on /)")
        got = _step(softfuse.fuse(function) if backend == "cpp" else without_dynamo(function, args), args, case.frozen)
    fault = _disagreement(got, eager, exact, nearby, torch.finfo(case.dtype).eps)
    assert fault is None, fault
    return RegionCall.calls > calls


def _card_for(backend, case):
    if not backend.startswith("ptx"):
        return contextlib.nullcontext()
    from cuda_stand_in import A100, H100
    from ptx_emulator import emulating

    return emulating(A100 if backend == "ptx-80" else H100, is_reversed=case.seed % 4 > 1)


@contextlib.contextmanager
def _quickly_on(kind):
    """With runs so short that small programs are split too."""
    with (
        mock.patch.object(executable, "backend_for", lambda device: kind),
        mock.patch.multiple(splitting, _RUN=64, _SHORT_RUN=32),
    ):
        yield


def main():
    parser = argparse.ArgumentParser(description="Checks random regions against eager, and prints those that fail.")
    parser.add_argument("backends", nargs="+", choices=BACKENDS, help="taken in turn; triton needs TRITON_INTERPRET=1")
    parser.add_argument("--family", choices=FAMILIES, default="ops", help="what varies most among the programs")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true", help="search with Hypothesis, and shrink the first failure")
    options, counts = parser.parse_args(), collections.Counter()
    family = FAMILIES[options.family]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.freeze()
    toolchain.OPTIMISATION = "-Og" if options.seed % 2 else "-O2"
    if options.shrink:
        settings = hypothesis.settings(
            max_examples=options.programs, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        given = hypothesis.given(case=cases(family))
        test = given(lambda case: hypothesis.assume(check(case, options.backends[0])) and None)
        return hypothesis.seed(options.seed)(settings(test))()
    # Hypothesis spends most of a long run on near copies of earlier programs.
    pick = random.Random(options.seed).choice
    for backend in itertools.islice(itertools.cycle(options.backends), options.programs):
        case = family(pick)
        try:
            counts["fused" if check(case, backend) else "no region"] += 1
        except Exception as error:
            counts["failed"] += 1
            where = traceback.extract_tb(error.__traceback__)[-1]
            print(f"FAIL {backend} {where.name}:{where.lineno} {error!r:.300}{case}\n", flush=True)
        if counts.total() % 100 == 0 or counts.total() == options.programs:
            print(dict(counts), flush=True)
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
