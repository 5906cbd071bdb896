"""The simulator of Gluon kernels: Triton's values, and each hazard caught beside a correct twin that passes."""

import threading

import hopper_simulator
import pytest
import torch
from hopper_simulator import TensorDescriptor, errors

IMPORTS = """
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra import libdevice
"""

# The sum of tile.T @ tile over five tiles, by each of two consumers of one ring.
RING = """
@gluon.jit
def produce(x, ring, full, free):
    for i in range(5):
        slot = i % 2
        mbarrier.wait(free.index(slot), i // 2 & 1 ^ 1)
        mbarrier.expect(full.index(slot), x.block_type.nbytes)
        tma.async_load(x, [16 * i, 0], full.index(slot), ring.index(slot))

@gluon.jit
def consume(out, ring, full, free, staged, row: gl.constexpr):
    total = hopper.warpgroup_mma_init(gl.zeros([16, 16], gl.float32))
    for i in range(5):
        tile = ring.index(i % 2)
        mbarrier.wait(full.index(i % 2), i // 2 & 1)
        total = warpgroup_mma(tile.permute((1, 0)), tile, total, is_async=True)
        total = warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(free.index(i % 2))
    staged.store(total)
    hopper.fence_async_shared()
    tma.async_store(out, [row, 0], staged)
    tma.store_wait(0)

@gluon.jit
def kernel(x, out):
    ring = gl.allocate_shared_memory(x.dtype, [2, 16, 16], x.layout)
    staged = gl.allocate_shared_memory(out.dtype, [32, 16], out.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(2):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=2)
    first = (consume, (out, ring, full, free, staged.slice(0, 16), 0))
    second = (consume, (out, ring, full, free, staged.slice(16, 16), 16))
    producer = (produce, (x, ring, full, free))
    gl.warp_specialize([ORDER], [4, 4], [200, 200])
    mbarrier.invalidate(full.index(0))
"""
ORDERS = ["first, second, producer", "producer, second, first", "second, producer, first"]
RETIRE = "total = warpgroup_mma_wait(0, deps=[total])"
RELEASE = "mbarrier.arrive(free.index(i % 2))"


def run_ring(source, order):
    x, out = torch.randn(75, 16).bfloat16(), torch.zeros(32, 16)
    kernel = hopper_simulator.load(IMPORTS + source.replace("ORDER", order)).kernel
    kernel[(1,)](*(TensorDescriptor.from_tensor(each, [16, 16]) for each in (x, out)), num_warps=4, maxnreg=168)
    torch.testing.assert_close(out, (x.float().T @ x.float()).repeat(2, 1))
    return kernel.trace


def run_lines(lines, grid=(1,), **arguments):
    source = f"""{IMPORTS}
@gluon.jit
def decay(a, x, b, y):
    return a * b, x * b + y

@gluon.jit
def kernel({", ".join(arguments)}):
    """
    kernel = hopper_simulator.load(source + "\n    ".join(lines)).kernel
    kernel[grid](**arguments)
    return kernel.trace


@pytest.mark.parametrize("order", ORDERS)
def test_a_correct_ring_passes_in_any_schedule(order):
    run_ring(RING, order)


DISORDER = errors.DataRace, errors.PhaseError, errors.ArrivalError
RING_FAULTS = {
    "released before retired": (f"{RETIRE}\n        {RELEASE}", f"{RELEASE}; {RETIRE}", errors.DataRace, "async_load"),
    "never released": (RELEASE, "pass", errors.Deadlock, "mbarrier.wait"),
    "too few arrivals": ("count=2", "count=3", errors.Deadlock, "mbarrier.wait"),
    "too many arrivals": (RELEASE, RELEASE[:-1] + ", count=3)", errors.ArrivalError, "mbarrier.arrive"),
    "too many bytes expected": ("nbytes", "nbytes + 16", errors.ArrivalError, "async_load"),
    "too few bytes expected": ("nbytes", "nbytes - 16", errors.ArrivalError, "async_load"),
    "one output buffer": ("slice(16, 16)", "slice(8, 16)", errors.DataRace, "staged.store"),
    "no fence": ("hopper.fence_async_shared()", "pass", errors.MissingFence, "async_store"),
    "store left pending": ("store_wait(0)", "store_wait(1)", errors.StillPending, "async_store"),
    # Which symptom of these comes first depends on the schedule.
    "parity never flips": ("i // 2 & 1)", "0)", DISORDER, "mbarrier|warpgroup_mma"),
    "read without a wait": ("mbarrier.wait(full.index(i % 2), i // 2 & 1)", "pass", DISORDER, "mbarrier|mma"),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("fault", RING_FAULTS)
def test_a_fault_in_the_ring_is_caught_in_any_schedule(fault, order):
    right, wrong, error, line = RING_FAULTS[fault]
    threads = threading.active_count()
    with pytest.raises(error, match=line):
        run_ring(RING.replace(right, wrong), order)
    assert threading.active_count() == threads


SETUP = [
    "tile = gl.allocate_shared_memory(gl.float16, [16, 16], x.layout)",
    "bar = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())",
    "mbarrier.init(bar, count=1)",
    "zero = gl.zeros([16, 16], gl.float32)",
]
STEPS = {
    "expect": "mbarrier.expect(bar, 512)",
    "skip": "mbarrier.expect(bar, 512, False); tma.async_load(x, [0, 0], bar, tile, False)",
    "copy": "tma.async_copy_global_to_shared(x, [0, 0], bar, tile)",
    "copy_odd": "tma.async_copy_global_to_shared(x, [0, 4], bar, tile)",
    "arrive": "mbarrier.arrive(bar)",
    "wait0": "mbarrier.wait(bar, 0)",
    "wait1": "mbarrier.wait(bar, 1)",
    "end": "mbarrier.invalidate(bar)",
    "load": "tile.load(None)",
    "store": "tile.store(zero.to(gl.float16))",
    "fence": "hopper.fence_async_shared()",
    "send": "tma.async_copy_shared_to_global(x, [0, 0], tile)",
    "sent": "tma.store_wait(0)",
    "a": "a = warpgroup_mma(tile, tile, zero, is_async=True)",
    "b": "b = warpgroup_mma(tile, tile, zero, use_acc=False, is_async=True)",
    "leave1": "a, b = warpgroup_mma_wait(1, deps=[a, b])",
    "retire_a": "a = warpgroup_mma_wait(0, deps=[a])",
    "use_a": "gl.exp2(a)",
    "use_b": "gl.exp2(b)",
}


def run_steps(steps):
    x = TensorDescriptor.from_tensor(torch.ones(16, 16).half(), [16, 16])
    return run_lines(SETUP + [STEPS[step] for step in steps.split()], x=x)


@pytest.mark.parametrize(
    ("right", "wrong", "error", "culprit"),
    [
        ("expect copy wait0 load", "expect copy load wait0", errors.DataRace, "load"),
        ("expect copy wait0 load", "expect copy wait1 load", errors.PhaseError, "wait1"),
        ("arrive wait0 arrive wait1", "arrive arrive wait0", errors.Deadlock, "wait0"),
        ("skip arrive wait0", "skip wait0", errors.Deadlock, "wait0"),
        ("expect copy wait0 arrive", "expect copy arrive", errors.ArrivalError, "arrive"),
        ("copy expect wait0", "expect", errors.ArrivalError, "expect"),
        ("expect copy wait0", "expect copy", errors.StillPending, "copy"),
        ("expect copy wait0 end", "expect copy end", errors.StillPending, "copy"),
        ("arrive end", "end arrive", errors.BadAccess, "arrive"),
        ("expect copy wait0", "expect copy_odd wait0", errors.BadAccess, "copy_odd"),
        ("store fence a retire_a", "fence store a retire_a", errors.MissingFence, "a"),
        ("load fence expect copy wait0", "load expect copy wait0", errors.MissingFence, "copy"),
        ("a retire_a store", "a store retire_a", errors.DataRace, "store"),
        ("send sent store", "send store sent", errors.DataRace, "store"),
        ("a b leave1 use_a retire_a", "a b leave1 use_b retire_a", errors.StillPending, "use_b"),
        ("a b retire_a use_a", "a b retire_a use_b", errors.StillPending, "use_b"),
        ("a b retire_a", "a b leave1", errors.StillPending, "b"),
    ],
)
def test_a_hazard_is_caught_at_its_line_and_its_twin_passes(right, wrong, error, culprit):
    run_steps(right)
    with pytest.raises(error) as caught:
        run_steps(wrong)
    assert f"`{STEPS[culprit]}`:" in str(caught.value)


SIGNALS = """
@gluon.jit
def signal(bar, seen, ACKNOWLEDGED: gl.constexpr):
    mbarrier.arrive(bar)
    mbarrier.wait(seen, 0, ACKNOWLEDGED)
    mbarrier.arrive(bar)

@gluon.jit
def observe(bar, seen):
    mbarrier.wait(bar, 0)
    mbarrier.arrive(seen)

@gluon.jit
def once(bar):
    mbarrier.arrive(bar)

@gluon.jit
def kernel(ACKNOWLEDGED: gl.constexpr, COUNT: gl.constexpr):
    bars = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    bar, seen, pair = bars.index(0), bars.index(1), bars.index(2)
    mbarrier.init(bar, 1), mbarrier.init(seen, 1), mbarrier.init(pair, COUNT)
    gl.warp_specialize([(observe, (bar, seen)), (signal, (bar, seen, ACKNOWLEDGED))], [4])
    gl.warp_specialize([(once, (pair,)), (once, (pair,))], [4])
"""


def test_signals_between_partitions_must_have_one_phase_in_every_schedule():
    launch = hopper_simulator.load(IMPORTS + SIGNALS).kernel[(1,)]
    launch(True, 2)
    with pytest.raises(errors.PhaseError, match=r"mbarrier.wait\(bar, 0\)"):
        launch(False, 2)
    with pytest.raises(errors.ArrivalError, match="could land in a phase"):
        launch(True, 1)


def test_the_trace_gives_the_order_of_each_partition():
    [[events]] = run_steps("expect copy wait0 a b leave1 use_a retire_a")
    assert [event[:2] for event in events] == [
        ("tma_load", (0, 0)),
        ("mbarrier_wait", 0),
        ("wgmma", (16, 16, 16)),
        ("wgmma", (16, 16, 16)),
        ("wgmma_wait", 1),
        ("transcendental", ("exp2", (16, 16))),
        ("wgmma_wait", 0),
    ]
    [partitions] = run_ring(RING, ORDERS[0])
    assert [sum(event.kind == "wgmma" for event in events) for events in partitions] == [5, 5, 0]


NAN = float("nan")


@pytest.mark.parametrize(
    ("expression", "dtype", "expected"),
    [
        ("(i - 3) // 2", "int32", [-1, -1, 0, 0]),
        ("(i - 3) % 2", "int32", [-1, 0, -1, 0]),
        ("seven // -2", "int32", [-3] * 4),
        ("i + 2147483646", "int32", [2**31 - 2, 2**31 - 1, -(2**31), 1 - 2**31]),
        ("i + large", "int64", [2**31 + i for i in range(4)]),
        ("(i - 1).to(gl.uint32) >> 31", "uint32", [1, 0, 0, 0]),
        ("(i > 0) + (i > 1)", "int1", [0, 1, 0, 0]),
        ("i / 2", "float32", [0, 0.5, 1, 1.5]),
        ("i.to(gl.bfloat16) + 256.0", "bfloat16", [256, 256, 258, 260]),
        ("i.to(gl.float16) + 2048", "float16", [2048, 2048, 2050, 2052]),
        ("i.to(gl.bfloat16) * half", "float32", [0, 0.5, 1, 1.5]),
        ("i.to(gl.float16) / 2", "float32", [0, 0.5, 1, 1.5]),
        ("half.to(gl.bfloat16).to(gl.int16, bitcast=True)", "int16", [0x3F00] * 4),
        ("gl.where(i < 2, 1.0, i.to(gl.float16))", "float16", [1, 1, 2, 3]),
        ("gl.maximum(i / i, 2.0)", "float32", [2] * 4),
        ("gl.maximum(i / i, 2.0, propagate_nan=tl.PropagateNan.ALL)", "float32", [NAN, 2, 2, 2]),
        ("gl.sum(i[:, None] > i[None, :], 1)", "uint32", [0, 1, 2, 3]),
        ("gl.max(i.to(gl.bfloat16)[None, :].broadcast_to(4, 4), 0)", "float32", [0, 1, 2, 3]),
        ("gl.reduce((i * 0 + 2, i), 0, decay)[1]", "int32", [11] * 4),
        ("gl.associative_scan((i * 0 + 2, i), 0, decay)[1]", "int32", [0, 1, 4, 11]),
        ("gl.associative_scan((i * 0 + 2, i), 0, decay, reverse=True)[1]", "int32", [34, 17, 8, 3]),
        ("gl.join(*i.reshape(2, 2).permute(1, 0).split()).reshape([4])", "int32", [0, 2, 1, 3]),
        ("gl.gather(i * i, 3 - i, 0)", "int32", [9, 4, 1, 0]),
        ("libdevice.rint(gl.fma(i * 1.0, 1.0, half)) + gl.erf(0.0)", "float32", [0, 2, 2, 4]),
        (
            "gl.inline_asm_elementwise('ex2.approx.ftz.f32 $0, $1;', '=f,f', [i * -64.0], gl.float32, True, 1)",
            "float32",
            [1, 2**-64, 0, 0],
        ),
        ("gl.allocate_shared_memory(gl.bfloat16, [4], None).load(None)", "bfloat16", [NAN] * 4),
    ],
)
def test_values_and_types_are_tritons(expression, dtype, expected):
    out = torch.zeros(4, dtype=torch.float64)
    lines = ["i, seven = gl.arange(0, 4), 7", f"x = {expression}", f"gl.static_assert(x.dtype == gl.{dtype})"]
    run_lines([*lines, "gl.store(out + i, x)"], out=out, half=0.5, large=2**31)
    torch.testing.assert_close(out, torch.tensor(expected, dtype=torch.float64), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_pointers_follow_strides_and_masks(dtype):
    x, out = torch.arange(12).to(dtype).view(4, 3)[1:, 1], torch.zeros(2, dtype=dtype)
    lines = ["i = gl.arange(0, 4)", "gl.atomic_add(out + i % 2, gl.load(x + 3 * i, i < n, other=1))"]
    run_lines(lines, grid=(2, 3), x=x, out=out, n=3)
    assert out.tolist() == [6 * (4 + 10), 6 * (7 + 1)]
    with pytest.raises(errors.BadAccess, match="outside a storage"):
        run_lines(lines, x=x, out=out, n=4)


def test_unwritten_integers_are_an_error():
    with pytest.raises(errors.BadAccess, match="nothing has written"):
        run_lines(["gl.allocate_shared_memory(gl.int32, [4], None).load(None)"])


def test_tma_pads_reads_drops_writes_and_needs_alignment():
    x, out = torch.randn(2, 12, 24).half(), torch.ones(16, 16).half()
    lines = [*SETUP, STEPS["expect"], "tma.async_load(x, [1, -2, 16], bar, tile)", STEPS["wait0"]]
    lines += ["tma.async_store(out, [0, 0], tile)", STEPS["sent"]]
    destination = TensorDescriptor.from_tensor(out[:15], [16, 16])
    run_lines(lines, x=TensorDescriptor.from_tensor(x, [1, 16, 16]), out=destination)
    assert torch.equal(out[:15], torch.nn.functional.pad(x[1, :, 16:], (0, 8, 2, 1))) and out[15].eq(1).all()
    for misaligned in (x[..., 1:], x[..., :20].contiguous()):
        with pytest.raises(errors.BadAccess, match="multiples of 16 bytes"):
            run_lines(lines, x=TensorDescriptor.from_tensor(misaligned, [1, 16, 16]), out=destination)
