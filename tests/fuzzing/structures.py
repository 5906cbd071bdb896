"""Random regions over named axes, in which any tensor may lack any axis, repeat along it, or have it elsewhere.

An argument's name ends in its axes. Along one in upper case its stride is 0, and a `1` is a dimension of that size.
"""

import math
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fuzzing.programs import LAYOUTS, Case

AXES = "bhgijde"  # batch, heads, groups, rows, columns, depth, width
BATCHES = [(2, 2, 1), (1, 2, 2), (2, 1, 2), (2, 2, 2), (2, 3, 1), (1, 2, 3), (3, 1, 1), (1, 4, 1), (1, 1, 1)]
LENGTHS = [33, 32, 34, 40, 47, 63, 64, 65, 66, 70, 96, 100, 129, 16, 3, 1]
FEATURES = [4, 2, 3, 8, 16, 17, 1, 32]
LARGEST = 150_000  # elements of one value. The tile interpreter takes minutes over millions

PAIRINGS = ["{0} * {1}", "{0} - {1}", "({0} + {1}).tanh()", "({0} - {1}).square() / 4", "({0} - {1}).abs()"]
FUNCTIONS = ["{0} * 0.5", "-{0}", "{0}.tanh() * 3", "{0}.sigmoid()", "{0}.relu()", "{0}.sin()", "F.softplus({0})"]
JOINS = ["{0} + {1}", "{0} * {1}", "{1} - {0}", "{0} / (1 + {1}.abs())", "{0}.maximum({1})", "{0} * {1}.sigmoid()"]
POSITIONS = [
    "{1} <= {0}", "{1} >= {0} - {n}", "({0} - {1}).abs() <= {n}", "{0} // {n} == {1} // {n}", "({0} + {1}) % 3 != 1",
    "{0} != {1}", "{1} <= {0} * {n}",
]  # fmt: skip
FILLS = ["{0} * {1}", "torch.where({1}, {0}, 0)", "{0}.masked_fill(~{1}, 0.5)", "{0} + {1}"]
HIDINGS = [
    "torch.where({1}, {0}, -math.inf)", "{0} + torch.where({1}, 0, -math.inf).to({0}.dtype)",
    "torch.where({1}, {0}, -1e4)", "{0}.masked_fill(~{1}, torch.finfo({0}.dtype).min)",
]  # fmt: skip
EXTREMES = ["{0}.logsumexp({dims}, {keep})", "{0}.amax({dims}, {keep})", "{0}.max({dim}, {keep}).values"]
REDUCTIONS = [
    "{0}.sum({dims}, {keep})", "{0}.sum({dims}, {keep}) / 8", "{0}.mean({dims}, {keep})", *EXTREMES,
    "{0}.amin({dims}, {keep})", "{0}.var({dims}, correction=0, keepdim={keep})", "{0}.norm(2, {dims}, {keep})",
]  # fmt: skip
NORMALISERS = [
    "{0}.softmax({dim})", "{0}.softmax({dim})", "({0} - {0}.logsumexp({dims}, True)).exp()", "{0}.sigmoid()",
    "(e := ({0} - {0}.amax({dims}, True)).exp()) / e.sum({dims}, True)", "({0} - {0}.amax({dims}, True)).exp()",
]  # fmt: skip
SCANS = ["{0}.cumsum({dim}) / 8", "{0}.logcumsumexp({dim})", "{0}.log_softmax({dim})", "{0}.flip({dims})"]


class Structure(Case):
    __slots__ = ()

    def function(self):
        scope = {"torch": torch, "F": F, "math": math} | dict(zip(AXES.upper(), self.sizes, strict=True))
        exec(self.source, scope)
        return scope["region"]

    def arguments(self):
        generator, sizes = torch.Generator().manual_seed(self.seed), dict(zip(AXES, self.sizes, strict=True))

        def argument(role, axes, layout):
            x = torch.randn([sizes.get(axis, 1) for axis in axes], generator=generator)
            x = x > -0.8 if role == "mask" else (x * (self.gain if role == "q" else 1)).to(self.dtype)
            return (LAYOUTS[layout](x) if axes else x).expand([sizes.get(axis.lower(), 1) for axis in axes])

        names = re.findall(r"([a-z]+)\d+_(\w*)", self.source.partition("\n")[0])
        return tuple(argument(*name, layout) for name, layout in zip(names, self.layouts, strict=True))


class Term(NamedTuple):
    text: str
    axes: str

    @property
    def named(self):
        return self.axes.replace("1", "")


def _among(axes, allowed):
    return "".join(axis for axis in axes if axis in allowed)


def _without(axes, unwanted):
    return "".join(axis for axis in axes if axis not in unwanted)


def _aligned(term, axes):
    """Its text, with the dimensions where broadcasting against `axes` needs them."""
    text, own = term
    if own.lstrip("1") == "".join(x if x in own else "1" for x in axes).lstrip("1") and len(own) <= len(axes):
        return text
    if "1" in own:
        text, own = f"{text}.squeeze({tuple(n for n, x in enumerate(own) if x == '1')})", term.named
    if (order := _among(axes, own)) != own:
        text += f".permute({', '.join(str(own.index(x)) for x in order)})"
    index = ", ".join(":" if x in own else "None" for x in axes).lstrip("None, ")
    return f"{text}[{index}]" if "None" in index else text


def _expanded(term, axes):
    return f"{_aligned(term, axes)}.expand({', '.join(axes.upper())})" if axes else _aligned(term, axes)


def _positions(axis):
    return Term(f"torch.arange({axis.upper()})", axis)


class Writer:
    """Each method adds lines to a program, and returns the term that they give."""

    def __init__(self, pick, sizes):
        self.pick, self.sizes = pick, dict(zip(AXES, sizes, strict=True))
        self.arguments, self.inputs, self.lines, self.earlier = [], [], [], []
        self.largest = 0

    def one_in(self, n):
        return self.pick(range(n)) == n - 1

    def some(self, axes, n=2):
        return "".join(axis for axis in axes if self.one_in(n))

    def ordered(self, axes):
        left = list(_among(AXES, axes))
        return "".join(left.pop(self.pick(range(len(left)))) for _ in left[:]) if self.one_in(3) else "".join(left)

    def let(self, text, axes):
        self.largest = max(self.largest, math.prod(self.sizes.get(axis, 1) for axis in axes))
        self.lines.append(f"t{len(self.lines)} = {text}")
        return Term(f"t{len(self.lines) - 1}", axes)

    def joined(self, forms, *terms):
        named = "".join(term.named for term in terms)
        axes = self.ordered(named) if _without(named, terms[0].axes) else terms[0].named
        texts = [_aligned(term, axes) for term in terms]
        if "masked_fill" in (form := self.pick(forms)) and len(terms[0].named) < len(axes):
            texts[0] = _expanded(terms[0], axes)
        return self.let(form.format(*texts, n=self.pick(range(1, 71))), axes)

    def renamed(self, term, pair):
        """The same tensor in another role, where two axes are equally long."""
        is_square = self.sizes[pair[0]] == self.sizes[pair[1]]
        return Term(term.text, term.axes.translate(str.maketrans(pair, pair[::-1]))) if is_square else term

    def operand(self, role, usual, optional="bhg"):
        known = [x for x in self.inputs + self.earlier if ("mask" in x.text) == (role == "mask")]
        known += [self.renamed(x, "ij") for x in known]
        known += [self.renamed(x, "de") for x in known]
        if (fitting := [x for x in known if set(x.named) - set(optional) == set(usual)]) and self.one_in(3):
            return self.pick(fitting)
        axes = self.ordered(_without(usual, self.some(usual, 12)) + self.some(optional))
        if self.one_in(8):
            at = self.pick(range(len(axes) + 1))
            axes = f"{axes[:at]}1{axes[at:]}"
        name = f"{role}{len(self.arguments)}_" + "".join(x.upper() if self.one_in(12) else x for x in axes)
        self.arguments.append(name)
        self.inputs.append(term := Term(name, axes))
        return self.repeated(term, usual + optional) if self.one_in(6) else term

    def repeated(self, term, more):
        axes = self.ordered(term.named + self.some(more))
        return Term(_expanded(term, axes), axes)

    def mask(self, axes):
        if self.one_in(3):
            mask = self.operand("mask", "", axes + "ij")
        elif self.one_in(5):
            mask = self.joined(["{0} < {n}", "{0} >= {n}"], _positions(self.pick("jji")))
        else:
            pair = self.pick(["ij", "ij", "ij", "ij", "ji", self.pick("bhg") + "j", "i" + self.pick(AXES)])
            mask = self.joined(POSITIONS, *map(_positions, pair))
        return self.joined(["{0} & {1}", "{0} | {1}"], mask, self.mask(axes)) if self.one_in(5) else mask

    def along(self, forms, term, axes=None):
        """Applies one of `forms` along some of its axes, and gives the text, those dimensions and `keepdim`."""
        axes = axes or self.pick(["j", "j", "i", "ij", "", ""]) + self.some(term.axes, self.pick([3, 20]))
        dims = tuple(n for n, x in enumerate(term.axes) if x in axes) or tuple(range(len(term.axes)))
        if "{dim}" in (form := self.pick(forms)) and dims:
            dims = (self.pick(dims),)
        keep = self.one_in(2)
        return form.format(term.text, dims=dims or (0,), dim=dims[0] if dims else 0, keep=keep), dims, keep

    def reduced(self, forms, term, axes=None):
        text, dims, keep = self.along(forms, term, axes)
        return self.let(text, "".join("1" * keep if n in dims else x for n, x in enumerate(term.axes)))

    def product(self, a, b, summed):
        both, way = a.named + b.named, self.pick(["matmul", "matmul", "einsum", "einsum", "broadcast"])
        if not _among(summed, both):
            return self.joined(["{0} * {1}"], a, b)
        if way == "broadcast":
            return self.reduced(["{0}.sum({dims}, {keep})"], self.joined(["{0} * {1}"], a, b), summed)
        if way == "einsum" or len(summed) > 1:
            axes = self.ordered(_without(both, summed))
            operands = ", ".join(_aligned(x, x.named) for x in (a, b))
            return self.let(f"torch.einsum('{a.named},{b.named}->{axes}', {operands})", axes)
        rows, columns = ((_among("ijdeghb", _without(x.named, y.named + summed)) + "1")[0] for x, y in ((a, b), (b, a)))
        batch = self.ordered(_without(both, rows + columns + summed))
        a, b = (x if summed in x.axes else Term(_expanded(x, x.named + summed), x.named + summed) for x in (a, b))
        left, right = _aligned(a, batch + rows + summed), _aligned(b, batch + summed + columns)
        left = f"torch.atleast_2d({left})" if a.named == summed else left
        return self.let(f"{left} @ {right}", batch + rows + columns)

    def scores(self):
        q, k = self.operand("q", "id"), self.operand("k", "jd")
        if not self.one_in(3):
            s = self.product(q, k, "d" + self.some("hg", 12))
            return self.let(f"{s.text} * D**-0.5", s.axes) if self.one_in(2) else s
        s = self.joined(PAIRINGS, q, k)
        return self.reduced(REDUCTIONS[:3], s, "d") if "d" in s.axes else s

    def start(self):
        way = self.pick(["scores"] * 5 + ["outer", "mask"])
        if way == "outer":
            return self.joined(PAIRINGS, self.operand("q", "i"), self.operand("k", "j"))
        return self.scores() if way == "scores" else self.masked(FILLS, self.operand("q", self.pick(["i", "j", ""])))

    def masked(self, forms, s):
        return self.joined(forms, s, self.mask(_among(s.axes, "bhg") + self.some("bhg", 6)))

    def edited(self, s):
        self.earlier.append(s)
        way = self.pick(["bias", "statistic"] * 2 + ["function", "mask", "scan", "weights", "layout", "other"])
        if way == "function":
            return self.joined(FUNCTIONS, s)
        if way == "bias":
            return self.joined(JOINS, s, self.operand("bias", "", "bhgij"))
        if way == "mask":
            return self.masked(FILLS, s)
        if way == "statistic":
            self.earlier.append(statistic := self.reduced(REDUCTIONS, self.pick([s, s, *self.earlier])))
            return self.joined(JOINS, s, statistic)
        if way == "scan":
            return self.let(self.along(SCANS, s)[0], s.axes)
        if way == "weights":
            return self.weights(s)
        if way == "layout":
            return self.let(*self.repeated(s, "bhgij"))
        other = self.start() if self.one_in(2) else self.pick(self.earlier)
        return self.joined(JOINS, s, self.renamed(other, "ij") if self.one_in(2) else other)

    def weights(self, s):
        s = self.masked(HIDINGS, s) if self.one_in(2) else s
        return self.let(self.along(NORMALISERS, s)[0], s.axes)

    def result(self, s):
        way = self.pick(["values"] * 4 + ["reduction"] * 3 + ["masked", "hidden", "earlier"])
        if way == "values":
            side = self.pick("jjji")
            return self.product(s, self.operand("v", side + self.pick("eeed")), side + self.some("bhgi", 16))
        if way == "masked":
            return self.reduced(REDUCTIONS[:3], self.masked(FILLS, s))
        if way == "hidden":
            return self.reduced(EXTREMES, self.masked(HIDINGS, s))
        return self.reduced(REDUCTIONS, s if way == "reduction" else self.pick([s, *self.earlier]))

    def source(self):
        results = []
        for _ in range(self.pick([1, 1, 1, 2])):  # the second may take the first's result as an operand
            s = self.start()
            for _ in range(self.pick(range(4))):
                s = self.edited(s)
            if self.one_in(6):
                results.append(self.reduced(["{0}.argmax({dim}, {keep})"], s))
            if not self.one_in(3):
                self.earlier.append(s)
                s = self.weights(s)
            s = self.edited(s) if self.one_in(4) else s
            results += (found := [self.result(s) for _ in range(self.pick([1, 1, 2, 3]))])
            self.earlier = found
        lines = [*self.lines, f"return {', '.join(x.text for x in results)}"]
        return f"def region({', '.join(self.arguments)}):\n" + "".join(f"    {line}\n" for line in lines)


def structure_by(pick):
    """`pick` chooses one of a list. Simpler choices come first, so that a failure shrinks."""
    rows, depth = pick(LENGTHS), pick(FEATURES)
    sizes = (*pick(BATCHES), rows, pick([rows, pick(LENGTHS)]), depth, pick([depth, pick(FEATURES)]))
    writer = Writer(pick, sizes)
    source, count = writer.source(), len(writer.arguments)
    if writer.largest > LARGEST:
        return structure_by(pick)
    return Structure(
        source,
        sizes,
        pick([torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16]),
        tuple(pick(["contiguous"] * 3 + ["transposed", "strided", "offset"]) for _ in range(count)),
        pick([1.0] * 6 + [10.0, 0.0]),
        pick(range(1000)),
        tuple(n for n in range(count) if writer.one_in(4)),
    )
