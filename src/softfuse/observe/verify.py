"""`verify`: outputs and gradients against float64, and where a NaN comes from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse import compat
from softfuse.api import fuse
from softfuse.observe import recording
from softfuse.observe.agreement import Agreement, judge
from softfuse.observe.explain import bytes_not_stored
from softfuse.observe.hunt import Finding, Origin, hunt
from softfuse.observe.measure import free_bytes
from softfuse.observe.pages import Report, Section, Table, amount
from softfuse.observe.references import InFloat64
from softfuse.observe.runs import Observation
from softfuse.observe.samples import sampled_agreements
from softfuse.observe.targets import recompiled
from softfuse.observe.trials import Trial, cotangent, editable, gradients, is_float, leaves_behind, outputs_of

# Past this, float64 eager takes minutes on a CPU.
_MOST_BYTES = 4 * 2**30
_MOST_ROWS = 24


@dataclass(frozen=True, repr=False)
class Verification(Report):
    """True if every row is within the numerical contract and nothing is NaN. `origin` is where a NaN first shows."""

    ok: bool
    rows: tuple[Agreement, ...]
    origin: Origin | None
    _method: str
    _findings: tuple[Any, ...]

    def __bool__(self) -> bool:
        return self.ok

    def blocks(self) -> Sequence[Any]:
        failed = sum(not row.ok for row in self.rows)
        summary = f"{failed} of {len(self.rows)} tensors FAIL." if failed else f"All {len(self.rows)} tensors agree."
        if not self.ok and not failed:
            summary = "FAIL: a result has NaN or an infinity." if self.rows else "FAIL: there is nothing to check."
        worst = sorted(self.rows, key=lambda row: (row.ok, not row.name.startswith("output"), -row.error))[:_MOST_ROWS]
        cells = [[x.name, f"{x.error:.1e}", f"{x.eager_error:.1e}", x.remark or "ok"] for x in self.rows if x in worst]
        table = Table(["tensor", "softfuse error", "eager error", "verdict"], cells)
        more = [f"The worst {_MOST_ROWS} are shown; `.rows` has them all."] * (len(self.rows) > _MOST_ROWS)
        found = [Section("Where it starts", self._findings)] * bool(self._findings)
        return [summary, *found, self._method, table, *more]


class _Step(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


def verify(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Check one call of `target`, fused, against float64. Its arguments, buffers and `grad`s stay as they were."""
    trial, closed_over = Trial(target, args, kwargs), dict[int, tuple[str, Tensor]]()
    with trial.undone():
        before = trial.random_state()
        ours = _step(trial, recompiled(trial.target, fuse), closed_over)
        is_random = not all(map(torch.equal, before, trial.random_state()))
    with trial.undone():
        observation = Observation(trial.target, *editable(trial.arguments()))
        cause = "The call draws random numbers" if is_random else _too_large(trial, observation)
    rows, cause = (None, cause) if cause else _against_eager(trial, ours, closed_over)
    method = "Errors are relative to eager PyTorch in float64."
    with trial.undone():
        if rows is None:
            rows = [x for run in observation.runs for site in run.sites for x in sampled_agreements(run, site)]
            method = f"{cause}, so each region is checked against its own formula in PyTorch, in float64, on"
            method += " sampled rows. Eager's error is that of the same formula in the region's dtype."
        finding, findings = _explained(observation, ours, rows)
    is_broken = _overflows(ours) or not _are_finite(ours.gradients)
    ok = bool(rows) and all(row.ok for row in rows) and not is_broken
    return Verification(ok, tuple(rows), finding and finding.origin, method, tuple(findings))


def _step(trial: Trial, function: Callable, closed_over: dict, mode: InFloat64 | None = None) -> _Step:
    """`closed_over` keeps the names given to tensors that are neither arguments nor parameters."""
    args, kwargs = trial.arguments()
    names = trial.names(args, kwargs)
    with trial.undone() if function is trial.target else contextlib.nullcontext():
        with mode.everywhere() if mode else contextlib.nullcontext():
            given = editable((args, kwargs))
            outputs = outputs_of(function(*given[0], **given[1]))
        originals = {id(copy): x for x, copy in mode.copies.values()} if mode else {}
        leaves, found = leaves_behind(list(outputs.values())), dict[str, Tensor]()
        results = gradients(list(outputs.values()), leaves)
    for leaf, gradient in zip(leaves, results, strict=True):
        leaf = originals.get(id(leaf), leaf)
        name = names.get(id(leaf)) or closed_over.setdefault(id(leaf), (f"tensor{len(closed_over) + 1}", leaf))[0]
        found[f"{name}.grad"] = found.get(f"{name}.grad", 0) + gradient.to_dense()
    return _Step({name: x.detach() for name, x in outputs.items()}, dict(sorted(found.items())))


def _too_large(trial: Trial, observation: Observation) -> str | None:
    needed, free = 4 * bytes_not_stored(observation), free_bytes(trial.device.type)
    room = min(free // 2 if free else _MOST_BYTES, _MOST_BYTES if trial.device.type == "cpu" else 2**63)
    return f"Eager in float64 would take about {amount(needed)}" if needed > room else None


def _against_eager(trial: Trial, ours: _Step, closed_over: dict) -> tuple[list[Agreement] | None, str | None]:
    with recording.observing():
        eager = _step(trial, trial.target, closed_over)
        try:
            truth = _step(trial, trial.target, closed_over, InFloat64())
        except RuntimeError as error:
            return None, f"Eager fails in float64 ({str(error).splitlines()[0]:.100})"
    floats = [x for x in compat.tree_leaves((eager, trial.given)) if is_float(x)]
    dtypes = [x.dtype for x in floats] + [torch.get_autocast_dtype(trial.device.type)] * _is_autocast(trial)
    precision, rows = max((torch.finfo(dtype).eps for dtype in dtypes), default=1e-7), []
    for results in zip(ours, eager, truth, strict=True):
        for name, like in (results[1] | results[0]).items():
            rows.append(judge(name, (x.get(name, torch.zeros_like(like)) for x in results), precision))
    return rows, None


def _is_autocast(trial: Trial) -> bool:
    return torch.amp.is_autocast_available(trial.device.type) and torch.is_autocast_enabled(trial.device.type)


def _overflows(step: _Step) -> bool:
    """An output of -inf is likelier to be masked."""
    return any(x.isnan().any() or x.isposinf().any() for x in step.outputs.values() if is_float(x))


def _are_finite(tensors: dict[str, Tensor]) -> bool:
    return all(x.isfinite().all() for x in tensors.values())


def _explained(observation: Observation, ours: _Step, rows: list[Agreement]) -> tuple[Finding | None, list[Any]]:
    in_gradients = not _are_finite(ours.gradients) and not _overflows(ours)
    if _are_finite(ours.outputs) and not in_gradients:
        return None, []
    if in_gradients:
        live = {at: x for at, x in enumerate(outputs_of(observation.output()).values()) if x.requires_grad}
        kept = [x for run in observation.runs for x in run.values.values() if isinstance(x, Tensor) and x.retains_grad]
        torch.autograd.backward(list(live.values()), [cotangent(x, at) for at, x in live.items()], inputs=kept)
    finding = hunt(observation, in_gradients)
    blocks = finding.blocks if finding else ["It arises in code that Dynamo does not trace."]
    if any("eager has none" in row.remark for row in rows):
        blocks = [*blocks, "Eager does not have it, so softfuse is at fault. SOFTFUSE_DISABLE=1 gets around it."]
    return finding, blocks
