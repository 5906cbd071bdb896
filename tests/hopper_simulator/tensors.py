"""Triton's types and arithmetic, on NumPy arrays."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .errors import KernelError


class Kind(enum.IntEnum):
    BOOLEAN = 0
    INTEGER = 1
    FLOAT = 2


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    held_as: type
    primitive_bitwidth: int
    kind: Kind

    def __repr__(self):
        return self.name

    def is_floating(self):
        return self.kind is Kind.FLOAT

    def is_int_unsigned(self):
        return self.kind is Kind.BOOLEAN or self.name.startswith("u")

    def round(self, data):
        data = np.asarray(data).astype(self.held_as, copy=False)
        if self is not bfloat16:
            return data
        bits = data.view(np.uint32)
        nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000
        return np.where(np.isnan(data), np.float32("nan"), nearest_even.view(np.float32))

    def encode(self, data):
        """Values as memory holds them: NumPy has no bfloat16, so registers hold it as float32."""
        return (data.view(np.uint32) >> 16).astype(np.uint16) if self is bfloat16 else data

    def decode(self, bits):
        if self is bfloat16:
            return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return bits.view(self.held_as)


int1 = DType("int1", np.bool_, 1, Kind.BOOLEAN)
bfloat16 = DType("bfloat16", np.float32, 16, Kind.FLOAT)
DTYPES = {"int1": int1, "bfloat16": bfloat16} | {
    f"{family}{bits}": DType(f"{family}{bits}", getattr(np, f"{family}{bits}"), bits, kind)
    for family, kind in [("int", Kind.INTEGER), ("uint", Kind.INTEGER), ("float", Kind.FLOAT)]
    for bits in (8, 16, 32, 64)
    if (family, bits) != ("float", 8)
}
int32, uint32, int64, uint64 = (DTYPES[name] for name in ("int32", "uint32", "int64", "uint64"))
float16, float32, float64 = (DTYPES[name] for name in ("float16", "float32", "float64"))


class PointerType(NamedTuple):
    """A tensor of pointers holds offsets into one storage, which its type carries."""

    element_ty: DType
    storage: np.ndarray


class Layout:
    def __init__(self, *arguments, **keywords):
        pass

    @classmethod
    def get_default_for(cls, *arguments, **keywords):
        return cls()


class BlockType(NamedTuple):
    element_ty: DType
    shape: tuple[int, ...]
    layout: Layout = Layout()

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.element_ty.primitive_bitwidth // 8


def type_of(value) -> DType:
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, bool):
        return int1
    if isinstance(value, int):
        if -(2**31) <= value < 2**32:
            return int32 if value < 2**31 else uint32
        return int64 if value < 2**63 else uint64
    if isinstance(value, float):
        fits = value == 0 or not math.isfinite(value) or 2**-126 <= abs(value) <= (2 - 2**-23) * 2**127
        return float32 if fits else float64
    raise KernelError(f"a {type(value).__name__} is neither a tensor nor a number")


def to_tensor(value, dtype: DType | None = None) -> "Tensor":
    dtype = dtype or type_of(value)
    return value.to(dtype) if isinstance(value, Tensor) else Tensor(dtype.round(value), dtype)


def promote(left, right, divides=False) -> DType:
    """Triton's common type. A Python number yields to a tensor of its own kind or a higher one."""
    first, second = type_of(left), type_of(right)
    if not isinstance(left, Tensor) and isinstance(right, Tensor) and first.kind <= second.kind:
        first = second
    if not isinstance(right, Tensor) and isinstance(left, Tensor) and second.kind <= first.kind:
        second = first
    if first is second:
        common = first
    elif first.is_floating() or second.is_floating():
        common = next((wide for wide in (float64, float32, float16) if wide in (first, second)), float32)
    elif divides and first.is_int_unsigned() != second.is_int_unsigned():
        raise KernelError(f"a division mixes the signedness of {first} and {second}")
    else:
        common = max(first, second, key=lambda dtype: (dtype.primitive_bitwidth, dtype.is_int_unsigned()))
    return float32 if divides and common in (float16, bfloat16) else common


def operand(value, dtype: DType) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.to(dtype).data
    try:
        return np.array(value, dtype.held_as) if dtype.kind is Kind.INTEGER else dtype.round(value)
    except OverflowError:
        raise KernelError(f"{value} is out of range for {dtype}") from None


def arithmetic(function, divides=False):
    """An operator and its reflection."""

    def apply(left, right):
        if isinstance(type_of(right), PointerType) and function is np.add:
            left, right = right, left
        if isinstance(type_of(left), PointerType):
            return Tensor(function(left.data, operand(right, int64)), left.dtype)
        dtype = promote(left, right, divides)
        first, second = operand(left, dtype), operand(right, dtype)
        if dtype is int1:  # wraps, where NumPy's booleans saturate
            return to_tensor(Tensor(function(first.astype(np.int32), second.astype(np.int32)) & 1, int32), int1)
        if function is np.divide and not dtype.is_floating():
            dtype, first, second = float32, float32.round(first), float32.round(second)
        return Tensor(dtype.round(function(first, second)), dtype)

    return apply, lambda right, left: apply(left, right)


def comparison(function):
    def apply(left, right):
        right = to_tensor(right)  # unlike arithmetic, a number keeps its own type here
        dtype = promote(left, right)
        return Tensor(function(operand(left, dtype), operand(right, dtype)), int1)

    return apply


def divide_towards_zero(dividend, divisor):
    if dividend.dtype.kind == "f":
        raise KernelError("// needs integers")
    return (dividend - np.fmod(dividend, divisor)) // divisor


def dimensions(arguments) -> tuple[int, ...]:
    """Triton takes a shape either as one sequence or spread over the arguments."""
    return tuple(arguments[0] if isinstance(arguments[0], tuple | list) else arguments)


class Tensor:
    """A value in registers, never changed in place. A scalar has no dimensions."""

    def __init__(self, data, dtype: DType | PointerType):
        self.data, self.dtype = np.asarray(data), dtype

    __add__, __radd__ = arithmetic(np.add)
    __sub__, __rsub__ = arithmetic(np.subtract)
    __mul__, __rmul__ = arithmetic(np.multiply)
    __truediv__, __rtruediv__ = arithmetic(np.divide, divides=True)
    __floordiv__, __rfloordiv__ = arithmetic(divide_towards_zero, divides=True)
    __mod__, __rmod__ = arithmetic(np.fmod, divides=True)
    __and__, __rand__ = arithmetic(np.bitwise_and)
    __or__, __ror__ = arithmetic(np.bitwise_or)
    __xor__, __rxor__ = arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__ = arithmetic(np.left_shift)
    __rshift__, __rrshift__ = arithmetic(np.right_shift)
    __lt__, __le__, __eq__ = map(comparison, (np.less, np.less_equal, np.equal))
    __gt__, __ge__, __ne__ = map(comparison, (np.greater, np.greater_equal, np.not_equal))

    def __neg__(self):
        return to_tensor(0, self.dtype) - self

    def __invert__(self):
        return Tensor(~self.data, self.dtype)

    def __bool__(self):
        return bool(self.scalar())

    def __index__(self):
        value = self.scalar()
        return int(value) if self.dtype is int1 else value

    def __getitem__(self, index):
        if any(part not in (None, slice(None)) for part in (index if isinstance(index, tuple) else [index])):
            raise KernelError("a tensor takes only None and : as indices")
        return Tensor(self.data[index], self.dtype)

    def __repr__(self):
        return f"{self.data} of {self.dtype}"

    @property
    def shape(self):
        return self.data.shape

    @property
    def type(self):
        return BlockType(self.dtype, self.shape)

    def scalar(self):
        if self.shape:
            raise KernelError(f"a scalar is needed, not a tensor of shape {self.shape}")
        return self.data.item()

    def to(self, dtype, fp_downcast_rounding=None, bitcast=False):
        if fp_downcast_rounding not in (None, "rtne"):
            raise NotImplementedError(f"rounding by {fp_downcast_rounding}")
        if dtype is self.dtype:
            return Tensor(self.data, dtype)
        if not bitcast:
            return Tensor(dtype.round(self.data), dtype)
        if dtype.primitive_bitwidth != self.dtype.primitive_bitwidth:
            raise KernelError(f"{self.dtype} and {dtype} differ in width")
        return Tensor(dtype.decode(self.dtype.encode(self.data)), dtype)

    cast = to

    def broadcast_to(self, *shape):
        return Tensor(np.broadcast_to(self.data, dimensions(shape)), self.dtype)

    def expand_dims(self, axis):
        return Tensor(np.expand_dims(self.data, axis), self.dtype)

    def reshape(self, *shape, can_reorder=False):
        return Tensor(self.data.reshape(dimensions(shape)), self.dtype)

    def permute(self, *order):
        return Tensor(self.data.transpose(dimensions(order)), self.dtype)

    def split(self):
        first, second = np.moveaxis(self.data, -1, 0)
        return Tensor(first, self.dtype), Tensor(second, self.dtype)
