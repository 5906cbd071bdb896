"""Recovers the user's names and source lines from Dynamo's graph."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import torch
from torch import fx

from softfuse.ir.nodes import Label

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))


def label_of(node: fx.Node) -> Label:
    return Label(_name(node), *_place_and_code(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _place_and_code(trace: str) -> tuple[str, str]:
    frames = _FRAME.findall(trace)
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES) and "einops" not in Path(frame[0]).parts]
    file, line, code = (own or frames or [("<unknown>", "0", "")])[-1]
    return f"{Path(file).name}:{line}", "" if code.startswith("File ") else code.strip()


def target_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _name(node: fx.Node) -> str | None:
    """Dynamo names a node after the variable that it is assigned to, or else after its op."""
    if node.op == "placeholder":
        name = re.sub(r"^[lg]_|(.*_(parameters|buffers)_)", "", node.name).strip("_")
        return re.sub(r".*_(parameters|buffers)_", "", name) or None
    stem = re.sub(r"_\d+$", "", node.name)
    op = target_name(node)
    return None if stem.strip("_") == op.strip("_").replace(".", "_") else stem


def is_in_fused_function(node: fx.Node) -> bool:
    source = node.meta.get("source")
    frames = _FRAME.findall(source.meta.get("stack_trace") or "") if source else []
    return any(Path(file) == Path(__file__).parent.parent / "api.py" for file, _, _ in frames)


def quoted(node: fx.Node) -> str:
    """Where an ATen node comes from, as the start of a sentence."""
    label: Label | None = node.meta.get("label")
    if label is None:
        return f"`{node.target}`"
    return f"{label.place} `{label.code}`" if label.code else label.place
