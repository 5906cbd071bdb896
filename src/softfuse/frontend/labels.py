"""Recovers the user's names and source lines from Dynamo's graph."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from softfuse.ir.nodes import Label

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n *((?!File ").*)?')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))
_API = Path(__file__).parent.parent / "api.py"


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


def label_of(node: fx.Node) -> Label:
    last = frames_of(node)[-1]
    return Label(_name(node), last.place, last.code)


def place_near(node: fx.Node) -> str:
    """A switch of modes has no line of its own."""
    while not node.meta.get("stack_trace") and node.next.op not in ("output", "root"):
        node = node.next
    return label_of(node).place


def frames_of(node: fx.Node) -> tuple[Frame, ...]:
    """The calls in the user's code that led to a node of either graph, from the outermost."""
    return _frames(node.meta.get("source", node).meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _frames(trace: str) -> tuple[Frame, ...]:
    frames = [Frame(file, int(line), name, code.strip()) for file, line, name, code in _FRAME.findall(trace)]
    own = [x for x in frames if not x.file.startswith(_LIBRARIES) and "einops" not in Path(x.file).parts]
    return tuple(own or frames or [Frame("<unknown>", 0, "region", "")])


def from_common_caller(nodes: Iterable[fx.Node]) -> list[tuple[Frame, ...]]:
    """Each node's frames, from the innermost function call that holds them all."""
    stacks = list(dict.fromkeys(map(frames_of, nodes)))
    depth = 0
    while all(len(stack) > depth + 1 and stack[depth] == stacks[0][depth] for stack in stacks):
        depth += 1
    return [stack[depth:] for stack in stacks]


def function_name(nodes: Sequence[fx.Node]) -> str:
    name, modules = from_common_caller(nodes)[0][0].function, modules_of(nodes[0])
    owner = getattr(list(modules.values())[-1][1], "__name__", None) if modules and name == "forward" else None
    return f"{owner}.forward" if owner else name.removeprefix("torch_dynamo_resume_in_")


def modules_of(node: fx.Node) -> Mapping[str, Any]:
    return node.meta.get("source", node).meta.get("nn_module_stack") or {}


def target_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _name(node: fx.Node) -> str | None:
    """Dynamo names a node after the variable that it is assigned to, or else after its op."""
    if node.op == "placeholder":
        name = re.sub(r"^[lg]_(arguments_)?|(.*_(parameters|buffers)_)", "", node.name).strip("_")
        return re.sub(r".*_(parameters|buffers)_", "", name) or None
    stem = re.sub(r"_\d+$", "", node.name)
    op = target_name(node)
    return None if stem.strip("_") == op.strip("_").replace(".", "_") else stem


def is_in_fused_function(node: fx.Node) -> bool:
    frames = _FRAME.findall(node.meta.get("source", node).meta.get("stack_trace") or "")
    return any(is_api(file) for file, *_ in frames)


def is_api(file: str) -> bool:
    return Path(file) == _API


def quoted(node: fx.Node) -> str:
    """Where an ATen node comes from, as the start of a sentence."""
    label: Label | None = node.meta.get("label")
    if label is None:
        return f"`{node.target}`"
    return f"{label.place} `{label.code}`" if label.code else label.place
