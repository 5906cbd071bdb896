"""Runs the tile IR in PyTorch. With the IR's interpreter, it tells a planner's fault from a printer's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from softfuse.ir.axes import Axis, Symbols, evaluate
from softfuse.ir.interpret import Interpreter, Named, contract, contract_repeatably
from softfuse.ir.nodes import Buffer, Node, make
from softfuse.plan.skipping import DEAD, FULL
from softfuse.tile.statements import Kernel, Let, Loop, Product, Statement, Store, Strip, Visit, layout, writes


def run_kernel(kernel: Kernel, buffers: Mapping[Buffer, Tensor], symbols: Symbols, device: torch.device) -> None:
    """Run every block in turn, as one part."""
    axes = (*kernel.owned, *kernel.grid)
    for windows in itertools.product(*(_windows(kernel, axis, symbols) for axis in axes)):
        _Block(kernel, buffers, symbols, device, dict(zip(axes, windows, strict=True))).run(kernel.body)


def _windows(kernel: Kernel, axis: Axis, symbols: Symbols) -> list[range]:
    size, block = evaluate(axis.size, symbols), kernel.blocks.get(axis, 1)
    return [range(start, min(start + block, size)) for start in range(0, size, block)]


def _in_two_limbs(weights: Named) -> Named:
    first = weights.tensor.bfloat16().float()
    return Named(first + (weights.tensor - first).bfloat16(), weights.axes)


class _Block:
    def __init__(
        self,
        kernel: Kernel,
        buffers: Mapping[Buffer, Tensor],
        symbols: Symbols,
        device: torch.device,
        windows: dict[Axis, range],
    ) -> None:
        self.kernel, self.windows = kernel, windows
        self.interpreter = Interpreter(buffers, symbols, device, windows, repeatable=True)
        self.variables: dict[Node, Named] = {}

    def run(self, body: Iterable[Statement]) -> None:
        for axis, counter in self.kernel.counters.items():
            number = self.windows.get(axis, range(1)).start // self.kernel.blocks[axis]
            self.windows[counter] = range(number, number + 1)
        for statement in body:
            match statement:
                case Let(target, value):
                    if value.op == "pivot":  # as printed: only the running one that it joins is kept above -inf
                        value = make("max", value.args, value.dtype, value.attr)
                    self.variables[target] = Named(self.tile(value, layout(target)), layout(target))
                case Product(target, left, right, _, keep, _, limbs):
                    axes, weights = layout(target), self.variables[left]
                    multiply = contract_repeatably if target.is_large else contract
                    weights = _in_two_limbs(weights) if limbs == 2 else weights
                    total = multiply(weights, self.variables[right], axes).tensor
                    self.variables[target] = Named(total + self.tile(target * keep, axes) if keep else total, axes)
                case Store(place, value, add):
                    tensor, axes = self.interpreter.buffers[place.attr], layout(value)
                    ends = zip(place.args, tensor.shape, strict=True)
                    places = tuple(self.tile(x, axes).long().clamp(0, n - 1) for x, n in ends)
                    zero = tensor.new_zeros((), dtype=torch.long)  # or a scalar would have no subscript
                    tensor[None].index_put_((zero, *places), self.tile(value, axes).to(tensor.dtype), add)
                case Loop(axis, inner):
                    for window in _windows(self.kernel, axis, self.interpreter.symbols):
                        self.windows[axis] = window
                        self.run(inner)
                case Visit(axis, kind, partial, full):
                    blocks = _windows(self.kernel, axis, self.interpreter.symbols)
                    kinds = self.variables[kind].tensor.tolist()
                    for at, found in zip(self.windows[layout(kind)[0]], kinds, strict=True):
                        self.windows[axis] = blocks[at]
                        self.run(() if found == DEAD else full if found == FULL and full else partial)
                case Strip():
                    self.strip(statement)

    def strip(self, strip: Strip) -> None:
        (columns,), first = layout(strip.live), self.windows[strip.number].start * strip.height
        live = self.variables[strip.live].tensor.nonzero().flatten().tolist()
        rows = slice(first, first + strip.height)
        if not live or not self.windows[strip.rows][rows]:
            return
        cut = {strip.rows: self.windows[strip.rows][rows], columns: self.windows[columns][live[0] : live[-1] + 1]}
        inner = _Block(
            self.kernel, self.interpreter.buffers, self.interpreter.symbols, self.interpreter.device, self.windows | cut
        )
        parts = {x: tuple(rows if axis is strip.rows else slice(None) for axis in layout(x)) for x in self.variables}
        inner.variables = {x: Named(whole.tensor[parts[x]], whole.axes) for x, whole in self.variables.items()}
        inner.run(strip.body)
        for x in parts.keys() & writes(strip):
            self.variables[x] = Named(self.variables[x].tensor.clone(), layout(x))
            self.variables[x].tensor[parts[x]] = inner.variables[x].tensor

    def tile(self, node: Node, axes: tuple[Axis, ...]) -> Tensor:
        (value,) = self.interpreter.run([node], self.variables)
        scalars = tuple(axis for axis in value.axes if axis not in axes)
        tensor = value.along((*scalars, *axes))[(0,) * len(scalars)]
        return tensor.expand(self.interpreter.shape(axes))
