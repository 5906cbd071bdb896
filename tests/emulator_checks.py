"""Values of the compiled GPU kernels, in tests/ptx_emulator, and so in a process that has no card.

test_triton.py runs those called `emulated`, and `make emulate` runs all, which takes hours.
"""

import math
import re
import zlib

import coupled_cases
import hopper_cases
import pytest
import table_cases
import test_bins
import test_indexing
import test_lookups
import test_pairwise
import test_pooling
import test_spellings
import test_ties
import torch
from backends import FewBlocks, in_slices, running_on
from cuda_stand_in import A100, H100, CannotStandIn
from edge_cases import EDGES
from oracle import assert_agrees, leaves, qkv, step
from programs import positions
from ptx_emulator import KernelFault, emulating, launching, parsing
from test_programs import ADD_TO_SHARED_SUMS, FUSED, case

import softfuse
from softfuse.runtime import gpu, hardware, hopper

WAYS = {
    "gluon": (FewBlocks, H100),
    "sm_90": (gpu.TritonBackend, H100),
    "sm_80": (gpu.TritonBackend, A100),
}
PORTABLE = ["sm_90", "sm_80"]
NO_KERNEL = {"every_axis_the_same_size", "groups_that_do_not_divide", "one_key", "no_queries"}
TOO_SLOW = {"batch_past_a_grid_limit"}
ON_SCORES = test_spellings.ON_SCORES | test_spellings.COUPLED


@pytest.fixture(autouse=True)
def needs_the_stand_in():
    if hardware.triton_release() not in hardware.TRITONS:
        pytest.skip("the stand-in is not made for this Triton")
    try:
        with emulating():
            pass
    except CannotStandIn as cause:
        pytest.skip(str(cause))


@pytest.fixture
def agrees(request):
    """Holds a function against the oracle, and gives the PTX of its launches. Half of the tests run warps backwards."""

    def check(way, function, args, **options):
        (backend, card), is_reversed = WAYS[way], zlib.crc32(request.node.name.encode()) % 2
        with running_on(backend), emulating(card, is_reversed) as files:
            assert_agrees(function, args, softfuse.fuse(function, strict=True, **options))
        assert files
        return [x.read_text() for x in files]

    return check


def test_emulated_training_step(agrees):
    """With kernels that `test_machine_code` has left in Triton's cache."""
    assert ["wgmma" in x for x in agrees("gluon", *hopper_cases.CASES["causal_128"]())].count(True) == 2


def test_emulated_rescaling_of_single_rows(agrees):
    agrees("gluon", *hopper_cases.late_peaks())


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (r"\bbar\.sync[^;]*;", "", "races with"),
        (r"fence\.proxy[^;]*;", "", "needs a fence"),
        (r"(wgmma\.wait_group\S*) 0", r"\1 1", "running wgmma"),
        (r"mbarrier\.try_wait[^;]*;", "mov.pred complete, 1;", "races with|expects nobody"),
        (r"(expect_tx[^;]*, )\d+;", r"\g<1>65552;", "waits for ever"),
        (r"@%p\d+ (st\.global)", r"\1", "st.global.* outside the tensors"),
        (r"(st\.global[^;]*) \+ 0 \]", r"\1 + 2 ]", "misaligned"),
        (r"ex2\.approx", "ex2.roughly", "is unknown"),
    ],
    ids=["barrier", "fence", "product", "load", "bytes", "mask", "alignment", "opcode"],
)
@pytest.mark.thinned(3)
def test_emulated_damage_is_noticed(pattern, replacement, words, monkeypatch):
    function, args = hopper_cases.CASES["causal_128"]()
    monkeypatch.setattr(launching, "loaded", launching.loaded.__wrapped__)
    monkeypatch.setattr(launching, "Kernel", lambda ptx: parsing.Kernel(re.sub(pattern, replacement, ptx)))
    with pytest.raises(KernelFault, match=words), running_on(hopper.HopperBackend), emulating():
        step(softfuse.fuse(function, strict=True), leaves(args))


def test_emulated_division_of_negative_positions(agrees):
    """Triton shares one quotient among aligned positions, which is wrong below 0."""

    def function(q, k, v):
        block = (torch.arange(256) - 48) // 48
        return (q @ k.mT).masked_fill(block[:, None] < block, -math.inf).softmax(-1) @ v

    agrees("sm_80", function, qkv(2, 256, 16, dtype=torch.bfloat16))


def test_emulated_negation_of_booleans_that_tma_loads(agrees):
    def function(q, k, v, hidden):
        terms = (q @ k.mT).softmax(-1)[..., None] * v[..., None, :, :]
        return (terms * ~hidden[..., None, :].expand_as(terms)).sum(-2).detach()

    (ptx,) = agrees("sm_90", function, (*qkv(1, 2, 40, 16, dtype=torch.bfloat16), torch.rand(1, 2, 40, 16) < 0.3))
    assert ptx.count(".b8 kernel_param") == 4  # descriptors


@pytest.mark.parametrize("name", hopper_cases.CASES)
def test_pipelines(agrees, name):
    assert sum("setmaxnreg" in x for x in agrees("gluon", *hopper_cases.CASES[name]())) >= 2


@pytest.mark.parametrize("name", hopper_cases.SLICED)
def test_pipelines_in_slices(agrees, name):
    with in_slices():
        assert sum("setmaxnreg" in x for x in agrees("gluon", *hopper_cases.CASES[name]())) >= 2


@pytest.mark.parametrize("name", hopper_cases.CASES)
def test_pipelines_without_atomics(agrees, name):
    if name in ("relative_bias", "learned_offsets", "split_queries") or name.startswith("table_"):
        pytest.skip("PyTorch then adds up the table's gradient")
    assert sum("setmaxnreg" in x for x in agrees("gluon", *hopper_cases.CASES[name](), deterministic=True)) >= 2


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_programs(agrees, name, way, dtype):
    agrees(way, *case(name, length=333, dim=64, dtype=getattr(torch, dtype)))


@pytest.mark.parametrize("name", ADD_TO_SHARED_SUMS)
@pytest.mark.parametrize("way", PORTABLE)
def test_wide_heads(agrees, name, way):
    agrees(way, *case(name, length=333, dim=128))


@pytest.mark.parametrize(("first", "size", "row"), [(0, 40, 40), (4, 36, 48), (2, 72, 80), (1, 24, 32), (8, 20, 30)])
@pytest.mark.parametrize("way", WAYS)
def test_rows_of_any_alignment(agrees, way, first, size, row):
    def function(*tensors):
        q, k, v = (x.as_strided((2, 141, size), x.stride(), first) for x in tensors)
        return (q @ k.mT / 8).softmax(-1) @ v

    agrees(way, function, qkv(2, 141, row, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", [x for x in EDGES if x not in NO_KERNEL | TOO_SLOW])
@pytest.mark.parametrize("way", PORTABLE)
def test_edges(agrees, name, way):
    agrees(way, *EDGES[name]())


@pytest.mark.parametrize("function", coupled_cases.CASES, ids=lambda x: x.__name__)
@pytest.mark.parametrize("way", PORTABLE)
def test_coupled(agrees, function, way):
    agrees(way, function, coupled_cases.CASES[function]())


@pytest.mark.parametrize("name", ON_SCORES)
@pytest.mark.parametrize(("way", "dtype"), [("sm_90", "float32"), ("sm_80", "bfloat16"), ("gluon", "bfloat16")])
def test_ops_on_scores(agrees, name, way, dtype):
    edit = ON_SCORES[name]
    agrees(way, lambda q, k, v: edit(q @ k.mT / 4) @ v, qkv(2, 3, 150, 16, dtype=getattr(torch, dtype)))


@pytest.mark.parametrize("name", [*test_indexing.READS, *test_indexing.WRITES])
@pytest.mark.parametrize("way", ["sm_80", "gluon"])
def test_indexing_by_integers(agrees, name, way):
    *matrices, labels = test_indexing.given()
    agrees(way, test_indexing.program(name), (*(x.half() for x in matrices), labels))


def test_a_running_product_beside_scores_that_do_not_wait_for_it(agrees):
    def function(q, k, v):
        s = q @ k.mT
        return (s / s.amax(-2, keepdim=True)).to(v.dtype) @ v

    q, k, v = qkv(1, 200, 16)
    agrees("sm_90", function, (q, k, v.bfloat16()))


@pytest.mark.parametrize(("way", "dtype"), [("sm_90", "float64"), ("sm_80", "float32"), ("gluon", "bfloat16")])
def test_a_nan_is_the_maximum_and_an_empty_row_has_its_first(agrees, way, dtype):
    def function(q, k):
        i, j = positions(s := q @ k.mT)
        return s.detach().masked_fill((j > i) | (j < 130), -math.inf).max(-1)

    q, k = (torch.randint(-2, 3, (2, 300, 16)).to(getattr(torch, dtype)) for _ in range(2))
    k[1, 277, 3] = math.nan
    agrees(way, function, (q, k))


@pytest.mark.parametrize("name", test_ties.MAXIMA)
@pytest.mark.parametrize(("way", "dtype"), [("sm_90", "float32"), ("sm_80", "bfloat16"), ("gluon", "bfloat16")])
def test_ties_of_sums(agrees, name, way, dtype):
    agrees(way, test_ties.MAXIMA[name], test_ties.maxima_inputs(dim=64, dtype=getattr(torch, dtype)))


@pytest.mark.parametrize(("scores", "copy"), test_ties.FUSED_COPIES)
@pytest.mark.parametrize(("way", "dtype"), [("sm_90", "float32"), ("sm_80", "bfloat16"), ("gluon", "bfloat16")])
def test_moved_copies(agrees, scores, copy, way, dtype):
    agrees(way, test_ties.compared(scores, test_ties.COPIES[copy]), qkv(2, 150, 16, dtype=getattr(torch, dtype)))


@pytest.mark.parametrize(("way", "dtype"), [("sm_90", "float32"), ("sm_80", "float16"), ("gluon", "bfloat16")])
def test_stored_mixings(agrees, way, dtype):
    agrees(way, *case("talking_heads", batch=1, heads=9, length=150, dim=64, dtype=getattr(torch, dtype)))


@pytest.mark.parametrize("name", test_spellings.PAIRWISE)
def test_distances(agrees, name):
    function, width = test_spellings.PAIRWISE[name]
    agrees("sm_90", function, (torch.randn(2, 90, width), torch.randn(2, 70, width)))


@pytest.mark.parametrize("name", test_pairwise.LOSSES)
def test_losses(agrees, name):
    function = test_pairwise.of_hidden(test_pairwise.LOSSES[name])
    agrees("sm_90", function, test_pairwise.vocabulary(32, 300, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", test_lookups.PROVED)
@pytest.mark.parametrize("way", ["sm_90", "gluon"])
def test_subscripts(agrees, name, way):
    agrees(way, test_lookups.biased(test_lookups.PROVED[name]), [x.bfloat16() for x in test_lookups.arguments(48)])


@pytest.mark.parametrize("name", ["upcast_scores", "all_upcast"])
@pytest.mark.parametrize("way", PORTABLE)
def test_upcasts(agrees, name, way):
    assert not any("tf32" in x for x in agrees(way, *hopper_cases.CASES[name]()))


@pytest.mark.parametrize("name", table_cases.LOOKUPS)
@pytest.mark.parametrize("way", WAYS)
def test_tables(name, way):
    (backend, card), (function, args) = WAYS[way], table_cases.looked_up(name)
    with running_on(backend), emulating(card):
        table_cases.assert_exact(function, args, softfuse.fuse(function, strict=True))


@pytest.mark.parametrize("name", test_bins.SUMS)
@pytest.mark.parametrize("way", ["sm_80", "gluon"])
def test_sums_into_bins(agrees, name, way):
    agrees(way, test_bins.program(name), test_bins.given(dtype=torch.bfloat16))


@pytest.mark.parametrize("pool", test_pooling.POOLS)
def test_pooled_scores(agrees, pool):
    args = torch.randn(2, 70, 16).round(), torch.randn(2, 91, 16).round()
    agrees("sm_90", lambda q, k: test_pooling.POOLS[pool](q @ k.mT).div(8).sin().sum(-1), args)


@pytest.mark.parametrize("way", ["gluon", "sm_90"])
def test_a_bias_for_each_side_of_a_grid(agrees, way):
    agrees(way, test_pooling.with_a_bias_for_each_side, test_pooling.on_a_grid((18, 16), torch.bfloat16))
