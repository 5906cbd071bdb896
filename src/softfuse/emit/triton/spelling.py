"""How dtypes, constants and elementwise ops are written in Triton."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import torch

from softfuse.emit.triton.functions import FUNCTIONS
from softfuse.ir.nodes import BOOL, DOUBLE, FLOAT, OF_NORMAL, QUICK, ROUGH, Node
from softfuse.ir.text import dtype_name
from softfuse.tile.integers import power_of_two_divisor

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
SPELLING = (
    {op: f"({{0}} {sign} {{1}})" for op, sign in _SIGNS.items()}
    | {op: f"tl.{op}({{0}})" for op in ("abs", "exp", "exp2", "log", "log2", "erf", "sin", "cos", "floor", "ceil")}
    | {op: f"libdevice.{op}({{all}})" for op in ("expm1", "log1p", "tanh", "atan", "pow", "fmod")}
    | {
        op: f"{op}({{all}})"
        for op in ("floordiv", "mod", "logsigmoid", "sign", "shift_left", "shift_right", "scramble", "mingle")
    }
    | dict.fromkeys(("maximum", "at_least"), "tl.maximum({all}, tl.PropagateNan.ALL)")
    | dict.fromkeys(("minimum", "at_most"), "tl.minimum({all}, tl.PropagateNan.ALL)")
    | {"neg": "(-{0})", "not": "(~{0})", "where": "tl.where({all})", "round": "libdevice.rint({0})"}
    | {"widen": "{0}", "fma": "tl.fma({all})"}
    # Plain `/` and `sqrt` are approximate in float32, which a later floor or comparison could show.
    | {"div": "tl.div_rn({all})", "sqrt": "tl.sqrt_rn({0})", "sigmoid": "tl.sigmoid({0})"}
)
_CALLED = re.compile(r"\b(\w+)[(,]")
_IN_FLOAT64 = {"div": "({0} / {1})", "sqrt": "tl.sqrt({0})"}
_IN_FLOAT32 = {op: f"{op}32({{0}})" for op in ("exp", "sigmoid")}
_ON_BOOLEANS = {"maximum": "({0} | {1})", "minimum": "({0} & {1})", "lt": "(~{0} & {1})", "le": "(~{0} | {1})"}

HELPERS = FUNCTIONS | {
    "mod": """
@triton.jit
def mod(a, b):
    b = tl.where(b == 0, 1, b)
    return a - floordiv(a, b) * b
""",
    "floordiv": '''
@triton.jit
def floordiv(a, b):
    """Rounds down. Triton's `//` rounds towards zero, and its optimiser takes a dividend never to be negative."""
    size, flip = tl.where(b == 0, 1, tl.abs(b)), -(a < 0).to(a.dtype)
    quotient = ((a ^ flip) // size) ^ flip
    return tl.where(b < 0, -quotient - (quotient * size != a).to(a.dtype), quotient)
''',
    "logsigmoid": """
@triton.jit
def logsigmoid(x):
    return tl.minimum(x, 0.0) - libdevice.log1p(tl.exp(-tl.abs(x)))
""",
    "scan_in_order": '''
@triton.jit
def scan_in_order(x, combine: tl.constexpr, REVERSE: tl.constexpr, LEVELS: tl.constexpr):
    """Along rows. Unlike `tl.associative_scan`, it groups the terms alike however the tile is laid out."""
    for level in tl.static_range(LEVELS):
        runs = x.reshape([x.shape[0], x.shape[1] >> level + 1, 2 << level])
        rank = (tl.arange(0, 2 << level) ^ (REVERSE * ((2 << level) - 1)))[None, None, :]
        first_half = tl.sum(tl.where(rank == (1 << level) - 1, runs, 0.0), 2, keep_dims=True)
        x = tl.where(rank >= 1 << level, combine(first_half, runs), runs).reshape(x.shape)
    return x
''',
    "plus": """
@triton.jit
def plus(a, b):
    return a + b
""",
    "logaddexp": """
@triton.jit
def logaddexp(a, b):
    gap = tl.where(a == b, 0.0, a - b)
    return tl.maximum(a, b, tl.PropagateNan.ALL) + libdevice.log1p(tl.exp(-tl.abs(gap)))
""",
    "rounded_off": '''
@triton.jit
def rounded_off(x):
    """What rounding to bfloat16 takes away."""
    return x - x.to(tl.bfloat16).to(tl.float32)
''',
    "round_to_bfloat16": '''
@triton.jit
def round_to_bfloat16(x):
    """One instruction, which packs it above a zero."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)
''',
    "choose": '''
@triton.jit
def choose(condition, x, y):
    """As `tl.where`, which LLVM would repeat for each part of a condition."""
    x, y = tl.cast(x, tl.float32), tl.cast(y, tl.float32)
    return tl.inline_asm_elementwise("selp.f32 $0, $1, $2, $3;", "=f,f,f,b", [x, y, condition], tl.float32, True, 1)
''',
    "singly": '''
@triton.jit
def singly(x):
    """A move that costs nothing. Without it LLVM compares whole vectors, and packs and unpacks the answers as bits."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x.to(tl.int32)], tl.int32, True, 1)
''',
    "untraced": '''
@triton.jit
def untraced(x):
    """A move that costs nothing, and hides from Triton where a value came from."""
    if x.dtype == tl.float64:
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [x], tl.float64, False, 1)
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, False, 1)
''',
    "sign": """
@triton.jit
def sign(x):
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
""",
    "shift_left": """
@triton.jit
def shift_left(a, n):
    return tl.where((n & 63) == n, a << (n & 63), 0)
""",
    "shift_right": """
@triton.jit
def shift_right(a, n):
    return a >> tl.where((n & 63) == n, n, 63)
""",
    "scramble": """
@triton.jit
def scramble(seed):
    x = seed.to(tl.uint32) * 0x7FEB352D
    return ((x ^ (x >> 15)) * 0x846CA68B >> 2).to(seed.dtype)
""",
    "mingle": """
@triton.jit
def mingle(a, b):
    return (a.to(tl.uint32) * b.to(tl.uint32) >> 2).to(a.dtype)
""",
    "max_with_nan": """
@triton.jit
def max_with_nan(x, axis: tl.constexpr):
    return tl.reduce(x, axis, greater_or_nan, keep_dims=False)
""",
    "greater_or_nan": """
@triton.jit
def greater_or_nan(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)
""",
    "across": '''
@triton.jit
def across(first, lanes, step):
    """first + lanes * step, along a tile. A thread's own bits go first: the rest are constants, in no register."""
    return (first + (lanes & 6) * step) + (lanes & ~6) * step
''',
    "next_tile": '''
@triton.jit
def next_tile(wanted, start, COUNT: tl.constexpr):
    """The first tile from `start` on that is wanted, or COUNT."""
    tiles = tl.arange(0, COUNT)
    return tl.min(tl.where(wanted & (tiles >= start), tiles, COUNT), 0)
''',
    "add_in_runs": '''
@triton.jit
def add_in_runs(pointers, x):
    """Adds x to memory. A thread first sums those of its own numbers that go to one address, as neighbours often do."""
    add_folded(by_thread(pointers), by_thread(x))
''',
    "by_thread": '''
@triton.jit
def by_thread(x):
    """A line for the numbers that a matrix instruction leaves in each thread."""
    pieces = x.reshape([x.shape[0] // 16, 2, 8, x.shape[1] // 8, 4, 2])
    return pieces.permute((0, 2, 4, 1, 3, 5)).reshape([x.shape[0] * 2, x.shape[1] // 2])
''',
    "add_folded": """
@triton.jit
def add_folded(pointers, x):
    if x.shape[1] == 1:
        tl.atomic_add(pointers, x, x != 0, sem="relaxed")
    else:
        kept, other = pointers.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        a, b = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        differ = kept.to(tl.int64) != other.to(tl.int64)
        tl.atomic_add(other, b, differ & (b != 0), sem="relaxed")
        add_folded(kept, tl.where(differ, a, a + b))
""",
    "add_diagonals": '''
@triton.jit
def add_diagonals(corner, down, x, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds x[r, c] to corner[(r - c) * down], with one atomic for each diagonal instead of each element."""
    r, c = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    source = (r + c[None, :]) % COLUMNS
    turned = tl.gather(x, source, 1)
    for wraps in tl.static_range((ROWS + 2 * COLUMNS - 2) // COLUMNS):
        offset = wraps * COLUMNS - c
        total = tl.sum(tl.where(r - source == offset[None, :], turned, 0.0), 0)
        tl.atomic_add(corner + offset * down, total, (offset < rows) & (-offset < columns), sem="relaxed")
''',
}


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype_name(dtype)}"


def bare_literal(node: Node) -> str:
    number = node.attr
    if node.dtype == FLOAT and not 1e-30 < abs(number) < 1e30:
        number = torch.tensor(number, dtype=DOUBLE).float().item()
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def helpers_for(body: str, helpers: Mapping[str, str] = HELPERS) -> list[str]:
    """A helper may call those that follow it."""
    found: list[str] = []
    called = set(_CALLED.findall(body))
    for name, text in helpers.items():
        if name in called:
            found.append(text)
            called.update(_CALLED.findall(text))
    return found


def takes_bare_literals(node: Node) -> bool:
    """A Python number takes the dtype of the tensor that it meets in an operator."""
    values = node.args[1:] if node.op == "where" else node.args
    ordinary = all(x.dtype in (FLOAT, torch.int32) and not 0 < abs(x.number or 0) < 1e-30 for x in values)
    return ordinary and not any(map(is_negative_zero, values)) and (node.op in _SIGNS or node.op == "where")


def is_negative_zero(node: Node) -> bool:
    """Triton takes that literal for 0."""
    return node.dtype.is_floating_point and node.number == 0 and math.copysign(1, node.number) < 0


def spell_compound_mask(node: Node, args: list[str]) -> str:
    """Keeps LLVM from rearranging a mask of several parts. One of a single part takes fewer registers without that."""
    if node.op == "where" and node.dtype == FLOAT:
        return f"choose({', '.join(args)})"
    if node.dtype == BOOL and node.args[0].dtype == torch.int32:
        args = [text if arg.op == "const" else f"singly({text})" for arg, text in zip(node.args, args, strict=True)]
    return spell(node, args)


def spell(node: Node, args: list[str]) -> str:
    x = node.args[0]
    if node.op == "cast":
        return f"({args[0]} != 0)" if node.dtype == BOOL else f"{args[0]}.to({triton_type(node.dtype)})"
    if node.op == "narrow" and (node.attr, node.dtype) == (torch.bfloat16, FLOAT) and len(node.axes) > 1:
        return f"round_to_bfloat16({args[0]})"
    if node.op == "neg" and node.dtype.is_floating_point:  # Triton's own is 0 - x: an instruction, and never -0
        return f"({args[0]} * -1.0)"
    if n := power_of_two_divisor(node):
        return f"({args[0]} >> {n.bit_length() - 1})" if node.op == "floordiv" else f"({args[0]} & {n - 1})"
    if node.op == "narrow":
        return f"{args[0]}.to({triton_type(node.attr)}).to({triton_type(node.dtype)})"
    if node.attr in (ROUGH, QUICK, OF_NORMAL) and node.dtype == FLOAT:
        return _spell_approximation(node, args)
    special = {BOOL: _ON_BOOLEANS, FLOAT: _IN_FLOAT32, DOUBLE: _IN_FLOAT64}.get(x.dtype, {})
    return special.get(node.op, SPELLING[node.op]).format(*args, all=", ".join(args))


def _spell_approximation(node: Node, args: list[str]) -> str:
    if node.attr == OF_NORMAL and node.op == "div" and node.args[0].number == 1:
        return f"reciprocal({args[1]})"
    names = [f"{QUICK}_{node.op}_of_normal", f"{QUICK}_{node.op}"] if node.attr == OF_NORMAL else []
    name = next((x for x in names if x in FUNCTIONS), f"{node.attr}_{node.op}")
    return f"{name}({', '.join(args)})"
