"""Where half precision has too few bits or too little range for a sum to be rearranged freely."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, regions_of, step
from programs import widen

import softfuse
from softfuse.plan.target import HOPPER
from softfuse.runtime.cpu import CppBackend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def scores(q, k):
    return widen(q @ k.mT) / 6


def normalised(w):
    return w / w.sum(-1, keepdim=True)


def attention(weights):
    return lambda q, k, v: weights(scores(q, k)).to(v.dtype) @ v


@pytest.mark.parametrize(("backend", "dtype"), [(CppBackend, torch.bfloat16), (gluon_simulator(), torch.float16)])
def test_keys_and_values_with_a_mean(backend, dtype):
    """A rounded output in `rowsum(dO * O)` would give the queries' gradient several times eager's error."""
    q, k, v = qkv(1, 400, 32, dtype=dtype)
    with running_on(backend):
        assert_agrees(attention(lambda s: s.softmax(-1)), (q, k + 4, v + 4))


def test_wide_keys_and_values_with_a_mean_in_a_cpus_own_products(monkeypatch):
    monkeypatch.setattr(CppBackend, "target", dataclasses.replace(CppBackend.target, gemm_halves=(torch.bfloat16,)))
    args = torch.randn(64, 256), (torch.randn(2048, 256) + 1) / 16, torch.randn(2048, 32) + 1
    with running_on(CppBackend):
        assert_agrees(attention(lambda s: s.softmax(-1)), [x.bfloat16() for x in args])


OUT_OF_RANGE = {
    "large": attention(lambda s: normalised((s * 4).exp())),
    "small": attention(lambda s: normalised((s - 18).sigmoid())),
    "constant": attention(lambda s: (s - 18).sigmoid() * 1e7),
    "masked_late": attention(lambda s: normalised((s * 6).softmax(-1) * (torch.arange(s.shape[-1]) < 2))),
    "over_the_largest": attention(lambda s: (s * 4).exp() / (s * 4).exp().amax(-1, keepdim=True)),
    "offset": attention(lambda s: normalised((s - s.amax(-1, keepdim=True) + 14).exp())),
    "two_sums": attention(
        lambda s: (
            (w := (e := (s - s.amax(-1, keepdim=True)).exp()) * (s.tanh() + 11).exp())
            / (e.sum(-1, keepdim=True) + w.sum(-1, keepdim=True))
        )
    ),
    "over_a_logsumexp": attention(lambda s: (s * 4).exp() / (s * 4).logsumexp(-1, keepdim=True).exp()),
    "scaled_result": lambda q, k, v: attention(lambda s: s.softmax(-1))(q, k, v * 1024) * 2**-12,
    "float32_product": lambda q, k, v: ((scores(q, k) - 18).sigmoid()[..., None] * v[:, None]).sum(-2) * 1e6,
    "masked_keys": lambda q, k, v: (normalised((scores(q, k) * 4).exp() * (k.mT[:, :1] > 0)) @ widen(v)).to(v.dtype),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
@pytest.mark.thinned(2)
def test_weights_that_float16_holds_only_when_scaled(name):
    with running_on(gluon_simulator()):
        assert_agrees(OUT_OF_RANGE[name], qkv(4, 100, 32, dtype=torch.float16))


@pytest.mark.parametrize(("dtype", "of_values"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)])
def test_a_vendors_product_neither_rounds_float32_nor_overflows(dtype, of_values):
    x, keys, v = torch.randn(64, 256), torch.randn(2048, 256) / 100, torch.randn(2048, 32) + 100
    with running_on(gluon_simulator()):
        assert_agrees(attention(lambda s: s.softmax(-1)), (x.to(dtype), keys.to(dtype), v.to(of_values)))


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: F.dropout(s.softmax(-1), 0.1) * (torch.arange(100)[:, None] < 90),
        lambda s: torch.cat([s, s.new_ones(1, 100, 1)], -1).softmax(-1)[..., :-1] / 8,
    ],
    ids=["dropout", "sink"],
)
def test_a_softmax_in_float16_keeps_one_sweep_a_pass(weights):
    launches = []
    with running_on(gluon_simulator(launches)):
        step(softfuse.fuse(attention(weights), strict=True), leaves(qkv(1, 100, 32, dtype=torch.float16)))
    assert len(launches) == 2


AFTERWARDS = {
    "upcast": lambda out, q: out.float(),
    "norm": lambda out, q: F.rms_norm(out, out.shape[-1:]),
    "activation": lambda out, q: F.gelu(out) + q,
    "loss": lambda out, q: (widen(out) - q).square().mean() * 1024,
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_work_on_a_result_leaves_the_backward_pass_in_half_precision(name):
    """With a mean in the values, which shows it if `rowsum(dO * O)` has another dO than the products."""
    (q, k, v), launches = qkv(1, 200, 32, dtype=torch.float16), []
    with running_on(gluon_simulator(launches)):
        assert_agrees(lambda q, k, v: AFTERWARDS[name](scores(q, k).softmax(-1).to(v.dtype) @ v, q), (q, k + 2, v + 4))
    assert [len(sweep.products) for sweep, _, _ in launches] == [2, 5]


@pytest.mark.parametrize("scale", [2.0**16, 2.0**-24])
def test_a_cotangent_is_rounded_after_the_factor_that_brings_it_in_range(scale):
    def function(q, k, v):
        return widen(scores(q, k).softmax(-1).to(v.dtype) @ v) / scale

    args, cotangent = qkv(1, 100, 32, dtype=torch.float16), torch.randn(1, 100, 32) * scale
    with running_on(gluon_simulator()):
        pairs = ((f, leaves(args)) for f in (softfuse.fuse(function, strict=True), function))
        found, wanted = (torch.autograd.grad(f(*x), x, cotangent) for f, x in pairs)
    torch.testing.assert_close(found, wanted, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("backend", [CppBackend, gluon_simulator()], ids=["cpu", "gpu"])
@pytest.mark.parametrize("depth", [32, 256])
def test_matrices_are_read_from_before_an_upcast_and_lose_nothing(backend, depth):
    def function(q, k, v):
        return (q.float() * 0.3 @ k.float().mT).softmax(-1) @ v.float()

    args = torch.randn(70, depth).bfloat16(), torch.randn(300, depth).bfloat16(), torch.randn(300, 16).bfloat16()
    with running_on(backend):
        (variant,) = regions_of(function, *args)
        inferred = softfuse.fuse(function, strict=True)(*args)
        found, wanted = (step(x, leaves(args)) for x in (softfuse.fuse(function, strict=True), function))
    assert {x.dtype for x in variant.region.inputs} == {torch.bfloat16}
    torch.testing.assert_close(inferred, function(*args), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[0], wanted[0], rtol=1e-4, atol=1e-4)
    assert all((x != y).float().mean() < 0.02 for x, y in zip(found[1], wanted[1], strict=True))


UPCAST = {
    "scores": (lambda s, v: s.softmax(-1).to(v.dtype) @ v, [2, 7]),
    "everything": (lambda s, v: (s.softmax(-1) @ widen(v)).to(v.dtype), [3, 8]),
}


@pytest.mark.parametrize("name", UPCAST)
def test_upcast_matrices_take_pipelines_and_keep_their_bits(name):
    """With this mean in the keys, a gradient of the scores that was rounded once would be many times as far out."""
    (q, k, v), (rest, products) = qkv(1, 150, 32, dtype=torch.bfloat16), UPCAST[name]
    with running_on(gluon_simulator(launches := [])):
        assert_agrees(lambda q, k, v: rest(widen(q) / 6 @ widen(k).mT, v), (q, k + 16 * (name == "everything"), v))
    assert [sum(x.limbs for x in sweep.products) for sweep, _, _ in launches] == products


@pytest.mark.parametrize("parted", [lambda x: x.chunk(3, -1), lambda x: x.unflatten(-1, (3, -1)).unbind(-2)])
def test_parts_of_an_upcast_take_pipelines(parted):
    def function(packed):
        q, k, v = parted(widen(packed))
        return ((q @ k.mT / 6).softmax(-1) @ v).to(packed.dtype)

    with running_on(gluon_simulator(launches := [])):
        assert_agrees(function, [torch.randn(1, 150, 96).bfloat16()])
    assert len(launches) == 2


WEIGHTS = {"softmax": lambda s: s.softmax(-1), "a moment": lambda s: s.softmax(-1) * s.log_softmax(-1)}


@pytest.mark.parametrize("name", WEIGHTS)
def test_float32_weights_keep_16_bits_beside_upcast_values(name):
    def function(q, k, v):
        return WEIGHTS[name](widen(q) @ widen(k).mT / 6) @ widen(v)

    args = qkv(1, 300, 32, dtype=torch.bfloat16)
    with running_on(gluon_simulator(launches := [])):
        found, exact = softfuse.fuse(function, strict=True)(*args), function(*(x.double() for x in args))
    assert launches and (found - exact).norm() < 1e-5 * exact.norm()


def test_the_tile_interpreter_keeps_as_many_bits_as_a_kernel():
    def function(q, k, v):
        return (widen(q) @ widen(k).mT * (1 + 2**-10 + 2**-20)).abs() @ widen(v)

    ones = torch.eye(1, 32, dtype=torch.bfloat16).repeat(1, 64, 1)
    for backend in (gluon_simulator(), tile_interpreter(HOPPER)):
        with running_on(backend):
            assert (softfuse.fuse(function, strict=True)(ones, ones, ones)[..., 0] == 64 * (1 + 2**-10)).all()


def test_equal_layers_are_told_apart_by_their_upcasts():
    def function(q, k, v, exact):
        return tuple(((x @ widen(k).mT / 6).softmax(-1) @ widen(v)) for x in (widen(q), exact))

    args = *qkv(1, 100, 32, dtype=torch.bfloat16), torch.randn(1, 100, 32)
    with running_on(gluon_simulator()):
        torch.testing.assert_close(softfuse.fuse(function)(*leaves(args)), function(*args), rtol=1e-4, atol=1e-4)


def test_the_gradient_of_an_upcast_is_added_up_before_it_is_rounded():
    def function(a, b):
        s = widen(a) @ widen(b).mT / 0.07
        return (s.logsumexp(1) + s.logsumexp(0) - 2 * s.diagonal()).mean()

    a = F.normalize(torch.randn(100, 64), dim=-1)
    assert_agrees(function, (a.bfloat16(), F.normalize(a + torch.randn(100, 64) / 16, dim=-1).bfloat16()))


def test_an_upcast_with_two_uses_adds_their_gradients_first():
    def function(q, k):
        k = widen(k)
        return (2 * widen(q) @ k.mT - k.square().sum(-1)).logsumexp(-1)

    k = (torch.randn(100, 32) * 3).bfloat16()
    assert_agrees(function, (k + 0.1, k))
