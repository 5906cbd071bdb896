"""The small steps between Hopper's sweeps."""

import pytest
import torch
from backends import running_on, tile_interpreter
from oracle import assert_agrees, leaves, regions_of
from programs import scores
from test_terms import LENGTH, attention, near_and_far, paired_heads

from softfuse.ir.axes import hinted_extent
from softfuse.ir.program import Program
from softfuse.ir.transform import walk
from softfuse.plan.target import HOPPER

WEIGHTS = {
    "with gains": near_and_far,
    "zeroed": lambda q, k, gain: scores(q, k).softmax(-1).where(k[:, None, :, 0] > 0, 0),
    "every other head": paired_heads,
    "some rows": lambda q, k, gain: scores(q, k)[:, 7:-9].softmax(-1),
    "every third row": lambda q, k, gain: scores(q, k)[:, 2::3].softmax(-1),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_pytorch_touches_no_matrix(name):
    function, args = attention(WEIGHTS[name], torch.bfloat16)
    with running_on(tile_interpreter(HOPPER, block=64)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        steps = [x for x in (*variant.forward.steps, *variant.backward().executable.steps) if isinstance(x, Program)]
    assert all(hinted_extent(node.axes) <= 2 * LENGTH for step in steps for node in walk(step.values))


def test_no_result_is_saved_both_with_and_without_its_factor():
    function, args = attention(near_and_far)
    with running_on(tile_interpreter(block=64)):
        (variant,) = regions_of(function, *leaves(args))
    assert sum(buffer.shape[-1] == args[2].shape[-1] for buffer in variant.derived.saved) == 2
