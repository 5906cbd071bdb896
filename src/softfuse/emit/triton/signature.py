"""What a Triton or Gluon kernel takes."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from softfuse.emit.arguments import Arguments, View, view_of
from softfuse.emit.triton.spelling import HELPERS
from softfuse.ir.axes import Dim
from softfuse.ir.nodes import DOUBLE, Node
from softfuse.tile.statements import Kernel, Let

_RESERVED = (*keyword.kwlist, *dir(builtins), *HELPERS, "tl", "triton", "libdevice", "kernel", "task", "first", "stop")
# Names that Triton's launcher takes for itself.
_RESERVED += ("grid", "warmup", "options", "params", "specialization", "backend", "num_warps", "num_stages", "debug")

# Loads, each with the axes of its descriptor.
Described: TypeAlias = tuple[tuple[Let, Dim], ...]


class Descriptor(NamedTuple):
    """A view that is loaded by the tensor memory accelerator. `axes` end with the tile's."""

    name: str
    view: View
    axes: Dim


class Printed(NamedTuple):
    """`source` defines `kernel`, which takes the pointers, the descriptors and then the numbers."""

    source: str
    arguments: Arguments
    descriptors: tuple[Descriptor, ...]
    shared_bytes: int = 0  # where that is known before compiling, less Triton's small needs


class Signature:
    def __init__(self, kernel: Kernel, described: Described, reserved: Iterable[str] = ()) -> None:
        self.described, self.arguments = dict(described), Arguments(kernel, (*_RESERVED, *reserved))
        self.descriptors: dict[Node, Descriptor] = {}
        self.functions: dict[str, tuple[str, str]] = {}
        self.aligned: set[str] = set()  # only the alignment of a matrix is worth a kernel of its own

    def descriptor(self, let: Let) -> Descriptor:
        view, axes = view_of(let.value), self.described[let]
        name = self.arguments.names.of(("tiles", let.value), f"{view.buffer.name}_tiles")
        return self.descriptors.setdefault(let.value, Descriptor(name, view, axes))

    @property
    def parameters(self) -> list[str]:
        numbers = (x.name for x in self.arguments.parameters.values())
        return [*self.arguments.pointers.values(), *(x.name for x in self.descriptors.values()), *numbers]

    def function(self, definition: str) -> str:
        """The name for a function of one score, given its parameters and body. Each kind of tile may have the same."""
        code = re.sub(r"\n *#.*", "", definition)
        return self.functions.setdefault(code, (self.arguments.names.of(code, "each_score"), definition))[0]

    def definitions(self, language: str) -> list[str]:
        return [f"\n@{language}.jit\ndef {name}{rest}\n" for name, rest in self.functions.values()]

    def printed(self, language: str, body: str, preamble: Iterable[str]) -> Printed:
        numbers = self.arguments.parameters.values()
        doubles = {x.name for x in numbers if x.dtype == DOUBLE}
        constants = self.arguments.of_kind("alignment")
        varying = [x.name for x in numbers if x.name not in doubles | constants | self.aligned]
        # Widened by the kernel, each would take a register. As it is given, it stays in constant memory.
        wide = self.arguments.of_kind("stride") - self.aligned
        types = dict.fromkeys(wide, ": tl.int64") | dict.fromkeys(doubles, ": tl.float64")
        types |= dict.fromkeys(constants, ": tl.constexpr")
        source = [
            "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n",
            *preamble,
            f"\n@{language}.jit(do_not_specialize={varying!r})",
            "def kernel(",
            *(f"    {name}{types.get(name, '')}," for name in self.parameters),
            "):",
            body,
        ]
        return Printed("\n".join(source) + "\n", self.arguments, tuple(self.descriptors.values()))
