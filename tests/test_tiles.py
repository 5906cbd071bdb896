"""Programs that should keep the whole tiles and the few products of plain attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import Chunks, gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, calls_of, leaves, qkv, regions_of, sweep_tiles
from programs import scores

import softfuse
from softfuse.plan.skipping import DEAD

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIDE = 12
N = SIDE * SIDE


def tiles(function, args):
    """The long axes of each sweep, and its number of products."""
    with running_on(Chunks):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
    sweeps = *variant.forward.sweeps, *variant.backward().executable.sweeps
    return [(x.rows.hint, x.columns.hint, len(x.products)) for x in sweeps]


@pytest.mark.parametrize("shape", [(2, SIDE, SIDE, 16), (2, N, 4, 4)])
def test_a_view_of_the_result(shape):
    def function(q, k, v):
        return (scores(q, k).softmax(-1) @ v).view(shape).tanh()

    assert tiles(function, qkv(2, N, 16)) == [(N, N, 2), (N, N, 5)]


def test_a_view_of_a_statistic():
    def function(q, k, v):
        s = scores(q, k)
        return s.softmax(-1) @ v, s.logsumexp(-1).view(2, SIDE, SIDE)

    assert tiles(function, qkv(2, N, 16)) == [(N, N, 2), (N, N, 5)]


def by_line_and_column(q, k, v, lines, columns):
    """As in Segment Anything."""
    gap, image = torch.arange(SIDE)[:, None] - torch.arange(SIDE), q.unflatten(1, (SIDE, SIDE))
    s = scores(q, k).view(-1, SIDE, SIDE, SIDE, SIDE) + torch.einsum("bhwc,hkc->bhwk", image, lines[gap])[..., None]
    s = s + torch.einsum("bhwc,wkc->bhwk", image, columns[gap])[..., None, :]
    return (s.view(-1, N, N).softmax(-1) @ v).view(image.shape)


def test_a_bias_by_line_and_column_keeps_whole_rows():
    found = tiles(by_line_and_column, (*qkv(2, N, 16), *qkv(2 * SIDE - 1, 16)[:2]))
    assert [(max(x[:2]), min(x[:2]), x[2]) for x in found] == [(N, SIDE, 2), (N, SIDE, 5)]


def test_a_grid_can_be_explained_verified_and_inspected():
    args = leaves((*qkv(2, N, 16), *qkv(2 * SIDE - 1, 16)[:2]))
    assert f"i={N}" in str(softfuse.explain(by_line_and_column, *args))
    assert softfuse.verify(by_line_and_column, *args).ok
    assert softfuse.inspect(by_line_and_column, *args)["s"][0, 1, 2].shape == (SIDE, SIDE)


def steps():
    places = torch.stack(torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij"), -1).flatten(0, 1)
    return (places[:, None] - places).abs()


def on_a_grid(s, bias):
    near = steps().view(*bias.shape, 2)[..., 0] < 3
    return (s.view(-1, *bias.shape) + bias).masked_fill(~near, -math.inf).view(s.shape)


@pytest.mark.parametrize(
    "edit",
    [on_a_grid, lambda s, bias: s - steps().sum(-1), lambda s, bias: s.masked_fill(steps().amax(-1) > 2, -math.inf)],
)
def test_masks_and_biases_of_a_grid(edit):
    def function(q, k, v, bias):
        return edit(scores(q, k), bias).softmax(-1) @ v

    args = *(x.requires_grad_() for x in qkv(2, N, 16, dtype=torch.bfloat16)), torch.randn([SIDE] * 4).bfloat16()
    launches = []
    with running_on(gluon_simulator(launches)):
        assert_agrees(function, args)
    assert [(x.rows.hint, x.columns.hint) for x, _, _ in launches if x.products] == [(N, N)] * 2


def test_an_expanded_bias_of_a_grid_is_not_copied():
    def function(q, k, v, bias):
        return (scores(q, k).view(bias.shape) + bias).view(2, N, N).softmax(-1) @ v

    bias = torch.randn(SIDE, 1, SIDE, 1).expand(2, *[SIDE] * 4)
    with running_on(Chunks):
        ((_, tensors, _),) = calls_of(function, *qkv(2, N, 16), bias)
    assert bias.data_ptr() in [x.data_ptr() for x in tensors]


def test_scores_that_are_written_into_zeros():
    def function(q, k, v):
        s = q.new_zeros(2, N, N)
        s[..., 9:] = scores(q, k[:, 9:])
        return s.softmax(-1) @ v

    assert tiles(function, qkv(2, N, 16)) == [(N, N, 2), (N, N, 5)]


def test_given_weights_and_a_projection_are_no_region():
    projection = torch.nn.Linear(16, 16)
    assert not regions_of(lambda p, v: projection(p @ v), torch.rand(2, N, N), torch.randn(2, N, 16))


@pytest.mark.parametrize(("batch", "is_stored"), [(2, False), (8, True)])
def test_a_look_up_that_a_batch_shares_is_made_once(batch, is_stored):
    def function(q, k, v, table, places):
        return (scores(q, k) + table[places].permute(2, 0, 1)).softmax(-1) @ v

    args = *qkv(batch, 2, N, 16), torch.randn(50, 2), torch.randint(50, (N, N))
    with running_on(Chunks):
        assert_agrees(function, args)
        ((_, tensors, _),) = calls_of(function, *args)
    assert all(x.is_floating_point() for x in tensors) == is_stored


def test_a_maximum_over_lines_keeps_them_apart():
    def function(q, k, v):
        return scores(q, k).view(2, N, SIDE, SIDE).amax(-1).softmax(-1) @ v[:, :SIDE]

    assert {x[:2] for x in tiles(function, qkv(2, N, 16))} <= {(N, SIDE), (SIDE, N)}


def test_blocks_that_are_chosen_by_a_scatter_skip_tiles():
    def function(q, k, v, chosen):
        table = torch.zeros(256, 4, dtype=torch.bool).scatter(-1, chosen, True)
        return scores(q, k).masked_fill(~table.repeat_interleave(64, -1), -math.inf).softmax(-1) @ v

    with running_on(tile_interpreter(block=64)):
        assert_agrees(function, args := (*qkv(1, 256, 16), torch.tensor([0, 3]).expand(256, 2)))
        (kinds,) = sweep_tiles(*calls_of(function, *args)[0]).values()
    assert (kinds == DEAD).sum() == 8


def test_weights_that_no_product_has_made():
    def function(source, target, v):
        return F.leaky_relu(source + target.mT, 0.2).softmax(-1) @ v

    assert tiles(function, (*qkv(2, N, 1)[:2], torch.randn(2, N, 16))) == [(N, N, 1), (N, N, 2)]


def test_heads_that_are_made_by_a_product_for_each_token():
    def function(by_head, by_feature):
        q = (by_head @ by_feature).transpose(0, 1)  # a token has as many entries as there are tokens
        return scores(q, q).softmax(-1) @ q

    assert tiles(function, (torch.randn(N, 9, 2), torch.randn(N, 2, 16))) == [(N, N, 2), (N, N, 5)]
