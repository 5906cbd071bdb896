"""Run by test_triton.py, in a process of its own: Triton decides at import whether it interprets or compiles."""

import itertools
import math
import operator
import os
import re
from unittest import mock

import pytest
import torch
from backends import running_on, triton_compiler, triton_interpreter
from coupled_cases import CASES, shaw, transformer_xl
from edge_cases import EDGES
from oracle import assert_agrees, leaves, qkv, regions_of, step
from programs import PROGRAMS, Shape, causal
from table_cases import assert_exact, looked_up
from test_ties import MAXIMA, maxima_inputs

import softfuse
from softfuse.plan.gpu_tiles import tilings
from softfuse.plan.pooling import can_pool
from softfuse.plan.target import HOPPER
from softfuse.runtime import batches, chunks, gpu
from softfuse.runtime.spills import MOST_BYTES, spills_of
from softfuse.runtime.summaries import summariser

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the interpreter")
compiled = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="needs the compiler")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# One of each kind, since Triton is slow to interpret and to compile. `make test-gpu` runs every program.
CORE = ["causal", "softcap", "grouped_query", "wide_keys", "with_statistics", "linear_cross_entropy"]
MASKS = ["documents", "relative_bias", "additive_padding"]
OTHERS = ["key_importance", "evoformer", "nearest_neighbour", "relative_keys", "sinks", "gaussian", "stick_breaking"]
# The sweeps that spill in a loop, by number, and in how many instructions. A tile of half the width would cost more.
SPILLS = {("linear_cross_entropy", 90): {1: 2}, ("relative_bias", 90): {2: 6}}
TOO_MANY_BLOCKS = {"batch_past_a_grid_limit", "every_axis_the_same_size"}


@interpreted
@pytest.mark.parametrize("name", CORE + MASKS + OTHERS)
@pytest.mark.thinned(3)
def test_interpreted(name):
    with running_on(triton_interpreter(90)):
        assert_agrees(PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, 4 if name == "grouped_query" else 2, 140, 16)))


@interpreted
@pytest.mark.parametrize("name", ["alibi", "wide_keys", "additive_padding"])
@pytest.mark.thinned(2)
def test_interpreted_in_float16_without_tma(name):
    with running_on(triton_interpreter(80)):
        assert_agrees(PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, 2, 140, 24, torch.float16)))


@interpreted
@pytest.mark.parametrize("name", sorted(set(EDGES) - TOO_MANY_BLOCKS - {"groups_that_do_not_divide"}))
@pytest.mark.thinned(4)
def test_interpreted_edge_cases(name):
    function, args = EDGES[name]()
    if name == "groups_of_seven_for_one_query":  # each block of each head takes the interpreter a while
        args = [x[:1, :, :70] for x in args]
    with running_on(triton_interpreter(90)):
        assert_agrees(function, args)


@interpreted
def test_interpreted_running_sums_that_tie():
    with running_on(triton_interpreter(90)):
        assert_agrees(MAXIMA["running sum from the end"], maxima_inputs(70))


@interpreted
@pytest.mark.parametrize("function", [transformer_xl, shaw])
@pytest.mark.thinned(2)
def test_interpreted_bands(function):
    with running_on(triton_interpreter(90)):
        assert_agrees(function, [x[:1, :1] if x.ndim == 4 else x[:1] if x.ndim == 3 else x for x in CASES[function]()])


@interpreted
@pytest.mark.parametrize("name", ["grid", "for_each_query"])
@pytest.mark.thinned(2)
def test_interpreted_tables(name):
    function, args = looked_up(name, 140, 70, dtype=torch.float16)
    with running_on(triton_interpreter(90)):
        assert_exact(function, args, softfuse.fuse(function, strict=True))


@interpreted
def test_interpreted_stored_mixings(monkeypatch):
    monkeypatch.setitem(batches._FEWEST_ROWS, "cpu", 1)
    with running_on(triton_interpreter(90)):
        assert_agrees(PROGRAMS["talking_heads"].fn, PROGRAMS["talking_heads"].inputs(Shape(1, 9, 70, 16)))


@interpreted
def test_interpreted_with_features_wider_than_a_tile():
    with running_on(triton_interpreter(90)):
        assert_agrees(causal, qkv(1, 70, 300))
        assert_agrees(PROGRAMS["relative_bias"].fn, PROGRAMS["relative_bias"].inputs(Shape(1, 1, 140, 128)))


@interpreted
@pytest.mark.parametrize(("name", "rows"), [("alibi", 70), ("paged_decode", 270)])
def test_interpreted_with_features_in_two_pieces(name, rows):
    function, args = PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, 4, rows, 72))
    with running_on(triton_interpreter(90)):
        if PROGRAMS[name].group == "decode":
            torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args))
        else:
            assert_agrees(function, args)


def with_masked_features(q, k, v, hidden):
    terms = (q @ k.mT).softmax(-1)[..., None] * v[..., None, :, :]
    return (terms * ~hidden[..., None, :].expand_as(terms)).sum(-2)


@interpreted
def test_interpreted_boolean_matrix_that_tma_loads():
    with running_on(triton_interpreter(90)):
        assert_agrees(with_masked_features, (*qkv(1, 2, 40, 16), torch.rand(1, 2, 40, 16) < 0.3))


@interpreted
def test_interpreted_negation_gives_a_negative_zero():
    with running_on(triton_interpreter(90)):
        assert_agrees(lambda q, k, v: (1 / -(q @ k.mT).abs().floor()).exp().sum(-1), qkv(1, 40, 16))


def with_a_negative_zero(q, k, v):
    later = torch.arange(k.shape[-2]) > torch.arange(q.shape[-2])[:, None]
    return (q @ k.mT + (1 / torch.where(later, -0.0, 0.0)).clamp(-1, 1)).softmax(-1) @ v


@interpreted
def test_interpreted_negative_zero_literal():
    with running_on(triton_interpreter(90)):
        assert_agrees(with_a_negative_zero, qkv(1, 40, 16))


@interpreted
@pytest.mark.parametrize("op", [operator.floordiv, operator.mod])
def test_interpreted_division_of_either_sign(op):
    ends = [-(2**63), 1 - 2**63, 2**63 - 1]
    dividends, divisors = torch.tensor([*range(-20, 21), *ends]), torch.tensor([-7, -3, -2, 1, 2, 3, 6, *ends])

    def function(q, k, a, b, expected):
        return torch.where(op(a[:, None], b) == expected, q @ k.mT, math.nan).sum(-1)

    args = torch.randn(2, 44, 8), torch.randn(2, 10, 8), dividends, divisors, op(dividends[:, None], divisors)
    with running_on(triton_interpreter(90)):
        assert regions_of(function, *args)
        assert_agrees(function, args)


@compiled
def test_compiled_division_of_negative_positions():
    """Triton shares one quotient among aligned rows, which is wrong below 0 (triton-lang/triton#7749)."""

    def divisions(prefix):
        def function(q, k, v):
            block = (torch.arange(256) - prefix) // 48
            return (q @ k.mT).masked_fill(block[:, None] < block, -math.inf).softmax(-1) @ v

        with running_on(triton_compiler(90, binaries := [])):
            softfuse.fuse(function, strict=True)(*qkv(140, 256, 16, dtype=torch.float16))
        found = re.findall(r"[su]div (?:<(\d+) x )?i32>? [^,]*, (?:splat \(i32 )?48", binaries[0][2].asm["llir"])
        return sum(int(lanes or 1) for lanes in found)

    assert divisions(48) == divisions(49) > 0


@interpreted
@pytest.mark.parametrize("name", ["decode", "paged_decode"])
def test_interpreted_with_split_keys(name):
    function, args = PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, 4, 270, 24))
    with running_on(triton_interpreter(90)):
        torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args))
        (variant,) = regions_of(function, *args)
    assert all(half.backend.chosen for runner in variant.forward.sweeps.values() for half in runner.halves)


@interpreted
def test_interpreted_with_a_block_for_each_tile_of_a_shared_bias():
    function, args = PROGRAMS["evoformer"].fn, PROGRAMS["evoformer"].inputs(Shape(2, 2, 140, 16, torch.float16))
    with running_on(triton_interpreter(90)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        (runner,) = (x for sweep, x in variant.backward().executable.sweeps.items() if sweep.written)
    assert all(half.backend.chosen for half in runner.halves) and not runner.backend.chosen


def ranked(q, k, v):
    s = (q @ k.mT).tanh().masked_fill(torch.ones(150, 150).bool().triu(1), -math.inf)
    return s.masked_fill(s < s.topk(3).values[..., -1:], -math.inf).softmax(-1) @ v


@interpreted
def test_interpreted_feed(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK", 150 * 100)
    with running_on(triton_interpreter(90)), pytest.warns(softfuse.FallbackWarning) as caught:
        assert_agrees(ranked, qkv(2, 150, 16), softfuse.fuse(ranked))
    assert all("whole row" in str(x.message) for x in caught if x.category is softfuse.FallbackWarning)


def every_kind_of_mask(q, k, v, bias, visible, document, keep):
    s = (q @ k.mT + bias).masked_fill(~visible | (document[:, None] != document), -math.inf)
    return s.masked_fill(~keep, -1e4).softmax(-1) @ v


@interpreted
def test_interpreted_summaries_are_those_of_pytorch():
    q, k, v = qkv(2, 150, 24, dtype=torch.float16)
    bias, visible, keep = torch.randn(150, 150).half(), torch.ones(150, 150).bool().tril(), torch.arange(150) < 140
    k[1, 149, 23], bias[3, 70], bias[149, 149] = math.inf, math.nan, -math.inf
    by_kernels, kinds = gpu.summariser_by_kernels, set()

    def checked(kernel, symbols, device, prepare):
        def summarised(buffers):
            got = by_kernels(kernel, symbols, device, prepare)(buffers)
            wanted = summariser(kernel.summaries, kernel.blocks, symbols, device)(buffers)
            for x in kernel.summaries:
                torch.testing.assert_close(got[x.buffer], wanted[x.buffer], equal_nan=True)
                kinds.add((x.buffer.dtype, x.value.is_large, bool(x.norm_along), can_pool(x)))
            return got

        return summarised

    with running_on(triton_interpreter(90)), mock.patch.object(gpu, "summariser_by_kernels", checked):
        softfuse.fuse(every_kind_of_mask, strict=True)(q, k, v, bias, visible, torch.arange(150) // 40 - 2, keep)
    vectors = {(torch.int64, False, False), (torch.bool, False, False), (torch.float32, False, True)}
    assert kinds == {(*x, True) for x in (*vectors, (torch.bool, True, False), (torch.float32, True, False))}


@interpreted
def test_interpreted_as_planned_for_hopper():
    """With atomics for one product, and kernels for the small steps."""
    function, args = PROGRAMS["grouped_query"].fn, PROGRAMS["grouped_query"].inputs(Shape(1, 4, 70, 24, torch.float16))
    with running_on(triton_interpreter(90, HOPPER)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        assert [len(x.products) for x in variant.backward().executable.steps] == [0, 5, 0]


@compiled
@pytest.mark.parametrize("name", ["decode", "paged_decode"])
@pytest.mark.thinned(2)
def test_decoding_compiles_for_sm_90(name):
    binaries = []
    with running_on(triton_compiler(90, binaries)):
        softfuse.fuse(PROGRAMS[name].fn, strict=True)(*PROGRAMS[name].inputs(Shape(2, 16, 512, 128, torch.bfloat16)))
    assert [(bool(sweep.split), spills_of(binary).in_loop) for sweep, _, binary in binaries] == [(True, 0), (False, 0)]
    assert "cp.async" in binaries[0][2].asm["ptx"]


@compiled
def test_compiles_for_sm_80_with_vector_loads_of_rows_that_are_no_multiple_of_16():
    binaries = []
    with running_on(triton_compiler(80, binaries)):
        softfuse.fuse(PROGRAMS["plain"].fn, strict=True)(*qkv(2, 129, 40, dtype=torch.bfloat16))
    ((_, _, binary),) = binaries
    assert "cp.async" in binary.asm["ptx"] and not re.search(r"(ld|st)\.global\S*\.b16", binary.asm["ptx"])


@compiled
def test_compiles_for_sm_90_without_overwriting_a_running_product():
    """Weights that wait for no scores would be made anew while the product of the tile before still reads them."""
    binaries, (x, y, v) = [], (torch.randn(size).bfloat16() for size in ((200, 1), (200,), (200, 64)))
    with running_on(triton_compiler(90, binaries)):
        softfuse.fuse(lambda x, y, v: (x - y).sigmoid() @ v, strict=True)(x, y, v)
    ((_, _, binary),) = binaries
    assert set(re.findall(r"wgmma.wait_group\S* (\d)", binary.asm["ptx"])) == {"0"}


@compiled
@pytest.mark.parametrize("sees_layouts", [True, False])
@pytest.mark.thinned(2)
def test_compiles_for_sm_90_a_tile_that_fits_each_layout(sees_layouts):
    """Keys that TMA loads take more shared memory than keys that are misaligned."""
    launched = []

    class Noting(triton_compiler(90, [])):
        prepare = gpu.TritonBackend.prepare

        def layouts(self, buffers):
            return super().layouts(buffers) if sees_layouts else ()

        def launcher(self, built, binary, buffers):
            launched.append((built.kernel.blocks[self.sweep.columns], binary.metadata.shared))
            return lambda buffers: None

    (q, k, v), bias = qkv(2, 2, 256, 128, dtype=torch.bfloat16), torch.randn(256, 256).bfloat16()
    flat = torch.randn(k.numel() + 2).bfloat16()
    with running_on(Noting):
        fused = softfuse.fuse(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, strict=True)
        for start in (1, 0, 2):
            fused(q, flat[start:][: k.numel()].view(k.shape), v, bias)
    columns, shared = zip(*launched, strict=True)
    assert columns == (128, 64, 128 if sees_layouts else 64) and max(shared) <= Noting.card.shared_bytes


def capped_with_a_bias(q, k, v, times):
    """One constant serves two dtypes."""
    waves = ((times[:, None] - times).double() * 48**-0.5).cos().float()
    return (30 * ((waves + q @ k.mT) * 48**-0.5).tanh()).softmax(-1) @ v


@interpreted
def test_interpreted_chain():
    with running_on(triton_interpreter(90)):
        assert_agrees(capped_with_a_bias, (*qkv(1, 70, 16), torch.randint(10**9, [70])))


@compiled
def test_compiles_for_sm_90_a_chain_that_adds_to_a_product():
    with running_on(triton_compiler(90, binaries := [])):
        fused = softfuse.fuse(lambda q, k, v, bias: (q @ k.mT + bias).erf() @ v, strict=True)
        fused(*qkv(2, 70, 16, dtype=torch.float16), torch.randn(70).half())
    assert "map_elementwise" in binaries[0][2].src.fn.src


@compiled
def test_compiles_for_sm_90_with_a_mask_in_float64():
    def function(q, k, v, keep):
        return (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v

    binaries = []
    with running_on(triton_compiler(90, binaries)):
        softfuse.fuse(function, strict=True)(*qkv(2, 70, 16, dtype=torch.float64), torch.arange(70) < 50)
    assert "f64.f64.f64.f64" in binaries[0][2].asm["ptx"]


@compiled
def test_compiles_for_sm_90_so_that_float32_scores_tie():
    """A score that one sweep rounds otherwise loses its gradient: in TF32 passes, or if its sum starts at the bias."""
    binaries, args = [], (*leaves(qkv(2, 70, 16)[:2]), torch.randn(70))
    with running_on(triton_compiler(90, binaries)):
        step(softfuse.fuse(lambda q, k, bias: (q @ k.mT + bias).amax(-1), strict=True), args)
    assert len(binaries) == 4
    for sweep, _, binary in binaries:
        assert ("tf32" in binary.asm["ptx"]) == any(x.depth.long for x in sweep.products)
        assert 'input_precision="ieee"' in binary.src.fn.src
        starts = re.findall(r"tt\.dot \S+ \S+ (%\w+) :", binary.asm["ttir"])  # the others name their precision
        assert starts and all(f"{x} = arith.constant" in binary.asm["ttir"] for x in starts)


@compiled
@pytest.mark.parametrize(("dim", "dtype", "blocks"), [(192, torch.bfloat16, 192), (128, torch.float32, 64)], ids=str)
@pytest.mark.thorough
def test_compiles_for_sm_90_to_tall_tiles_where_registers_are_short(dim, dtype, blocks):
    """A tiny tile with narrow features spills nothing, and takes tens of times the instructions."""
    binaries = []
    with running_on(triton_compiler(90, binaries)):
        step(softfuse.fuse(PROGRAMS["plain"].fn, strict=True), leaves(qkv(2, 2, 64, dim, dtype=dtype)))
    for sweep, tiling, _ in binaries:
        assert [tiling.blocks[x] for x in (sweep.rows, *sweep.features)] == [128, blocks, blocks]
        assert tiling.blocks[sweep.columns] >= 32


@compiled
@pytest.mark.thorough
def test_compiles_for_sm_90_a_band_at_the_first_try():
    """A tall tile takes minutes to compile, only to spill."""
    binaries = []
    with running_on(triton_compiler(90, binaries)):
        softfuse.fuse(transformer_xl, strict=True)(*(x.bfloat16() for x in CASES[transformer_xl]()))
    ((sweep, tiling, binary),) = binaries
    assert tiling == tilings(sweep, dict.fromkeys(sweep.features, 16), 2)[0] and not spills_of(binary).bytes


@compiled
@pytest.mark.parametrize(("name", "capability"), [("softcap", 80), *itertools.product(CORE + MASKS[:2], [90])])
@pytest.mark.thinned(4)
def test_compiles_to_large_tiles(name, capability):
    binaries = []
    with running_on(triton_compiler(capability, binaries)):
        args = PROGRAMS[name].inputs(Shape(2, 4, 64, 64 if name != "linear_cross_entropy" else 32, torch.bfloat16))
        step(softfuse.fuse(PROGRAMS[name].fn, strict=True), leaves(args))
    assert len(binaries) >= 3
    for at, (sweep, tiling, binary) in enumerate(binaries):
        spills = spills_of(binary)
        assert spills.bytes <= MOST_BYTES and spills.in_loop <= SPILLS.get((name, capability), {}).get(at, 0)
        assert ("tanh.approx" in binary.asm["ptx"]) == (name == "softcap")
        if sweep.products:
            assert tiling.blocks[sweep.rows] == 128 and tiling.blocks[sweep.columns] >= 64
            assert ("wgmma" if capability == 90 else "mma.sync") in binary.asm["ptx"]
            assert ("cp.async.bulk.tensor" in binary.asm["ptx"]) == (capability == 90)
