"""Each op of the table on PyTorch's own OpInfo samples: its meaning in the IR, and that meaning's derivative."""

import itertools
import operator
import re

import pytest
import torch
from torch import fx

from softfuse import compat
from softfuse.algebra.derivatives import differentiate
from softfuse.errors import Unsupported
from softfuse.frontend.aten.table import TABLE, Call, lowering_of
from softfuse.frontend.decompositions import DECOMPOSITIONS
from softfuse.frontend.values import Shapes, Value, without_flat
from softfuse.ir.interpret import run_program
from softfuse.ir.nodes import Buffer, load, position
from softfuse.ir.program import Program, output_of

op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

CPU = torch.device("cpu")
NAMES = {name.partition(".")[0] for name in TABLE}
OTHER_NAMES = {
    "softmax",
    "log_softmax",
    "logsigmoid",
    "layer_norm",
    "vector_norm",
    "cdist",
    "nll_loss",
    "pad",
    "matmul",
}
OTHER_NAMES |= {"__getitem__", "reshape", "to", "conv2d", "cross_entropy", "prelu", "entr", "xlog1py"}
INFOS = [
    x
    for x in op_db
    if x.name.rpartition(".")[2] in NAMES | OTHER_NAMES and not x.name.startswith(("masked.", "sparse"))
]
# These need a large value or make no value of their own, and so are tested in regions.
IN_REGIONS = {"*", "sort", "topk", "kthvalue", "median", "cummax", "cummin", "convolution", "native_dropout"}
IN_REGIONS |= {name for name in NAMES if "_pool" in name}
# The samples of these take forms that are left to PyTorch, or that reach the table under another name.
IN_REGIONS |= {"norm", "roll", "scatter", "searchsorted", "true_divide"}
_MOST_SAMPLES = 6


def interpreted(function, tensors, used, mode="real"):
    graph, shapes = compat.make_fx(function, DECOMPOSITIONS, mode)(*tensors).graph, Shapes({}, None)
    buffers, values = {Buffer("x", tuple(x.shape), x.dtype): x for x in tensors}, {}
    for node, buffer in zip(graph.find_nodes(op="placeholder"), buffers, strict=True):
        dims = tuple(map(shapes.dim, buffer.shape))
        values[node] = Value(load(buffer, map(position, dims)), dims, buffer.dtype)
    for node in (x for x in graph.nodes if x.op not in ("placeholder", "output")):
        args, kwargs = compat.tree_map_only(
            Value, shapes.current, fx.node.map_arg((node.args, node.kwargs), values.get)
        )
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif (lowering := lowering_of(node.target)) and all(x.numel() for x in compat.tree_leaves(node.meta["val"])):
            values[node] = lowering.function(Call(shapes, node.target, node.meta["val"]), *args, **kwargs)
            used.add(node.target.__name__.partition(".")[0])
        else:
            raise Unsupported("is left to PyTorch")
    results = [values[node] for node in graph.output_node().args[0]]
    if None in results:
        raise Unsupported("has a by-product")
    results = map(shapes.current, results)
    return Program(tuple(output_of(without_flat(x.expr), "out", x.dims, x.dtype) for x in results)), buffers


def samples_of(info, dtype):
    """`sample_inputs` gives these too, after a slow search of the stack for the name of the test."""
    torch.manual_seed(0)
    return list(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), 5 * _MOST_SAMPLES))


def as_call(info, sample):
    leaves, structure = compat.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x.detach().clone() for x in leaves if isinstance(x, torch.Tensor)]

    def function(*given):
        given = iter(given)
        first, args, kwargs = compat.tree_unflatten(
            [next(given) if isinstance(x, torch.Tensor) else x for x in leaves], structure
        )
        return compat.tree_leaves(info.op(first, *args, **kwargs))

    return function, tensors


def check(info, sample, used):
    function, tensors = as_call(info, sample)
    if not all(x.numel() and not x.is_complex() for x in (*tensors, *function(*tensors))):
        return
    try:
        program, buffers = interpreted(function, tensors, used)
    except Unsupported:
        return
    learning = [x.clone().requires_grad_(x.is_floating_point() and info.supports_autograd) for x in tensors]
    if info.name.endswith(("nll_loss", "cross_entropy", "with_logits", "margin_loss")):  # which refuse some gradients
        learning[1:] = tensors[1:]
    expected, close = (
        function(*learning),
        {"equal_nan": True, "atol": 1e-9, "rtol": 1e-6, "msg": lambda text: f"{sample}\n{text}"},
    )
    torch.testing.assert_close(run_program(program, dict(buffers), {}, CPU), expected, **close)
    live = [(x, y) for x, y in zip(program.outputs, expected, strict=True) if y.requires_grad]
    wanted = {buffer: x for buffer, x in zip(buffers, learning, strict=True) if x.requires_grad}
    if not live:
        return
    given = {output.buffer: torch.randn_like(x) for output, x in live}
    terms = differentiate([(output, output.buffer) for output, _ in live], wanted)
    found = run_program(Program(tuple(x.output for x in terms)), buffers | given, {}, CPU)
    gradients = torch.autograd.grad(
        [x for _, x in live], list(wanted.values()), list(given.values()), materialize_grads=True
    )
    for buffer, truth in zip(wanted, gradients, strict=True):
        total = sum((x for term, x in zip(terms, found, strict=True) if term.of is buffer), torch.zeros_like(truth))
        torch.testing.assert_close(total[truth.isfinite()], truth[truth.isfinite()], **close)


def test_every_op_of_the_table():
    used, failures = set(), []
    for info in INFOS:
        for dtype in (x for x in (torch.float64, torch.int64, torch.bool) if x in info.supported_dtypes("cpu")):
            samples = samples_of(info, dtype)
            count = _MOST_SAMPLES if dtype.is_floating_point else 2
            for sample in samples[:: max(1, len(samples) // count)]:
                try:
                    check(info, sample, used)
                except Exception as error:
                    failures.append(f"{info.name} {dtype}: {error!r:.600}")
                    break
    assert not failures, "\n".join(failures)
    assert sorted((NAMES & {x.name.rpartition(".")[2] for x in op_db}) - used - IN_REGIONS) == []


def misfits(x):
    """The tensor with one size, its rank or its dtype changed."""
    for dim, size in enumerate(x.shape):
        yield torch.cat([x, x.narrow(dim, 0, 1)], dim)
        yield from (x.narrow(dim, 0, less) for less in {1, size - 1} if 0 < less < size)
    yield from (torch.stack([x, x]), x[0] if x.ndim else x[None], x.float() if x.is_floating_point() else x.short())


def complaint(function, *args):
    try:
        function(*args)
    except (RuntimeError, ValueError, IndexError, AssertionError, Unsupported) as error:
        return error
    return None


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_operands_that_do_not_fit_are_left_to_eager():
    """Fake tensors skip some of its checks, and a kernel would then read out of bounds."""
    refused, failures = 0, []
    for info in (x for x in INFOS if torch.float64 in x.supported_dtypes("cpu")):
        calls = [as_call(info, sample) for sample in samples_of(info, torch.float64)]
        calls = [(function, xs) for function, xs in calls if len(xs) > 1 and all(0 < x.numel() < 3000 for x in xs)]
        for function, tensors in calls[:: max(1, len(calls) // _MOST_SAMPLES)]:
            for given in ([*tensors[:at], y, *tensors[at + 1 :]] for at, x in enumerate(tensors) for y in misfits(x)):
                eager = complaint(function, *given)
                if eager is None or re.search(
                    "out of .*bounds|index out of range|^out of range", str(eager)
                ):  # seen at run time
                    continue
                refused += 1
                if complaint(interpreted, function, given, set(), "fake") is None:
                    failures.append(f"{info.name} of {[tuple(x.shape) for x in given]}: {eager!r:.100}")
    assert refused > 1000 and not failures, "\n".join(failures)
