"""The user's variables, and the modules that they belong to."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from softfuse import compat
from softfuse.frontend.edits import edited_storages, example

_CONTAINERS = ("_modules", "_parameters", "_buffers")


class Variable(NamedTuple):
    """One assignment. `depth` counts the calls around it, and `serial` orders it in time."""

    path: str
    name: str
    depth: int
    serial: int


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def plain_path(source: str) -> str:
    """`L['self']._modules['layers']._modules['0']` becomes `layers.0`."""
    words = [quoted or bare for quoted, bare in re.findall(r"'(.*?)'|([^.,()\[\]' ][^.,()\[\]']*)", source)]
    words = [word for word in words if word not in (*_CONTAINERS, "getattr")]
    words = words[1:] if words[:1] in (["L"], ["G"]) and len(words) > 1 else words
    return dotted(*words[words[:1] == ["self"] :])


def module_path(modules: Mapping[str, Any]) -> str:
    return plain_path(list(modules.values())[-1][0]) if modules else ""


@contextlib.contextmanager
def noting_variables() -> Iterator[None]:
    """Gives each node that Dynamo makes its `variables`."""
    serial = itertools.count()

    def note(node: fx.Node, name: str, modules: Mapping[str, Any], depth: int) -> None:
        if not name.startswith("___"):  # Dynamo's own
            node.meta.setdefault("variables", []).append(Variable(module_path(modules), name, depth, next(serial)))

    with compat.noting_assignments(note):
        yield


def add_implicit_variables(graph: fx.Graph) -> None:
    """Gives each node its `assignments`: the nodes whose variables have a new value once it has run.

    Arguments have names without an assignment, and an edit in place changes every variable that shares its memory.
    """
    latest, current = -1, dict[tuple[str, str], tuple[fx.Node, Variable]]()
    for node in graph.nodes:
        own = node.meta.pop("variables", [])
        if node.op == "placeholder":
            path, _, name = plain_path(compat.argument_source(node)).rpartition(".")
            own += [] if name.startswith("___") else [Variable(path, name, 1, -1)]
        node.meta["assignments"] = [(node, variable) for variable in own]
        if edited := edited_storages(node):
            others = (pair for key, pair in current.items() if key not in [variable[:2] for variable in own])
            shared = (pair for pair in others if compat.storage(example(pair[0])) in edited)
            node.meta["assignments"] += [(holder, variable._replace(serial=latest)) for holder, variable in shared]
        current |= {variable[:2]: (node, variable) for variable in own if isinstance(example(node), torch.Tensor)}
        latest = max(latest, own[0].serial) if own and node.op != "placeholder" else latest


def current_module(outside: FrameType | None) -> str:
    """After a graph break each layer is a frame of its own, and only the stack says which layer it is."""
    frame, modules = inspect.currentframe(), []
    while frame is not None and frame is not outside:
        if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            modules.append(owner)
        frame = frame.f_back
    paths = {id(module): path for path, module in modules[-1].named_modules()} if modules else {}
    return next((paths[id(module)] for module in modules if id(module) in paths), "")
