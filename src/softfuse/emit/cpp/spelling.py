"""How dtypes, constants and elementwise ops are written in C++."""

from __future__ import annotations

import math

import torch

from softfuse.ir.nodes import BOOL, DOUBLE, FLOAT, INT, Node
from softfuse.ir.ops import OPS

ELEMENT = {FLOAT: "float", DOUBLE: "double", INT: "i64", torch.int32: "i32", BOOL: "i32"}
VECTOR = {FLOAT: "vf", DOUBLE: "vd", INT: "vl", torch.int32: "vi", BOOL: "vi"}
STORED = ELEMENT | {
    BOOL: "boolean", torch.bfloat16: "bfloat16", torch.float16: "float16",
    torch.int16: "short", torch.int8: "signed char", torch.uint8: "unsigned char",
}  # fmt: skip

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OTHER_NAMES = {"at_least": "maximum", "at_most": "minimum", "round": "rint"}
SPELLING = (
    {op: _OTHER_NAMES.get(op, op) + "({all})" for op in OPS}
    | {op: f"({{0}} {sign} {{1}})" for op, sign in _SIGNS.items()}
    | {"neg": "(-{0})", "not": "(~{0})", "widen": "{0}"}
)


def literal(node: Node) -> str:
    number = node.attr
    if node.dtype == BOOL:
        return "-1" if number else "0"
    if not node.dtype.is_floating_point:
        text = f"{number + 1}LL - 1" if number == torch.iinfo(INT).min else str(number)
        return f"i64({text})" if node.dtype == INT else f"i32({text})" if number == -(2**31) else text
    number = torch.tensor(number, dtype=DOUBLE).to(node.dtype).item() if abs(number) > 1e38 else number
    if not math.isfinite(number):
        text = "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "-INF"
        return text if node.dtype == FLOAT else f"double({text})"
    return f"{number!r}f" if node.dtype == FLOAT else repr(number)


def spell(node: Node, args: list[str]) -> str:
    x, vector = node.args[0], VECTOR[node.dtype]
    if node.op == "cast":
        if node.dtype == BOOL:
            return f"ne({args[0]}, {VECTOR[x.dtype]}{{}})"
        return f"as<{vector}>({args[0]}{' & 1' if x.dtype == BOOL else ''})"
    if node.op == "narrow":
        if node.dtype.is_floating_point:
            return f"round_to_{STORED[node.attr]}({args[0]})"
        return f"as<{vector}>(Stored<{STORED[node.attr]}>::pack({args[0]}))"
    if x.dtype == BOOL and node.op in ("maximum", "minimum", "lt", "le"):  # true is -1
        return {"maximum": "({0} | {1})", "minimum": "({0} & {1})", "lt": "(~{0} & {1})", "le": "(~{0} | {1})"}[
            node.op
        ].format(*args)
    return SPELLING[node.op].format(*args, all=", ".join(args))
