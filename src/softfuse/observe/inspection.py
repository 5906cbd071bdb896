"""`inspect`: any intermediate of a call, by the name of its variable."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, fx

from softfuse.ir.text import dtype_name
from softfuse.observe.formulas import summed
from softfuse.observe.gradients import formula_of, gradient_of
from softfuse.observe.lazy import LazyTensor
from softfuse.observe.pages import Code, Report, Table
from softfuse.observe.runs import Observation, Run
from softfuse.observe.variables import dotted

_MOST_LISTED = 60


class Place(NamedTuple):
    run: Run
    node: fx.Node


def inspect(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Inspection:
    """The tensors of one call of `target`, by name. Each is computed only as far as it is looked at."""
    return Inspection(Observation(target, args, kwargs))


def named_places(observation: Observation) -> dict[str, Place]:
    """A name that is assigned several times has `#1`, `#2` and so on too. Alone, it means the outermost's last."""
    history: dict[str, list[tuple[Place, int]]] = defaultdict(list)
    for number, run in enumerate(observation.runs):
        for variable, node in sorted(run.captured.named, key=lambda pair: pair[0].serial):
            name = dotted(run.path, variable.path, variable.name)
            values, place = history[name], Place(run, node)
            if values and values[-1][0] == place:
                values[-1] = place, min(values[-1][1], variable.depth)
            elif not (number and values and node.op == "placeholder" and _is_held(values[-1][0], run.value(node))):
                values.append((place, variable.depth))
    places = {}
    for name, values in history.items():
        places[name] = min(reversed(values), key=lambda value: value[1])[0]
        places |= {f"{name}#{at}": place for at, (place, _) in enumerate(values, 1) if len(values) > 1}
    return places


def _is_held(place: Place, tensor: Tensor) -> bool:
    """Whether a variable merely comes back as an argument of the graph after a break."""
    held = place.run.values.get(place.run.splicer.copies.get(place.node, place.node))
    return isinstance(held, Tensor) and not held.is_meta and held.is_set_to(tensor)


class Inspection(Report, Mapping[str, LazyTensor]):
    """Maps names such as `layers.0.attention.weights` to lazy tensors. Any end of a name that is unique will do."""

    def __init__(self, observation: Observation) -> None:
        self._observation, self._places = observation, named_places(observation)

    __eq__ = object.__eq__  # a mapping would compare every tensor

    @property
    def output(self) -> Any:
        """What the call returns. A `backward` from it gives every variable its `grad`."""
        return self._observation.output()

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, name: str) -> LazyTensor:
        found = [name] if name in self._places else [key for key in self._places if key.endswith(f".{name}")]
        if len(found) != 1:
            raise _Unknown(self._refusal(name, found))
        (name,), (run, node) = found, self._places[found[0]]

        def gradient() -> LazyTensor:
            terms = [term for place in self._uses(Place(run, node)) if (term := gradient_of(*place))]
            if terms:
                return LazyTensor(summed(terms), f"{name}.grad")
            raise RuntimeError(
                f"No gradient has reached `{name}`. Pass arguments that require one, and call `backward` first,"
                " as in `seen.output.sum().backward()`."
            )

        return LazyTensor(formula_of(run, node), name, gradient)

    def _uses(self, place: Place) -> list[Place]:
        """An argument may go into several graphs."""
        given = {
            Place(run, node): x
            for run in self._observation.runs
            for node, x in zip(run.captured.module.graph.find_nodes(op="placeholder"), run.args, strict=False)
        }
        return [other for other, x in given.items() if x is given[place]] if place in given else [place]

    def _refusal(self, name: str, found: list[str]) -> str:
        if found:
            return f"{name!r} is in several modules: {_listed(found)}."
        known = [key for key in self._places if "#" not in key]
        if len(known) > _MOST_LISTED:
            known = list(dict.fromkeys(key.rpartition(".")[2] for key in known))
        close = difflib.get_close_matches(str(name), [*known, *self._places], 1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        causes = "".join(f" {unfused.message}" for unfused in dict.fromkeys(self._observation.unfused))
        return f"No tensor is named {name!r}.{guess} The names are: {_listed(known) or 'none'}.{causes}"

    def blocks(self) -> list[Any]:
        rows = []
        for name, (_, node) in self._places.items():
            example, label = node.meta["val"], node.meta["label"]
            where = "" if node.op == "placeholder" else label.place
            rows.append([name, str(list(example.shape)), dtype_name(example.dtype), where])
        return [Table(["name", "shape", "dtype", "line"], rows) if rows else Code(["No tensors have names here."])]


class _Unknown(KeyError):
    def __str__(self) -> str:  # a KeyError would put its message in quotes
        return self.args[0]


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - 2 * _MOST_LISTED} more" if len(names) > 2 * _MOST_LISTED else ""
    return ", ".join(names[: 2 * _MOST_LISTED]) + more
