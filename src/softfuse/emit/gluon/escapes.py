"""Printed functions for what Gluon cannot say. Only the emulator runs them as they are."""

ESCAPES = {
    "rescaled": '''
@gluon.constexpr_function
def rescaling(count, clears):
    """In PTX, for a thread's `count` numbers. They lie in two lines, as numbers 0 and 2 do."""
    one = "0f3F800000"
    test = f"setp.neu.f32 moved, ${2 * count}, {one}; setp.neu.or.f32 moved, ${2 * count + 2}, {one}, moved;"
    skip = "vote.sync.any.pred moved, moved, -1; @!moved bra.uni DONE;"
    each = "setp.neu.f32 moved, {f}, 0f00000000; selp.f32 {x}, {x}, 0f00000000, moved; " * clears
    work = " ".join((each + "mul.rn.f32 {x}, {x}, {f};").format(x=f"${n}", f=f"${2 * count + n}") for n in range(count))
    return f"{{ .reg .pred moved; {test} {skip} {work} DONE: }}"


@gluon.constexpr_function
def in_place(count):
    return ",".join(["=&f"] * count + [str(n) for n in range(count)] + ["f"] * count)


@gluon.jit
def rescaled(x, factors, CLEARS: gl.constexpr):
    """Each line times its factor, unless all of a warp's are 1. If it CLEARS, even infinity times 0 is 0."""
    COUNT: gl.constexpr = x.shape[0] * x.shape[1] // (32 * gl.num_warps())
    return gl.inline_asm_elementwise(rescaling(COUNT, CLEARS), in_place(COUNT), [x, factors], tl.float32, True, COUNT)
''',
    "no_barrier_after": '''
@gl._core.builtin
def no_barrier_after(result, _semantic=None):
    """After the wait that gave this. Triton 3.9 would add one, and keep the two warpgroups in step."""
    result.handle.set_attr("warpGroupLocal", _semantic.builder.get_unit_attr())
''',
}
