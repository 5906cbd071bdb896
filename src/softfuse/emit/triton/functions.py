"""Elementary functions in float32 that have no branch. `algebra/quick.py` says where they are used.

The polynomials are minimax fits. tests/test_quick.py bounds the errors, with the worst that PTX allows an instruction.
"""

from __future__ import annotations


def _instruction(name: str, opcode: str, note: str) -> str:
    return f'''
@triton.jit
def {name}(x):
    """{note}"""
    return tl.inline_asm_elementwise("{opcode}.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
'''


INSTRUCTIONS = {
    "reciprocal": ("rcp.approx.ftz", "Within one unit in the last place."),
    "rough_tanh": ("tanh.approx", "To 11 bits."),
    "quick_log2": ("lg2.approx", "To 22 bits, which near 1 count from the point."),
    "quick_log2_of_normal": ("lg2.approx.ftz", "To 22 bits, which near 1 count from the point."),
    "quick_sqrt": ("sqrt.approx", "To 23 bits."),
    "quick_sqrt_of_normal": ("sqrt.approx.ftz", "To 23 bits."),
    "sine": ("sin.approx.ftz", "To 20 bits from the point, within a turn of 0."),
    "cosine": ("cos.approx.ftz", "To 20 bits from the point, within a turn of 0."),
}

FUNCTIONS = {
    "quick_div": '''
@triton.jit
def quick_div(a, b):
    """Scaled, so that neither the divisor nor its reciprocal is denormal."""
    scale = tl.where(tl.abs(b) < 1e-30, 16777216.0, 0.25)
    return quotient(a * scale, b * scale)
''',
    "quick_div_of_normal": """
@triton.jit
def quick_div_of_normal(a, b):
    return quotient(a * 0.25, b * 0.25)
""",
    "quotient": '''
@triton.jit
def quotient(a, b):
    """Corrected by its remainder, and so exact wherever it can be. A zero or an infinity needs no correction."""
    inverse = reciprocal(b)
    first = a * inverse
    second = tl.fma(tl.fma(first * -1.0, b, a), inverse, first)
    return tl.where((second < first) | (second > first), second, first)
''',
    "quick_log": """
@triton.jit
def quick_log(x):
    return quick_log2(x) * 0.693147181
""",
    "quick_log_of_normal": """
@triton.jit
def quick_log_of_normal(x):
    return quick_log2_of_normal(x) * 0.693147181
""",
    "quick_log1p": """
@triton.jit
def quick_log1p(x):
    near = tl.fma(tl.fma(tl.fma(x, -0.251138985, 0.334397972), x, -0.499998868), x, 1.0) * x
    return tl.where(tl.abs(x) < 0.08, near, quick_log2_of_normal(x + 1.0) * 0.693147181)
""",
    "quick_logsigmoid": """
@triton.jit
def quick_logsigmoid(x):
    t = tl.exp2(tl.abs(x) * -1.44269504)
    y = tl.fma(tl.fma(tl.fma(t, -0.0145883197, 0.0678512082), t, -0.151027709), t, 0.236113444)
    y = tl.fma(tl.fma(tl.fma(y, t, -0.331404269), t, 0.499907464), t, -1.0)
    return tl.fma(y, t, tl.minimum(x, 0.0))
""",
    "quick_expm1": """
@triton.jit
def quick_expm1(x):
    near = tl.fma(tl.fma(tl.fma(x, 0.0416499637, 0.166909412), x, 0.500001431), x, 1.0) * x
    return tl.where(tl.abs(x) < 0.1875, near, tl.exp2(x * 1.44269504) - 1.0)
""",
    "quick_tanh": """
@triton.jit
def quick_tanh(x):
    near = tl.fma(tl.fma(x * x, 0.128764197, -0.333245724), x * x, 1.0) * x
    far = tl.fma(reciprocal(tl.exp2(tl.abs(x) * 2.88539008) + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) < 0.25, near, libdevice.copysign(far, x))
""",
    "quick_erf": """
@triton.jit
def quick_erf(x):
    size = tl.minimum(tl.abs(x), 4.25, tl.PropagateNan.ALL)
    near = tl.fma(tl.fma(x * x, 0.110351555, -0.376068264), x * x, 1.12837899) * x
    y = tl.fma(tl.fma(tl.fma(size, 0.000306571019, -0.00462960824), size, 0.0330321155), size, -0.151949868)
    far = 1.0 - tl.exp2(tl.fma(tl.fma(tl.fma(y, size, -0.916992307), size, -1.62820828), size, 2.47272037e-05))
    return tl.where(size < 0.25, near, libdevice.copysign(far, x))
""",
    "quick_atan": """
@triton.jit
def quick_atan(x):
    is_far = tl.abs(x) > 1.0
    t = tl.where(is_far, reciprocal(x), x)
    y = tl.fma(tl.fma(tl.fma(t * t, 0.00810635835, -0.0377966948), t * t, 0.0848410204), t * t, -0.135445759)
    y = tl.fma(tl.fma(tl.fma(y, t * t, 0.198978737), t * t, -0.333284914), t * t, 1.0) * t
    return tl.where(is_far, tl.where(x < 0.0, -1.57079633, 1.57079633) - y, y)
""",
    "quick_sin": """
@triton.jit
def quick_sin(x):
    near = tl.fma(tl.fma(x * x, 0.00826433022, -0.166661307), x * x, 1.0) * x
    return tl.where(tl.abs(x) < 0.5, near, sine(within_a_turn(x)))
""",
    "quick_cos": """
@triton.jit
def quick_cos(x):
    return cosine(within_a_turn(x))
""",
    "within_a_turn": '''
@triton.jit
def within_a_turn(x):
    """Adding 1.5 * 2^23 rounds to a whole number."""
    turns = tl.fma(x, 0.159154943, 12582912.0) - 12582912.0
    return tl.fma(turns, 1.74845553e-07, tl.fma(turns, -6.28318548, x))
''',
    "exp32": '''
@triton.jit
def exp32(x):
    """As `tl.exp`, without the three instructions that it spends on denormal results."""
    return tl.exp2(x * 1.4426950408889634)
''',
    "sigmoid32": """
@triton.jit
def sigmoid32(x):
    return reciprocal(1.0 + tl.exp2(x * -1.4426950408889634))
""",
} | {name: _instruction(name, *how) for name, how in INSTRUCTIONS.items()}
