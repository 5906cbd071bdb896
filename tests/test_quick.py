"""The quick functions of GPU kernels: their errors, and where they are used."""

import math

import hopper_simulator
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from hopper_simulator import language
from oracle import assert_agrees, leaves, qkv, regions_of
from programs import widen
from test_spellings import ON_SCORES

import softfuse
from softfuse.emit.triton.spelling import helpers_for
from softfuse.ir.nodes import OF_NORMAL, QUICK
from softfuse.ir.transform import walk
from softfuse.plan.target import CPU, GPU
from softfuse.runtime import gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BLOCK = 2**10
SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.7, 88.8, 3.4e38, -3.4e38, 1e-30])
DENORMAL = torch.tensor([1e-39, -1e-39, 3e-43, 1.5e-45])
# The most by which PTX lets an instruction be off, given its result. A power of 2 is taken to be exact.
WORST = {
    "rcp": lambda y: np.abs(y) * 2.0**-23 * (np.abs(np.frexp(y)[0]) != 0.5),
    "ex2": lambda y: y * 2.0**-22 * (np.frexp(y)[0] != 0.5),
    "sqrt": lambda y: y * 2.0**-23,
    "lg2": lambda y: np.maximum(np.abs(y), 1) * 2.0**-22,
    **dict.fromkeys(("sin", "cos"), lambda y: 2.0**-20.5),
}


@pytest.fixture(params=[-1, 1, pytest.param("cuda", marks=pytest.mark.gpu)])
def evaluated(request, monkeypatch):
    """Applies a routine on a card, or in the simulator with every instruction as low or as high as it may be."""

    def off(function, error):
        def apply(x):
            y = function(x.astype(np.float64))
            return np.where(np.isfinite(y) & (error(y) > 0), y + request.param * error(y), y).astype(np.float32)

        return apply

    on_card = request.param == "cuda"
    for opcode, function in {} if on_card else list(language.PTX.items()):
        if error := WORST.get(opcode.partition(".")[0]):
            monkeypatch.setitem(language.PTX, opcode, off(function, error))

    def apply(name, *args):
        block = BLOCK if on_card else 1 << len(args[0]).bit_length()
        body = f"tl.store(y + at, {name}({', '.join(f'tl.load(x{n} + at)' for n in range(len(args)))}))"
        source = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
        source += (
            "".join(helpers_for(body))
            + f"\n@triton.jit\ndef kernel(y, {', '.join(f'x{n}' for n in range(len(args)))}):\n"
        )
        source += f"    at = tl.program_id(0) * {block} + tl.arange(0, {block})\n    {body}\n"
        padded = [F.pad(x, (0, -len(x) % block), value=1).to("cuda" if on_card else "cpu") for x in args]
        if not on_card:
            source = source.replace("tl.exp2(", "base_two(") + BASE_TWO
        kernel, y = (gpu.load_module if on_card else hopper_simulator.load)(source).kernel, torch.empty_like(padded[0])
        kernel[(len(y) // block,)](y, *padded, enable_fp_fusion=False)
        return y[: len(args[0])].cpu()

    return apply


BASE_TWO = """
@triton.jit
def base_two(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
"""
FUNCTIONS = ["sqrt", "log", "log2", "log1p", "expm1", "tanh", "logsigmoid", "erf", "atan", "sin", "cos"]


@pytest.mark.parametrize("routine", [*FUNCTIONS, "sqrt_of_normal", "log_of_normal"])
def test_error_bounds(evaluated, routine):
    """To 18 bits, the result for an argument that is off in its last 3 bits."""
    name, sizes = routine.removesuffix("_of_normal"), torch.logspace(-37, 38, 10_000)
    x = torch.cat([torch.linspace(-130, 130, 20_001), torch.linspace(-5, 5, 20_001), sizes, -sizes, SPECIAL])
    x = torch.cat([x, DENORMAL]) if name == routine else x
    x = x[~(x.abs() > 1e7) | x.isinf()] if name in ("sin", "cos") else x
    precise = x.double().requires_grad_()
    exact = getattr(F if name == "logsigmoid" else torch, name)(precise)
    (slope,) = torch.autograd.grad(exact.sum(), precise)
    found, ordinary = evaluated(f"quick_{routine}", x), exact.float().isfinite()
    torch.testing.assert_close(found[~ordinary], exact.float()[~ordinary], equal_nan=True)
    shift = (slope * x).abs().nan_to_num(0, 0) * 2.0**-21
    allowed = exact.abs() * 2.0**-18 + shift + 2e-38  # an exponential is 0 where it would be denormal
    assert ((found - exact).abs() <= allowed)[ordinary].all()


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturation_is_exact(evaluated, name):
    """A GELU of a masked score multiplies -1e9 by 1 + erf."""
    x = torch.cat([torch.logspace(1, 38, 1000), torch.tensor([math.inf])])
    assert torch.equal(evaluated(f"quick_{name}", torch.cat([x, -x])), torch.cat([x, -x]).sign())
    assert evaluated(f"quick_{name}", torch.linspace(-10, 10, 10_000)).abs().max() == 1


@pytest.mark.parametrize("name", ["tanh", "erf", "expm1"])
def test_one_plus_a_saturating_function_loses_no_more_than_rounding_does(evaluated, name):
    x = torch.linspace(-20, 0, 20_001)
    exact = getattr(torch, name)(x.double()) + 1
    assert ((evaluated(f"quick_{name}", x).double() + 1 - exact).abs() <= exact * 2.0**-18 + 2.0**-24).all()


def test_division(evaluated):
    torch.manual_seed(0)
    whole = torch.arange(1.0, 200)
    for routine, ends in (("quick_div", torch.cat([SPECIAL, DENORMAL[:2]])), ("quick_div_of_normal", SPECIAL)):
        a, b = torch.cat([torch.cartesian_prod(whole, whole), torch.cartesian_prod(ends, ends)]).T
        found = evaluated(routine, a, b)
        assert torch.equal(found[: len(whole) ** 2], (a / b)[: len(whole) ** 2])
        is_tiny = (a.abs() < 1e-38) & (a != 0) & (b.abs() >= 1e-30)  # which loses two more bits
        torch.testing.assert_close(found[~is_tiny], (a / b)[~is_tiny], rtol=2e-7, atol=2e-38, equal_nan=True)
        assert torch.equal(found.signbit() | found.isnan(), (a / b).signbit() | found.isnan())
    x = torch.randn(20_000) * 10.0 ** torch.randint(-42, 38, [20_000])
    assert (evaluated("quick_div", x[x != 0], x[x != 0]) == 1).all()


def quick_ops(function, args, target=GPU):
    """Those of the forward pass, and those of the backward pass."""
    with running_on(tile_interpreter(target)):
        (variant,) = regions_of(function, *leaves(args))
        passes = variant.derived.forward, variant.derived.backward(tuple(variant.cotangents)).program
    return [{x.op for x in walk(program.values) if x.attr in (QUICK, OF_NORMAL)} for program in passes]


def attention(edit):
    return lambda q, k, v: edit((q @ k.mT).float()).softmax(-1).to(v.dtype) @ v


def distances(s):
    return (torch.arange(s.shape[-2])[:, None] - 3 * torch.arange(s.shape[-1])).abs()


@pytest.mark.parametrize(
    ("edit", "forward", "backward"),
    [
        (lambda s: s.tanh() + distances(s).log1p(), {"tanh", "log1p"}, set()),
        (lambda s: s.sin(), {"sin"}, {"cos"}),
        (lambda s: s.erf().relu(), {"erf"}, set()),
        (lambda s: s.tanh() + (distances(s).log1p() * 3).floor(), {"tanh"}, set()),
        (lambda s: s.masked_fill(s.abs().sqrt() > 5, -1e4), set(), set()),
        (lambda s: s + distances(s).sin(), set(), set()),
        (lambda s: s + (distances(s) + 1) ** 1.5 - distances(s) ** 1.5, set(), set()),
        (lambda s: s + distances(s).asinh().floor(), set(), set()),
        (lambda s: (t := s.tanh()).masked_fill(t < t.amax(-1, keepdim=True) / 2, -1e4), set(), set()),
    ],
    ids=["smooth", "periodic", "kink", "bucket", "radius", "timestamp", "power", "inverse", "tie"],
)
def test_what_is_quick(edit, forward, backward):
    assert quick_ops(attention(edit), qkv(2, 70, 16, dtype=torch.float16)) == [forward, forward | backward]


WEIGHTS = {
    "gelu": (F.gelu, {"erf"}),
    "elu": (lambda s: F.elu(s) + 1, {"expm1"}),
    "matern": (lambda s: ((r := s.abs().sqrt()) + 1) * (-r).exp(), {"sqrt"}),
    "log cosh": (lambda s: s + F.softplus(-2 * s) - math.log(2), set()),
    "root of a gap": (lambda s: (20**1.5 - s.abs().clamp(max=20) ** 1.5).sqrt(), {"sqrt"}),
    "log near 1": (lambda s: (1 - s.sigmoid()).log(), set()),
    "threshold": (lambda s: s * (F.softplus(s) > math.log(2)), set()),
    "shifted threshold": (lambda s: (1 / (s + 1) - 0.1).relu(), set()),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_what_may_cancel_is_not_quick(name):
    edit, wanted = WEIGHTS[name]
    found = quick_ops(lambda q, k, v: edit((q @ k.mT).float()).half() @ v, qkv(2, 70, 16, dtype=torch.float16))
    assert found[0] == wanted


def test_a_matrix_of_positions_is_not_half():
    def function(x):
        p = (-(x[:, None] - x).abs().sqrt()).softmax(-1)
        return (p[..., None] * (torch.arange(len(x))[:, None] * torch.arange(16) / 70)).sum(-2)

    assert quick_ops(function, [torch.randn(70)]) == [set(), set()]


def test_weights_in_the_tail_of_a_gelu():
    def function(q, k, v):
        w = F.gelu(widen(q @ k.mT) / 16 - 4.5)
        return (w / w.sum(-1, keepdim=True)).to(v.dtype) @ v

    with running_on(gluon_simulator()):
        assert_agrees(function, qkv(1, 96, 16, dtype=torch.float16))


@pytest.mark.parametrize(("target", "dtype"), [(GPU, torch.float32), (CPU, torch.bfloat16)])
def test_nothing_is_quick_in_float32_or_on_a_cpu(target, dtype):
    assert quick_ops(attention(torch.erf), qkv(2, 70, 16, dtype=dtype), target) == [set(), set()]


@pytest.mark.parametrize("exponent", [None, 1.7, -1.5, 0.0, 9.0, -10.0, math.inf])
def test_powers_of_special_values(exponent):
    values = torch.tensor([0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, math.inf, -math.inf, math.nan])
    bases, exponents = torch.cartesian_prod(values, values).T

    def function(q, k, bases, exponents):
        powers = ((q @ k.mT).float() + bases[:, None]) ** (exponents if exponent is None else exponent)
        return powers.where(torch.eye(len(bases), dtype=torch.bool), 0).sum(-1)

    args = *torch.zeros(2, len(bases), 16).half(), bases, exponents
    with running_on(tile_interpreter(GPU, 256)):
        torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args), equal_nan=True)
    assert "pow" in quick_ops(function, args)[0]


@pytest.mark.parametrize("name", ["activations", "piecewise", "logarithms", "waves", "powers", "inverses"])
def test_formulas_in_pipelines(name):
    def function(q, k, v):
        return (ON_SCORES[name](q @ k.mT / 8) / 4).softmax(-1) @ v

    with running_on(gluon_simulator(launches := [])):
        assert_agrees(function, qkv(1, 150, 16, dtype=torch.float16))
    assert len(launches) == 2


def test_logarithms_of_denormal_probabilities():
    def function(q, k, v):
        p = (q @ k.mT).float().softmax(-1)
        return (p * p.where(p > 0, 1).log()).exp().sum(-1)

    q, k, v = torch.zeros(3, 1, 150, 16).bfloat16()
    q[..., 0], k[..., :100, 0], k[..., 100:, 0] = 1, torch.randn(100), -83
    with running_on(gluon_simulator()):
        assert_agrees(function, (q, k, v))


def test_a_quotient_that_folds_away_in_some_tiles():
    def edit(s):
        seen = torch.ones(s.shape[-2:], dtype=torch.bool).tril()
        return (s * 0.2 / torch.where(seen, 1.0, 2.0)).masked_fill(~seen, -math.inf)

    with running_on(gluon_simulator()):
        assert_agrees(attention(edit), qkv(1, 200, 16, dtype=torch.float16))
