"""The C++ prelude: its functions' errors, its conversions, and the same source on every instruction set."""

import ctypes
import importlib.util
import itertools
import math
import platform
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from backends import in_another_process, modelled_amx, running_on
from oracle import assert_agrees, leaves, qkv, regions_of, step
from programs import PROGRAMS, Shape

import softfuse
from softfuse import compat
from softfuse.emit.cpp import shelves
from softfuse.emit.cpp.frame import prelude
from softfuse.runtime import toolchain

pytestmark = pytest.mark.optimised

# The greatest error, in units of the last place.
BOUNDS = {
    "exp": 3,
    "exp2": 3,
    "expm1": 3,
    "tanh": 4,
    "log": 2,
    "log2": 3,
    "log1p": 3,
    "erf": 3,
    "atan": 4,
    "sin": 1,
    "cos": 1,
    "sigmoid": 4,
    "logsigmoid": 5,
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.7, 88.8, 1e38, -1e38, 1e-30]
HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@pytest.fixture(scope="module")
def library():
    loop = 'extern "C" void {}(const {}* x, {}* y, i64 n) {{ for (i64 at = 0; at < n; at += LANES) {}; }}\n'
    source = "".join(loop.format(f"of_{f}", "float", "float", f"write(y + at, {f}(read(x + at)))") for f in BOUNDS)
    source += loop.format("powers", "float", "float", "write(y + at, pow(read(x + at), read(y + at)))")
    for half in HALVES:
        source += loop.format(f"to_{half}s", "float", half, "put(y + at, 1, LANES, read(x + at))")
        source += loop.format(f"from_{half}s", half, "float", "write(y + at, fetch<vf>(x + at, 1, LANES))")
    return toolchain.load(source)


def mapped(function, x, dtype):
    padded = torch.cat([x, x.new_zeros(16)])
    y = torch.empty_like(padded, dtype=dtype)
    function(ctypes.c_void_p(padded.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_longlong(len(x)))
    return y[: len(x)]


@pytest.mark.parametrize("name", BOUNDS)
def test_error_bounds(library, name):
    sizes = torch.logspace(-20, 20, 100_000)
    x = torch.cat(
        [torch.linspace(-130, 130, 400_001), torch.linspace(-5, 5, 400_001), sizes, -sizes, torch.tensor(SPECIAL)]
    )
    exact = getattr(torch.nn.functional if name == "logsigmoid" else torch, name)(x.double())
    found = mapped(getattr(library, f"of_{name}"), x, torch.float32)
    ordinary = exact.float().isfinite()
    torch.testing.assert_close(found[~ordinary], exact.float()[~ordinary], equal_nan=True)
    last_place = torch.exp2(exact.abs().log2().floor() - 23)
    # Results near the smallest normal number may be flushed to 0.
    assert ((found - exact).abs() <= BOUNDS[name] * last_place + 4e-38)[ordinary].all()


def test_the_angle_of_a_diagonal_is_exact(library):
    x = torch.tensor([-1.0, 1.0, math.inf])
    assert torch.equal(mapped(library.of_atan, x, torch.float32), x.double().atan().float())


def test_powers_are_exact_where_they_can_be(library):
    whole, special = torch.arange(-12.0, 13), torch.tensor([*SPECIAL, 0.5, -0.5, 3.0, -3.0])
    pairs = [torch.cartesian_prod(x, x) for x in (whole, special)]
    pairs += [torch.stack([whole**4, torch.full([25], 0.25)], 1), torch.randn(100_000, 2).mul(3).exp()]
    a, b = torch.nn.functional.pad(torch.cat([*pairs, pairs[-1] * torch.tensor([1, -1])]).T, (0, 16)).contiguous()
    exact = a.double() ** b.double()
    library.powers(ctypes.c_void_p(a.data_ptr()), ctypes.c_void_p(b.data_ptr()), ctypes.c_longlong(len(a) - 16))
    found, exact = b[:-16], exact[:-16]
    torch.testing.assert_close(found, exact.float(), rtol=1.2e-7, atol=2e-38, equal_nan=True)
    assert torch.equal(*(x[(exact.float() == exact) & ~(exact.abs() < 2e-38)] for x in (found, exact.float())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.thinned(2)
def test_remainders_and_rounded_quotients_are_exact(dtype):
    def tables(x, y):
        ops = [torch.fmod, torch.remainder, lambda a, b: (a + 0 * b) % 0.1]
        ops += [torch.floor_divide, lambda a, b: a.div(b, rounding_mode="trunc")] * (dtype != torch.bfloat16)
        ops += [lambda a, b: 1 / (a // b)] * (dtype != torch.bfloat16)  # for the sign of a zero
        every = torch.eye(len(y), dtype=torch.bool)
        return [op(x[:, None], y).where(every, -math.inf).amax(-1) for op in ops]

    multiples = torch.arange(-200, 200) * torch.tensor(0.1)
    special = torch.tensor([x for x in SPECIAL if abs(x) != 1e38])
    x = torch.cat(
        [multiples, torch.randn(400) * 10.0 ** torch.randint(4, 8, [400]), special.repeat_interleave(len(special))]
    ).to(dtype)
    y = torch.cat([torch.full([400], 0.1), torch.randn(400), special.repeat(len(special))]).to(dtype)
    assert regions_of(tables, x, y)
    torch.testing.assert_close(softfuse.fuse(tables, strict=True)(x, y), tables(x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", HALVES)
def test_half_precision_converts_as_in_pytorch(library, name):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(HALVES[name])
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(
        mapped(getattr(library, f"from_{name}s"), every, torch.float32), every.float(), **exactly
    )
    between = every.float()[:-1] / 2 + every.float()[1:] / 2
    x = torch.cat([every.float(), between, between.nextafter(between * 2), torch.tensor([*SPECIAL, 65519.0, 65520.0])])
    torch.testing.assert_close(mapped(getattr(library, f"to_{name}s"), x, HALVES[name]), x.to(HALVES[name]), **exactly)


def documents(dtype=torch.float32):
    return PROGRAMS["documents"].fn, PROGRAMS["documents"].inputs(Shape(2, 2, 150, 24, dtype))


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.thinned(3)
def test_every_vector_width(lanes):
    if lanes == {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability()):
        pytest.skip("this width is what the other tests run")
    with mock.patch.object(toolchain, "FLAGS", (*toolchain.FLAGS, f"-DLANES={lanes}")):
        assert_agrees(*documents())


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert_agrees(*documents(torch.bfloat16))


def printed_sources():
    function, args = documents()
    with mock.patch.object(toolchain, "load", wraps=toolchain.load) as load:
        step(softfuse.fuse(function, strict=True), leaves(args))
    return [call.args[0] for call in load.call_args_list]


def assembly(command, source, level="-O2"):
    command = [*command, level, *toolchain.FLAGS, "-S", "-x", "c++", "-", "-o", "-"]
    return subprocess.run(command, input=prelude() + source, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize(("instructions", "register"), [("AVX2", "ymm"), ("AVX512", "zmm")])
def test_products_use_the_widest_registers(instructions, register):
    text = assembly([*toolchain.compiler(), *toolchain.INSTRUCTIONS[instructions]], printed_sources()[0])
    assert sum("vfmadd" in line and register in line for line in text.splitlines()) > 100


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_every_conversion_builds_unoptimised_for_avx512():
    pairs = itertools.product(["vf", "vd", "vi", "vl", "vu"], repeat=2)
    source = "".join(f"void convert({a}* x, {b}* y) {{ *y = as<{b}>(*x); }}" for a, b in pairs)
    assert "zmm" in assembly([*toolchain.compiler(), *toolchain.INSTRUCTIONS["AVX512"]], source, "-O0")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="AVX2 is what the other tests run")
def test_avx2(monkeypatch):
    monkeypatch.setattr(toolchain, "instruction_flags", lambda: toolchain.INSTRUCTIONS["AVX2"])
    assert_agrees(*ragged("relative_keys", torch.float16))


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs ziglang")
def test_the_compiler_from_pip(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert_agrees(*ragged("causal", torch.bfloat16))


def ragged(name, dtype=torch.float32, dim=19):
    return PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, 4, 77, dim, dtype))


@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])), reason="needs an ARM toolchain"
)
def test_neon(tmp_path):
    compiler = ["aarch64-linux-gnu-g++", "-O2", "-static"]
    with running_on(in_another_process(tmp_path, compiler, [shutil.which("qemu-aarch64")])):
        assert_agrees(*ragged("softcap"))


needs_sanitizer = pytest.mark.skipif(sys.platform != "linux", reason="needs AddressSanitizer")
needs_bfloat16 = pytest.mark.skipif(not compat.has_bfloat16_dot(), reason="needs AVX-512 BF16")


def sanitised(folder):
    compiler = [*toolchain.compiler(), "-Og", "-fsanitize=address", *toolchain.instruction_flags()]
    return running_on(in_another_process(folder, [*compiler, *toolchain.bfloat16_flags()]))


@needs_sanitizer
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("documents", torch.bfloat16), ("relative_keys", torch.float32), ("paged_decode", torch.float32)],
    ids=str,
)
@pytest.mark.thinned(2)
def test_no_access_is_out_of_bounds(name, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "may_use_amx", lambda: False)  # another process has not asked for it
    with sanitised(tmp_path):
        assert_agrees(*ragged(name, dtype))


@pytest.mark.parametrize("dim", [1, 33, 64, 130])
@pytest.mark.thinned(3)
def test_bfloat16_products_of_any_depth(dim):
    assert_agrees(*ragged("causal", torch.bfloat16, dim))


@pytest.mark.parametrize(("queries", "keys"), [(100, 8), (8, 100), (100, 9)])
@pytest.mark.thinned(2)
def test_every_sweep_rounds_bfloat16_scores_alike(queries, keys):
    """Or the backward pass would not find the maximum again, and would drop its gradient."""
    q, k = (torch.randn(8, n, 128).bfloat16().requires_grad_() for n in (queries, keys))

    def best(q, k):
        return (q @ k.mT).amax(-2)

    found, exact = step(softfuse.fuse(best, strict=True), [q, k]), step(best, leaves([q, k], torch.float64))
    for mine, truth in zip(found[1], exact[1], strict=True):
        assert (mine - truth).norm() < torch.finfo(torch.bfloat16).eps * truth.norm()


@needs_sanitizer
@needs_bfloat16
@pytest.mark.parametrize(("name", "dim"), [("documents", 33), ("plain", 130)])
def test_products_on_a_model_of_amx(name, dim, tmp_path):
    with modelled_amx(), sanitised(tmp_path):
        assert_agrees(*ragged(name, torch.bfloat16, dim))
    assert all(b"unit_multiply" in program.read_bytes() for program in tmp_path.iterdir())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_amx_assembles(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    source = "void f(float* x) { MatrixUnit u; product<48, 48, 1, 64, 64, 64>(x, x, 9, 9, Into<48, ALL, float>{x}); }"
    command = [compiler, *toolchain.INSTRUCTIONS["AVX512"], "-DBFLOAT16_TILES"]
    text = assembly(command, source)
    assert "tdpbf16ps" in text
    subprocess.run([compiler, "-c", "-xassembler", "-", "-o", tmp_path / "out.o"], input=text, text=True, check=True)


@pytest.mark.parametrize(
    ("features", "granted", "flags"),
    [
        ({"amx_bf16": True}, True, ("-DBFLOAT16_TILES",)),
        ({"amx_bf16": True}, False, ()),
        ({"sse4a": True}, False, ("-DBFLOAT16_DOT",)),
        ({}, False, ()),
    ],
    ids=["amx", "amx refused", "amd", "intel without amx"],
)
def test_bfloat16_instructions_are_used_where_they_are_faster(features, granted, flags, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(compat, "has_bfloat16_dot", lambda: True)
    monkeypatch.setattr(compat, "may_use_amx", lambda: granted)
    monkeypatch.setattr(toolchain, "_assembles", lambda compiler, instruction: True)
    assert toolchain.bfloat16_flags() == flags


@needs_bfloat16
def test_an_assembler_without_bfloat16_instructions(tmp_path, monkeypatch):
    old = tmp_path / "as"
    old.write_text('#!/bin/sh\nfor last; do :; done\n! grep -qE "tmm0|bf16" "$last" && exec as "$@"\n')
    old.chmod(0o755)
    monkeypatch.setenv("CXX", f"g++ -B{tmp_path}")
    assert toolchain.bfloat16_flags() == ()
    assert_agrees(*ragged("plain", torch.bfloat16))


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.thinned(2)
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_agrees(PROGRAMS["causal"].fn, qkv(1, 1, 600, 16))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("name", "l2_kib", "columns"), [("plain", 1024, 128), ("plain", 256, 64), ("causal", 1024, 64)]
)
@pytest.mark.thinned(2)
def test_tiles_follow_the_cache(name, l2_kib, columns):
    function, args = PROGRAMS[name].fn, qkv(1, 1, 200, 64)
    with mock.patch.object(torch.cpu, "get_capabilities", lambda: {"l2_cache_size": l2_kib * 1024}):
        assert_agrees(function, args)
        with mock.patch.object(toolchain, "load", wraps=toolchain.load) as load:
            torch.compiler.reset()
            softfuse.fuse(function, strict=True)(*args)
    assert f"count_j = least({columns}," in load.call_args.args[0]


@pytest.mark.parametrize("name", ["sliding_window", "grouped_query"])
@pytest.mark.thinned(2)
def test_converted_tiles_are_kept_while_there_is_room(name, monkeypatch):
    """Two of the five tiles have a slot. The heads lie inside the positions, and change between the calls."""
    monkeypatch.setattr(shelves, "_MOST_BYTES", 2 * 64 * 32 * 4)
    function = PROGRAMS[name].fn
    fused = softfuse.fuse(function, strict=True)
    args = PROGRAMS[name].inputs(Shape(2, 8, 300, 19))
    args = [x.transpose(1, 2).contiguous().transpose(1, 2) if torch.is_tensor(x) else x for x in args]
    assert_agrees(function, args, fused)
    for _ in range(2):
        args[1].normal_()
        torch.testing.assert_close(fused(*args), function(*args))
    (variant,) = regions_of(function, *args)
    ((printed, _),) = (x for runner in variant.forward.sweeps.values() for x in runner.backend.kernels.values())
    assert [shelf.most_slots for shelf in printed.shelves] == [2, 2]
