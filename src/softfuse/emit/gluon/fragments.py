"""Printed functions that are fast because of where a matrix instruction leaves each number: see `plan/fragments.py`.

They only reshape, split and gather, so their values do not depend on that. A module has those that it calls.
"""

FRAGMENT_HELPERS = {
    "slice_of": '''
@gluon.jit
def slice_of(x, NUMBER: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    """One of COUNT equal runs of columns, which only renames registers."""
    if COUNT == 1:
        return gl.convert_layout(x, LAYOUT, True)
    else:
        halves = x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)).split()
        return slice_of(halves[2 * NUMBER // COUNT], NUMBER % (COUNT // 2), COUNT // 2, LAYOUT)
''',
    "side_by_side": """
@gluon.jit
def side_by_side(slices, LAYOUT: gl.constexpr):
    if len(slices) == 1:
        return gl.convert_layout(slices[0], LAYOUT)
    else:
        pairs = ()
        for n in gl.static_range(0, len(slices), 2):
            pair = gl.join(slices[n], slices[n + 1]).permute((0, 2, 1))
            pairs += (pair.reshape([pair.shape[0], 2 * pair.shape[2]]),)
        return side_by_side(pairs, LAYOUT)
""",
    "packed": '''
@gluon.jit
def packed(x):
    """Two halves to a register. Without this move, LLVM puts their rounding off until the branches have met."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, True, 2)
''',
    "unpacked": '''
@gluon.jit
def unpacked(x):
    """Bfloat16 as float32, in an instruction each. LLVM takes three for two, and spills the answers of its tests."""
    code: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return gl.inline_asm_elementwise(code, "=f,=f,r", [x], tl.float32, True, 2)
''',
    "beyond_own": '''
@gluon.jit
def beyond_own(bound, first, lanes):
    """How far a bound lies past a thread's first column. Its others, `lanes & ~6`, are then constants to compare."""
    return singly(tl.maximum(bound, -1) - first - (lanes & 6))
''',
    "in_pairs": '''
@gluon.jit
def in_pairs(x):
    """Each thread adds its two lines. One trip through shared memory then spares a tree of shuffles for each column."""
    return gl.sum(x.reshape([x.shape[0] // 16, 2, 8, x.shape[1]]), 1).reshape([x.shape[0] // 2, x.shape[1]])
''',
    "sum_by_lane": '''
@gluon.jit
def sum_by_lane(x, LAYOUT: gl.constexpr):
    """Each thread adds up what it has of a line."""
    x = x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]).permute((0, 2, 1, 3)).reshape([x.shape[0], 4, x.shape[1] // 4])
    return gl.convert_layout(gl.sum(x, 2), LAYOUT, True)
''',
    "add_fragments": '''
@gluon.jit
def add_fragments(corner, down, x, FEATURES: gl.constexpr):
    """Adds x to a buffer in the order of its registers, in which each strip of 16 lines is `down` from the last."""
    STRIPS: gl.constexpr = x.shape[0] // 16
    WIDTH: gl.constexpr = x.shape[1] * 16
    x = x.reshape([STRIPS, 2, 8, WIDTH // 128, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([STRIPS, WIDTH])
    strips = gl.arange(0, STRIPS, gl.SliceLayout(1, x.type.layout))[:, None]
    along = gl.arange(0, WIDTH, gl.SliceLayout(0, x.type.layout))[None, :]
    gl.atomic_add(corner + strips * down + along, x, along < (FEATURES + 7) // 8 * 128, sem="relaxed")
''',
    "load_by_offset": '''
@gluon.jit
def load_diagonals(corner, down, rows, columns, offsets):
    inside = None if rows is None else (offsets < rows) & (-offsets < columns)
    return gl.load(corner + offsets * down, inside)


@gluon.jit
def moved_on(x, corner, down, rows, columns, offsets):
    """x[:, n - 1] at each n, which only renames registers. What is then missing at 0 is loaded."""
    if x.shape[1] == 1:
        return load_diagonals(corner, down, rows, columns, offsets)
    else:
        even, odd = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        offsets, _ = offsets.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        before = gl.convert_layout(moved_on(odd, corner, down, rows, columns, offsets), even.type.layout, True)
        return gl.join(before, even).reshape(x.shape)


@gluon.jit
def load_by_offset(corner, down, rows, columns, r, c):
    """corner[(r - c) * down]. A thread's second line is its first, 8 columns on, so half of the loads are spared."""
    offsets = ((r & ~8) - (c & 6)) + ((r & 8) - (c & ~6))  # its own bits, and then constants
    STRIPS: gl.constexpr = r.shape[0] // 16
    RUNS: gl.constexpr = c.shape[1] // 8
    pairs = offsets.reshape([STRIPS, 2, 8, RUNS, 8]).permute((0, 2, 4, 3, 1)).reshape([STRIPS * 64, RUNS, 2])
    first, second = pairs.split()
    x = load_diagonals(corner, down, rows, columns, first)
    x = gl.join(x, gl.convert_layout(moved_on(x, corner, down, rows, columns, second), x.type.layout, True))
    x = x.reshape([STRIPS, 8, 8, RUNS, 2]).permute((0, 4, 1, 3, 2)).reshape(offsets.shape)
    return gl.convert_layout(x, offsets.type.layout, True)
''',
    "add_by_offset": '''
@gluon.jit
def registers(x):
    """x[:, :, n] for each n."""
    if x.shape[2] == 1:
        return (x.reshape([x.shape[0], 32]),)
    else:
        first, last = x.reshape([x.shape[0], 32, 2, x.shape[2] // 2]).permute((0, 1, 3, 2)).split()
        return registers(first) + registers(last)


@gluon.jit
def by_diagonal(x, starts_left):
    """Adds a thread's two lines. Its nth sum is then on a diagonal that meets line 0 in columns 8n - 16 to 8n - 9."""
    upper, lower = x.split()
    upper, lower = registers(upper), registers(lower)
    zero = gl.full(upper[0].shape, 0, x.dtype, upper[0].type.layout)
    folded = (zero, lower[0])
    for n in gl.static_range(1, x.shape[2]):
        folded += (upper[n - 1] + lower[n],)
    folded += (upper[x.shape[2] - 1], zero)
    found = ()
    for n in gl.static_range(x.shape[2] + 2):
        found += (gl.where(starts_left, folded[n + 1], folded[n]),)
    return found


@gluon.jit
def from_partner(x, line, column, BIT: gl.constexpr):
    """One shuffle: from the thread that has the same diagonals, in the line that differs by BIT."""
    other = line ^ BIT
    return gl.gather(x, (4 * other + ((column - line + other) >> 1 & 3)).broadcast_to(x.shape), 1)


@gluon.jit
def shared_out(sums, line, column, BIT: gl.constexpr):
    """Of each two registers, a thread adds up one and its partner the other."""
    found, takes_second = (), (line & BIT) != 0
    for n in gl.static_range(0, len(sums), 2):
        first = sums[n]
        second = sums[n + 1] if n + 1 < len(sums) else gl.full(first.shape, 0, first.dtype, first.type.layout)
        given = from_partner(gl.where(takes_second, first, second), line, column, BIT)
        found += (gl.where(takes_second, second, first) + given,)
    return found


@gluon.jit
def add_by_offset(corner, down, rows, columns, x, opaque_zero):
    """Adds x[r, c] to corner[(r - c) * down]. A warp first sums its diagonals, which leaves one in each thread."""
    STRIPS: gl.constexpr = x.shape[0] // 16
    RUNS: gl.constexpr = x.shape[1] // 8
    by_thread = x.reshape([STRIPS, 2, 8, RUNS, 4, 2]).permute((0, 2, 4, 3, 1, 5))
    left, right = by_thread.reshape([STRIPS, 32, RUNS, 2, 2]).split()
    LAYOUT: gl.constexpr = registers(left.split()[0])[0].type.layout
    lanes = gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :]
    line, column = lanes >> 2, (lanes & 3) * 2
    left, right = by_diagonal(left, column < line), by_diagonal(right, column + 1 < line)
    sums = ()
    for n in gl.static_range(RUNS + 2):
        sums += (left[n] + from_partner(right[n], line, column, 1),)
    sums = shared_out(shared_out(sums, line, column, 2), line, column, 4)
    strips = gl.arange(0, STRIPS, gl.SliceLayout(1, LAYOUT))[:, None] + opaque_zero  # or every offset would be kept
    first = 16 * (strips + 1) - 8 * (line >> 1) - ((column - line) & 7)
    for n in gl.static_range(len(sums)):
        offsets = first - 32 * n
        gl.atomic_add(corner + offsets * down, sums[n], (offsets < rows) & (-offsets < columns), sem="relaxed")
''',
}
