"""The functions of Gluon's language that work on registers."""

import enum

import numpy as np
import torch

from .errors import KernelError
from .partitions import current
from .tensors import Tensor, bfloat16, float32, float64, int1, int32, operand, promote, to_tensor, uint32


class PropagateNan(enum.Enum):
    NONE = 0
    ALL = 1


def arange(start, end, layout=None):
    if end <= start or (end - start) & (end - start - 1):
        raise KernelError(f"the length of arange({start}, {end}) is not a power of two")
    return Tensor(np.arange(start, end, dtype=np.int32), int32)


def full(shape, value, dtype, layout=None):
    return to_tensor(value, dtype).broadcast_to(shape)


def where(condition, x, y):
    dtype = promote(x, y)
    return Tensor(np.where(to_tensor(condition, int1).data, operand(x, dtype), operand(y, dtype)), dtype)


def join(a, b):
    return Tensor(np.stack(np.broadcast_arrays(a.data, b.data), -1), a.dtype)


def gather(src, index, axis):
    if ((index.data < 0) | (index.data >= src.shape[axis])).any():
        raise KernelError(f"gathers outside dimension {axis} of {src.shape}")
    return Tensor(np.take_along_axis(src.data, index.data, axis), src.dtype)


def static_assert(condition, message=""):
    if not condition:
        raise KernelError(f"the assertion fails {message}")


def extremum(ignoring_nan, propagating_nan):
    def apply(x, y, propagate_nan=PropagateNan.NONE):
        x, y = (each.to(float32) if each.dtype is bfloat16 else each for each in (to_tensor(x), to_tensor(y)))
        dtype, function = promote(x, y), propagating_nan if propagate_nan is PropagateNan.ALL else ignoring_nan
        return Tensor(function(operand(x, dtype), operand(y, dtype)), dtype)

    return apply


def reduce_extremum(function):
    def apply(input, axis=None, *, keep_dims=False):
        if input.dtype.primitive_bitwidth < 32:
            input = input.to(float32 if input.dtype.is_floating() else int32)
        return Tensor(function.reduce(input.data, axis, keepdims=keep_dims), input.dtype)

    return apply


def reduce_sum(input, axis=None, keep_dims=False, dtype=None):
    if not dtype and not input.dtype.is_floating() and input.dtype.primitive_bitwidth < 32:
        dtype = uint32 if input.dtype.is_int_unsigned() else int32
    input = input.to(dtype or input.dtype)
    return Tensor(input.dtype.round(input.data.sum(axis, keepdims=keep_dims)), input.dtype)


def rearrange(tensors, function) -> list[Tensor]:
    return [Tensor(function(tensor.data), tensor.dtype) for tensor in tensors]


def combine(combine_fn, tensors, left: slice, right: slice) -> list[Tensor]:
    result = combine_fn(*rearrange(tensors, lambda data: data[left]), *rearrange(tensors, lambda data: data[right]))
    return list(result) if isinstance(result, tuple) else [result]


def reduce(input, axis, combine_fn, keep_dims=False):
    if not isinstance(input, tuple):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    shape = input[0].data.any(axis, keepdims=keep_dims).shape
    parts = rearrange(input, lambda data: data.ravel() if axis is None else np.moveaxis(data, axis, 0))
    while parts[0].shape[0] > 1:
        parts = combine(combine_fn, parts, slice(0, None, 2), slice(1, None, 2))
    return tuple(rearrange(parts, lambda data: data.reshape(shape)))


def associative_scan(input, axis, combine_fn, reverse=False):
    if not isinstance(input, tuple):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    direction, reach = -1 if reverse else 1, 1
    parts = rearrange(input, lambda data: np.moveaxis(data, axis, 0)[::direction])
    while reach < parts[0].shape[0]:
        pairs = zip(parts, combine(combine_fn, parts, slice(-reach), slice(reach, None)), strict=True)
        parts = [Tensor(np.concatenate([done.data[:reach], rest.data]), done.dtype) for done, rest in pairs]
        reach *= 2
    return tuple(rearrange(parts, lambda data: np.moveaxis(data[::direction], 0, axis)))


def map_elementwise(scalar_fn, *args):
    shape = np.broadcast_shapes(*(x.shape for x in args))
    return scalar_fn(*(x.broadcast_to(shape) for x in args))


def mark_if_transcendental(name: str, result: Tensor) -> Tensor:
    if name in TRANSCENDENTAL and result.shape:
        current().record("transcendental", (name, result.shape))
    return result


def mathematical(name: str, function):
    def apply(*arguments):
        tensors = [to_tensor(argument) for argument in arguments]
        dtypes = {tensor.dtype for tensor in tensors}
        if name != "fma" and not dtypes <= {float32, float64}:
            raise KernelError(f"{name} takes float32 or float64, not {dtypes}")
        dtype = promote(tensors[0], tensors[-1])
        result = Tensor(dtype.round(function(*(tensor.data for tensor in tensors))), dtype)
        return mark_if_transcendental(name, result)

    return apply


def flush_subnormals(data):
    return np.where(np.abs(data) < 2.0**-126, data * 0, data)


def rescale(x, factors, clears):
    """Stands for the one piece of PTX that has a branch, which only the emulator runs."""
    current().record("rescale", bool((factors.data != 1).any()))
    return (where(factors != 0, x, 0.0) if clears else x) * factors


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    if "bra.uni" in asm:
        return rescale(*args, clears="selp" in asm)
    instruction = asm.split()[0]
    if (instruction, pack) == ("mov.b32", 2) and args[0].dtype is dtype and dtype.primitive_bitwidth == 16:
        return args[0]
    if (instruction, pack, args[0].dtype, dtype) == ("shl.b32", 2, bfloat16, float32):  # with a mask for the other
        return args[0].to(float32)
    if instruction not in PTX or pack != 1 or asm.count(";") > 1:
        raise NotImplementedError(f"`{asm}` is not one instruction of the table PTX, on single elements")
    tensors = [to_tensor(argument) for argument in args]
    widths = [each.primitive_bitwidth for each in (dtype, *(tensor.dtype for tensor in tensors))]
    if widths != [1 if register == "b" else 32 for register in constraints.split(",")]:
        raise KernelError(f"{instruction} works on 32 bits and on predicates, as in {constraints}")
    result = np.asarray(PTX[instruction](*(x.data if x.dtype is int1 else x.data.view(np.float32) for x in tensors)))
    return mark_if_transcendental(instruction.partition(".")[0], Tensor(dtype.decode(result), dtype))


PTX = {
    "mov.b32": lambda x: x,
    "selp.f32": lambda x, y, condition: np.where(condition, x, y),
    "cvt.rn.bf16x2.f32": lambda x: bfloat16.round(x),  # with a zero for its second operand
    "tanh.approx.f32": lambda x: (np.tanh(x).view(np.int32) & -(2**12)).view(np.float32),  # as bad as PTX allows
    "ex2.approx.ftz.f32": lambda x: flush_subnormals(np.exp2(x)),
    "rcp.approx.ftz.f32": lambda x: flush_subnormals(1 / flush_subnormals(x)),
    "lg2.approx.f32": np.log2,
    "sqrt.approx.f32": np.sqrt,
    **{
        f"{name}.approx.ftz.f32": lambda x, function=function: function(flush_subnormals(x))
        for name, function in {"lg2": np.log2, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos}.items()
    },
    "max.NaN.f32": np.maximum,
}
TRANSCENDENTAL = {"exp", "exp2", "ex2", "expm1", "log", "log2", "log1p", "erf", "sin", "cos", "tanh", "atan", "pow"}
MATH = {name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "floor", "ceil", "sqrt")} | {
    "erf": lambda x: torch.erf(torch.from_numpy(x.copy())).numpy(),
    "sigmoid": lambda x: torch.sigmoid(torch.from_numpy(x.copy())).numpy(),
    "sqrt_rn": np.sqrt,
    "div_rn": np.divide,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
}
LIBDEVICE = {name: getattr(np, name) for name in ("expm1", "log1p", "tanh", "rint", "fmod", "copysign")} | {
    "atan": np.arctan,
    "pow": np.power,
}
FUNCTIONS = {
    "program_id": lambda axis: to_tensor(current().program.index[axis]),
    "num_programs": lambda axis: to_tensor(current().program.grid[axis]),
    "num_warps": lambda: current().num_warps,
    "cdiv": lambda x, div: to_tensor((x + (div - 1)) // div),
    "zeros": lambda shape, dtype, layout=None: full(shape, 0, dtype),
    "zeros_like": lambda input: full(input.shape, 0, input.dtype),
    "convert_layout": lambda value, layout, assert_trivial=False: Tensor(value.data, value.dtype),
    "cast": lambda input, *arguments, **keywords: to_tensor(input).to(*arguments, **keywords),
    "abs": lambda x: Tensor(np.abs(to_tensor(x).data), to_tensor(x).dtype),
    "maximum": extremum(np.fmax, np.maximum),
    "minimum": extremum(np.fmin, np.minimum),
    "max": reduce_extremum(np.fmax),
    "min": reduce_extremum(np.fmin),
    "sum": reduce_sum,
    "to_tensor": to_tensor,
    **{hint: lambda input, values: input for hint in ("multiple_of", "max_contiguous", "max_constancy")},
    **{name: getattr(Tensor, name) for name in ("expand_dims", "reshape", "permute", "split")},
    **{function.__name__: function for function in (arange, full, where, join, gather, static_assert)},
    **{function.__name__: function for function in (reduce, associative_scan, map_elementwise, inline_asm_elementwise)},
    **{name: mathematical(name, function) for name, function in MATH.items()},
}
