"""The Gluon pipelines for Hopper: in the simulator, and on a card where there is one."""

import itertools
import json
import linecache
from unittest import mock

import hopper_record
import pytest
import torch
import torch.nn.functional as F
from backends import CARDS, Chunks, FewBlocks, gluon_simulator, in_slices, running_on, tile_interpreter
from hopper_cases import CASES, SLICED, given_mask, learned_offsets, program, viewed_as_grid
from oracle import assert_agrees, leaves, regions_of, step
from programs import PROGRAMS, Shape, positions
from table_cases import assert_exact

import softfuse
from softfuse.plan.hopper import ATOMIC, IN_TURN, OVERLAPPED, SKELETONS, Unfit
from softfuse.plan.target import HOPPER
from softfuse.runtime import chunks, gpu, hardware, hopper, tuning

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def simulated(function, args, choice=0, few_blocks=True, **options):
    """Each pipeline that ran, and its kernel with the trace."""
    launches = []
    with running_on(gluon_simulator(launches, choice, few_blocks)):
        assert_agrees(function, args, softfuse.fuse(function, strict=True, **options))
    return [(pipeline, kernel) for _, pipeline, kernel in launches]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thinned(4)
def test_values_and_synchronisation(name):
    assert len(simulated(*CASES[name]())) >= 2


@pytest.mark.parametrize("choice", [1, 2, 5])
@pytest.mark.parametrize("name", ["documents", "empty_rows"])
@pytest.mark.thinned(2)
def test_later_choices(name, choice):
    assert simulated(*CASES[name](), choice)


@pytest.mark.parametrize("name", SLICED)
@pytest.mark.thinned(2)
def test_work_on_slices(name):
    with in_slices():
        assert any(pipeline.slices > 1 for pipeline, _ in simulated(*CASES[name]()))


def test_an_empty_row_beside_a_slice_that_lies_past_the_end():
    def function(q, k):
        i, j = positions(s := q @ k.mT)
        return s.masked_fill((j > i) | (i < 9), -torch.inf).argmax(-1)

    args = [torch.randint(-2, 3, (length, 32)).bfloat16() for length in (140, 70)]
    with in_slices():
        assert [pipeline.slices for pipeline, _ in simulated(function, args)] == [8]


def test_a_tile_is_no_longer_than_the_line_of_a_grid():
    (forward, _), *_ = simulated(*viewed_as_grid(7, 20))
    assert sorted(forward.blocks.values()) == [32, 64, 64, 128]


def test_more_tiles_than_one_survey_holds():
    function, args = program("sliding_window", 32, length=1200, heads=1)()
    (forward, _), *_ = simulated(function, args, choice=5)
    assert 32 in forward.blocks.values()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("backend", "tune"),
    [(hopper.HopperBackend, False), (FewBlocks, False), (FewBlocks, True)],
    ids=["default", "persistent", "tuned"],
)
def test_on_a_card(name, backend, tune, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_HOPPER", "1")
    if cause := hardware.why_not_gluon(gpu.card_of(torch.device("cuda")).capability):
        pytest.skip(cause)
    function, args = CASES[name]()
    with running_on(backend):
        assert_agrees(function, args, softfuse.fuse(function, strict=True, tune=tune), "cuda")


def steps_of(trace):
    """Products, waits for them, exponentials of scores, and releases of a slot."""
    is_large = lambda x: x.kind == "transcendental" and len(x.detail[1]) == 2  # noqa: E731
    names = {"wgmma": "product", "transcendental": "exp", "mbarrier_arrive": "release"}
    return [names.get(x.kind, x.detail) for x in trace if x.kind.startswith(("wgmma", "mbarrier_arr")) or is_large(x)]


def tiles_of(kernel):
    """In each block. A consumer also waits for its task, for the end of that, and to hear of no other."""
    return [sum(x.kind == "mbarrier_wait" for x in consumer) - 3 for consumer, *_ in kernel.trace]


def test_products_run_during_the_elementwise_work():
    (first, forward), (second, backward) = simulated(*CASES["plain_128"]())
    assert (first.skeleton, second.skeleton) == (OVERLAPPED, ATOMIC)
    # A number is a wait that leaves so many products running.
    scores, sums = ["product", "product", 1, "exp", 0], ["product", "product", 1, 0]
    assert steps_of(forward.trace[0][0])[:10] == ["product", 0, "exp", "release", *scores, "release"]
    assert steps_of(backward.trace[0][0])[:21] == [*scores, "product", *sums, *scores, "product", "release", *sums]


def test_with_two_stages_the_keys_are_given_back_before_the_elementwise_work():
    (pipeline, forward), *_ = simulated(*program("documents", 128, length=384, heads=1)())
    assert pipeline.stages == 2
    first, second = ["product", 0, "release", "exp"], ["product", "product", 1, "release", "exp", 0]
    assert steps_of(forward.trace[0][0])[:12] == [*first, "release", *second, "release"]


@pytest.mark.parametrize(("name", "stages"), [("causal", 3), ("alibi", 2)])
def test_terms_that_pass_between_the_roles_are_counted_before_compiling(name, stages):
    function, args = program(name, 128)()
    with running_on(gluon_simulator()):
        assert f"in {stages} stages" in " ".join(str(softfuse.explain(function, *args)).split())


@pytest.mark.parametrize("compare", [torch.lt, torch.ge, torch.eq, torch.ne])
def test_columns_beside_bounds_at_both_ends_of_32_bits(compare):
    def function(q, k, v, bounds):
        s = q @ k.mT
        return (s.sigmoid() * compare(torch.arange(s.shape[-1]), bounds[:, None])) @ v

    bounds = torch.tensor([-(2**31), 2**31 - 1, -1, 0, 1, 127, 128, 129, 299, 300] * 14, dtype=torch.int32)
    assert simulated(function, [*(torch.randn(n, 32).bfloat16() for n in (140, 300, 300)), bounds])


def test_dead_tiles_are_not_loaded_and_the_longest_rows_come_first():
    (_, forward), (_, backward) = simulated(*program("causal", 128, length=384)(), few_blocks=False)
    assert tiles_of(forward) == [3, 3, 2, 2, 1, 1]
    assert tiles_of(backward) == [6, 6, 4, 4, 2, 2]


@pytest.mark.parametrize(("name", "tiles"), [("split_queries", [8, 8, 9, 9]), ("split_heads", [6, 6, 12, 12])])
def test_a_backward_pass_with_few_keys_is_shared_out_evenly(name, tiles):
    *_, (pipeline, backward) = simulated(*CASES[name](), few_blocks=False)
    assert pipeline.skeleton == ATOMIC
    assert sorted(tiles_of(backward)) == tiles


def test_with_many_tasks_each_multiprocessor_has_one_block():
    launches, (q, k, v) = [], Shape(1, 7, 40, 16, torch.bfloat16).qkv()

    class Small(gluon_simulator(launches, few_blocks=False)):
        card = CARDS[90]._replace(processors=3)

    with running_on(Small):
        for heads, blocks in ((6, 6), (7, 3), (7, 3)):
            assert_agrees(PROGRAMS["causal"].fn, [x[:, :heads] for x in (q, k, v)])
            assert [len(kernel.trace) for *_, kernel in launches[-2:]] == [blocks] * 2


@pytest.mark.parametrize("name", ["plain", "forgetting"])
def test_a_second_tasks_first_keys_are_loaded_before_its_rows_have_room(name):
    (_, forward), *_ = simulated(*program(name, 128, length=256, heads=1)())
    *_, producer = forward.trace[0]
    source = linecache.getlines(forward.function.__code__.co_filename)
    loaded = "".join(source[x.line - 1].partition("(")[2][0] for x in producer if x.kind == "tma_load")
    assert loaded == "qqkkvv" + ("kqqkvv" if name == "plain" else "kqqv")


UNBOUNDED_MASKS = {
    "by the scores": lambda s, ids: s < 0,
    "by a table": lambda s, ids: (ids[:4, None] > ids[:4])[ids[:, None], ids],
    "by bits": lambda s, ids: (ids[:, None] & ids) == 0,
}


@pytest.mark.parametrize("mask", UNBOUNDED_MASKS)
def test_a_finite_mask_under_which_no_tile_looks_dead(mask):
    def function(q, k, v, ids):
        s = (q @ k.mT).float()
        return s.masked_fill(UNBOUNDED_MASKS[mask](s, ids), -1e9).softmax(-1).to(v.dtype) @ v

    q, k, v = (torch.randn(1, 200, 32).mul(2).round().div(2).bfloat16() for _ in range(3))
    assert len(simulated(function, (q, k, v, torch.randint(1, 4, (200,))))) == 2


@pytest.mark.parametrize("waits_for_rows", [False, True])
def test_tiles_that_only_look_dead_are_run_in_a_second_pass(waits_for_rows, monkeypatch):
    """Products that make up for the bias of the first keys."""
    if waits_for_rows:
        monkeypatch.setattr("softfuse.tile.roles._in_first_pass", lambda statements, passes: statements)

    def function(q, k, v, bias):
        return ((q @ k.mT).float() + bias).softmax(-1).to(v.dtype) @ v

    q, k, v = (torch.randn(2, 400, 32) / 2 for _ in range(3))
    q[..., 0], k[..., 0], bias = 16, 0, torch.zeros(2, 1, 400)
    k[:, :128, 0], bias[..., :128], bias[1, :, 128:] = 16, -256, -1e4
    assert simulated(function, (*(x.bfloat16() for x in (q, k, v)), bias))


def loads_of(kernel):
    return [sum(x.kind == "tma_load" for x in producer) for *_, producer in kernel.trace]


def test_a_mask_is_loaded_for_partial_tiles_alone_and_without_tma_if_unaligned():
    (first, aligned), (second, _) = simulated(*given_mask(384))
    assert (first.skeleton, second.skeleton) == (OVERLAPPED, ATOMIC)
    (third, unaligned), (fourth, _) = simulated(*given_mask(383))
    assert first.biases and second.biases and not third.biases and not fourth.biases
    # Each consumer has its own half. The second of the batch has a hidden column in its last two blocks of rows.
    assert sum(loads_of(aligned)) - sum(loads_of(unaligned)) == 2 * 2 * (3 + 4)


def test_a_mask_that_tma_cannot_load_costs_neither_the_overlap_nor_the_atomics():
    launches = simulated(*CASES["unaligned_mask"]())
    kinds = [(x.skeleton, x.slices, len(x.deferred)) for x, _ in launches]
    assert kinds == [(OVERLAPPED, 1, 1), (ATOMIC, 4, 1)]


def test_biases_of_any_width_and_order_come_through_the_ring():
    assert [len(pipeline.biases) for pipeline, _ in simulated(*CASES["given_biases"]())] == [3, 3]


def test_an_expanded_mask_comes_through_the_ring():
    function, (*qkv, visible) = given_mask(256, 32)
    for mask, rank in ((visible, 3), (visible[1], 2)):
        launches = simulated(function, (*qkv, mask.expand(2, 2, -1, -1)))
        assert [len(axes) for pipeline, _ in launches for _, axes in pipeline.biases] == [rank, rank]


def test_four_batch_axes_keep_the_pipeline_and_the_ring_if_one_is_expanded():
    """The keys are copied, as their rows are not contiguous, and so is the gradient of the sum."""

    def function(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    batch, launches = (2, 2, 2, 2), []
    q, k, v, bias = (torch.randn(1, 2, 1, 2, *x).bfloat16() for x in ((24, 16), (16, 24), (24, 16), (24, 24)))
    args = [x.expand(*batch, -1, -1) for x in (q, k.mT, v, bias)]
    args[2].requires_grad_()
    with running_on(gluon_simulator(launches)):
        result = softfuse.fuse(function, strict=True)(*args)
        (gradient,) = torch.autograd.grad(result.sum(), args[2])
    exact = function(*(x.double() for x in args))
    for ours, truth in ((result, exact), (gradient, *torch.autograd.grad(exact.sum(), args[2]))):
        assert (ours - truth).norm() < torch.finfo(q.dtype).eps * truth.norm()
    assert [len(pipeline.biases) for _, pipeline, _ in launches] == [1, 1]


@pytest.mark.parametrize(
    ("rows", "columns", "step", "alone", "choice", "kind"),
    [
        (150, 270, 1, False, 0, (ATOMIC, 128)),
        (256, 128, -1, False, 2, (ATOMIC, 64)),
        (20, 131, 2, False, 0, (ATOMIC, 128)),
        (257, 41, -3, True, 0, (IN_TURN, 128)),
        (129, 96, 1, True, -1, (IN_TURN, 32)),
    ],
    ids=str,
)
def test_each_score_is_added_to_its_own_diagonal_once(rows, columns, step, alone, choice, kind):
    (function, args), launches = learned_offsets(rows, columns, step), []
    with running_on(gluon_simulator(launches, choice)):
        assert_exact(function, args, softfuse.fuse(function, strict=True), alone)
    _, (sweep, pipeline, _) = launches
    assert (pipeline.skeleton, pipeline.blocks[sweep.columns]) == kind


def test_a_bias_that_is_also_a_matrix_and_gets_copied():
    def function(q, k, v):
        return (q @ k / 8 + k).softmax(-1) @ v

    assert simulated(function, [torch.randn(1, 2, 128, 128).bfloat16() for _ in range(3)])


def test_one_region_meets_biases_that_tma_can_and_cannot_load():
    (function, (*qkv, visible)), launches = given_mask(256, 32), []
    shifted = torch.cat([visible.new_zeros(1), visible.flatten()])[1:].view(visible.shape)
    with running_on(gluon_simulator(launches)):
        fused = softfuse.fuse(function, strict=True)
        for mask in (visible, shifted, visible):
            assert_agrees(function, (*qkv, mask), fused)
    assert [bool(pipeline.biases) for _, pipeline, _ in launches] == [True, True, False, False]


@pytest.mark.parametrize("tune", [False, True])
def test_a_pass_whose_atomic_sweep_spills_is_planned_again(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    (function, args), launches, refusals = program("causal", 32, length=140, heads=1)(), [], []

    class Spilling(gluon_simulator(launches)):
        clock = staticmethod(lambda launch, buffers: 1)

        def require_support(self):
            pass

        def rivals(self, binding, buffers):
            return itertools.islice(super().rivals(binding, buffers), None if self.adds_fragments else 1)

        def first_that_fits(self, shape, choices, binding, buffers):
            if choices[0].skeleton == ATOMIC:
                refusals.append(choices)
                raise Unfit("spills")
            return choices[0]

    with running_on(Spilling):
        fused = softfuse.fuse(function, strict=True, tune=tune)
        assert_agrees(function, args, fused)
        refused = len(refusals)
        assert_agrees(function, args, fused)
    assert [pipeline.skeleton for _, pipeline, _ in launches] == [OVERLAPPED, IN_TURN, IN_TURN]
    assert len(refusals) == refused > 0


@pytest.mark.parametrize("dim", [96, 160, 192])
def test_no_product_is_padded(dim):
    (_, forward), *_ = simulated(*program("plain", dim, length=128, heads=1)())
    products = [x.detail for x in forward.trace[0][0] if x.kind == "wgmma"]
    assert sum(depth for _, _, depth in products[:2]) == sum(width for _, width, _ in products[-2:]) == dim


@pytest.mark.parametrize("backend", [Chunks, tile_interpreter(HOPPER, 48)], ids=["chunks", "tiles"])
def test_other_back_ends_add_to_the_buffer_of_a_pipeline(backend, monkeypatch):
    """Its lines lie in the order of a warp's registers, whoever fills it."""
    monkeypatch.setattr(backend, "target", HOPPER)
    monkeypatch.setattr(chunks, "_CHUNK", 5000)
    function, args = program("causal", 24, length=141)()
    with running_on(backend):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        (added,) = (x for sweep in variant.backward().executable.sweeps for x in sweep.shared)
    assert added.places


def test_the_same_bits_take_two_sweeps_and_no_atomics():
    launches = simulated(*CASES["causal_128"](), deterministic=True)
    assert [pipeline.skeleton for pipeline, _ in launches] == [OVERLAPPED, IN_TURN, IN_TURN]


def test_the_same_bits_may_be_asked_for_between_the_passes():
    (function, args), launches = program("causal", 32, length=140, heads=1)(), []
    with running_on(gluon_simulator(launches)):
        loss = softfuse.fuse(function, strict=True)(*leaves(args)).sum()
        loss.backward(retain_graph=True)
        torch.use_deterministic_algorithms(True)
        try:
            loss.backward()
        finally:
            torch.use_deterministic_algorithms(False)
    assert [pipeline.skeleton == ATOMIC for _, pipeline, _ in launches] == [False, True, False, False]


def test_matrices_that_are_misaligned_or_of_one_element_are_copied():
    function, launches = PROGRAMS["causal"].fn, []
    flat = torch.randn(3 * 200 * 64 + 8).bfloat16().requires_grad_()
    with running_on(gluon_simulator(launches)):
        fused = softfuse.fuse(function, strict=True)
        for start in (8, 1):
            args = flat[start:][: 3 * 200 * 64].view(3, 200, 64).unbind()
            ours, exact = (
                torch.autograd.grad(y.sum(), flat)[0] for y in (fused(*args), function(*(x.double() for x in args)))
            )
            assert (ours - exact).norm() < torch.finfo(flat.dtype).eps * exact.norm()
    assert len(launches) == 4


@pytest.mark.parametrize(
    ("function", "is_rough"),
    [
        (lambda s, target: (50 * (s / 50).tanh()).softmax(-1).amax(-1), True),
        (lambda s, target: (300 * s.float().tanh()).softmax(-1).amax(-1), False),
        (lambda s, target: F.gelu(s - 4, approximate="tanh").sum(-1), False),
        (lambda s, target: F.cross_entropy(30 * s[0, 0].tanh(), target, reduction="none"), True),
    ],
    ids=["rounded by eager", "in float32", "inside another op", "picked out"],
)
def test_tanh_is_the_hardwares_only_where_eager_has_fewer_bits(function, is_rough):
    q, k, _ = Shape(1, 1, 140, 32, torch.bfloat16).qkv()
    whole, args = (lambda q, k, target: function(q @ k.mT, target)), (q, k, torch.arange(140))
    with running_on(gluon_simulator()):
        sources = softfuse.explain(whole, *args).kernels
    assert any("tanh.approx" in x for x in sources) == is_rough
    assert simulated(whole, args)


def test_the_scales_inside_a_soft_cap_are_one_product():
    function, args = CASES["softcap"]()
    with running_on(gluon_simulator()):
        forward, *_ = softfuse.explain(function, *args).kernels
    assert {line.count(" * ") for line in forward.splitlines() if "= rough_tanh(" in line} == {1}


def test_a_mask_of_blocks_as_long_as_a_running_sums_keeps_the_pipeline():
    def function(q, k, v):
        i, j = positions(s := q @ k.mT)
        return s.masked_fill(j // 64 > i // 64, -torch.inf).softmax(-1) @ v

    assert len(simulated(function, Shape(1, 1, 200, 32, torch.bfloat16).qkv())) == 2


def test_more_axes_than_tma_has_take_portable_triton():
    assert simulated(PROGRAMS["causal"].fn, torch.randn(3, 2, 2, 2, 2, 40, 16).bfloat16().unbind()) == []


@pytest.mark.parametrize(
    ("name", "dim", "dtype", "words"),
    [
        ("causal", 128, torch.bfloat16, "Gluon for Hopper, overlapped: tiles of 128 x 128"),
        ("causal", 128, torch.float32, "not Gluon because the sweep multiplies matrices that are not all bfloat16"),
        ("causal", 264, torch.float16, "not Gluon because the sweep has a head size"),
        ("stick_breaking", 64, torch.bfloat16, "not Gluon because the sweep moves scores along a tile"),
    ],
    ids=str,
)
def test_explain_says_which_back_end_and_why(name, dim, dtype, words):
    with running_on(gluon_simulator()):
        report = softfuse.explain(PROGRAMS[name].fn, *PROGRAMS[name].inputs(Shape(1, 2, 256, dim, dtype)))
    assert words in " ".join(str(report).split())


def test_users_names_cannot_hide_the_kernels():
    def function(ticket, slot, ready):
        step = ticket @ slot.mT
        GROUP = step.tanh()
        _TILE_64x128 = GROUP.softmax(-1)
        return _TILE_64x128 @ ready

    assert simulated(function, Shape(1, 1, 140, 32, torch.bfloat16).qkv())


@pytest.mark.parametrize(
    ("setting", "capability", "release", "skeletons", "is_on"),
    [
        ("", 90, "3.6", (), False),
        ("", 90, "3.6", SKELETONS[:2], False),
        ("", 90, "3.6", SKELETONS, True),
        ("", 90, "3.9", SKELETONS, False),
        ("0", 90, "3.6", SKELETONS, False),
        ("1", 90, "3.9", (), True),
        ("1", 90, "3.7", (), False),
        ("1", 80, "3.6", SKELETONS, False),
    ],
)
def test_gluon_is_off_until_every_skeleton_has_passed(
    setting, capability, release, skeletons, is_on, tmp_path, monkeypatch
):
    record = tmp_path / "hardware.json"
    record.write_text(json.dumps({"3.6": {"kernels": {x: {"skeleton": x} for x in skeletons}}}))
    monkeypatch.setenv("SOFTFUSE_HOPPER", setting)
    monkeypatch.setattr(hardware, "RECORD", record)
    monkeypatch.setattr(hardware, "triton_release", lambda: release)
    monkeypatch.setattr(hopper, "card_of", lambda device: CARDS[capability])
    assert (hopper.gpu_backend(torch.device("cuda")) is hopper.HopperBackend) == is_on


def test_the_record_tells_which_kernels_changed():
    cases = {"causal": CASES["causal"]}
    then = hopper_record.kernels(gluon_simulator(), cases, assert_agrees)
    assert [x["skeleton"] for x in then.values()] == [OVERLAPPED, ATOMIC]
    assert hopper_record.changes(then, hopper_record.kernels(gluon_simulator(), cases, assert_agrees)) == []
    now = hopper_record.kernels(gluon_simulator(choice=1), {**cases, "plain": CASES["plain"]}, assert_agrees)
    assert {"changed: causal 1", "never passed: plain 1"} <= {*hopper_record.changes(then, now)}


def test_tuning_keeps_the_winner(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    function, args = program("causal", 32, length=140, heads=1)()
    launches, timed = [], []

    class Raced(gluon_simulator(launches)):
        def require_support(self):
            pass

        def rivals(self, binding, buffers):
            own = [x for x in super().rivals(binding, buffers) if "gluon" in x[0]]
            return own or [("", lambda: self.portable(binding, buffers))]

        def clock(self, launch, buffers):
            timed.append(launch)
            return -list(dict.fromkeys(timed)).index(launch)  # the later it is first seen, the faster

    with running_on(Raced):
        assert_agrees(function, args, softfuse.fuse(function, strict=True, tune=True))
    raced, timings = {x.reason for _, x, _ in launches}, len(timed)
    launches.clear()
    with running_on(Raced):
        step(softfuse.fuse(function, strict=True, tune=True), leaves(args))
    assert len(raced) >= 5 and len(timed) == timings and len(launches) == 2


@pytest.mark.parametrize(("times", "winner"), [((1, 0.99, None), 0), ((1, 0.9, 0.95), 1), ((None, 2, 1), 2)])
def test_a_rival_must_run_and_win_clearly(times, winner, tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    launches = [mock.Mock(time=x, side_effect=None if x else RuntimeError) for x in times]
    rivals = [(str(at), lambda x=x: x) for at, x in enumerate(launches)]
    assert tuning.fastest(rivals, "", dict, lambda launch, buffers: launch.time) is launches[winner]


def test_the_untuned_kernel_stands_in(tmp_path, monkeypatch):
    """Where no race may be run, and where its winner cannot be built."""
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    untuned, winner = mock.Mock(time=2), mock.Mock(time=1)

    def chosen(build=lambda: winner):
        return tuning.fastest([("a", lambda: untuned), ("b", build)], "", dict, lambda launch, buffers: launch.time)

    capturing = mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with capturing:
        assert chosen() is untuned and not untuned.called
    assert chosen() is winner
    with capturing:
        assert chosen() is winner
    assert chosen(mock.Mock(side_effect=RuntimeError)) is untuned


def test_no_copy_is_made_that_costs_more_than_the_pipeline_saves():
    q, k, v = (torch.randn(n, 20).bfloat16() for n in (140, 300, 300))
    assert simulated(PROGRAMS["plain"].fn, (q, k, v))
    with torch.no_grad(), running_on(gluon_simulator(launches := [])):
        fused, windows = softfuse.fuse(PROGRAMS["plain"].fn, strict=True), k.unfold(0, 200, 10).mT
        fused(q.expand(11, -1, -1), windows, windows)
        fused(q[:16], k, v)
    assert not launches


def test_a_head_size_that_grows_is_planned_again():
    fused = softfuse.fuse(PROGRAMS["plain"].fn, strict=True)
    with running_on(gluon_simulator(launches := [])):
        for dim in (16, 24, 192):
            launches.clear()
            assert_agrees(PROGRAMS["plain"].fn, Shape(1, 1, 140, dim, torch.bfloat16).qkv(), fused)
    assert [pipeline.skeleton for _, pipeline, _ in launches] == [OVERLAPPED, ATOMIC, OVERLAPPED]


def test_a_matrix_with_features_along_both_of_its_axes():
    assert len(simulated(lambda x: (x @ x / 8).softmax(-1) @ x, [torch.randn(2, 64, 64).bfloat16()])) >= 2
