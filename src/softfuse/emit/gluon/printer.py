"""Prints a kernel as a Gluon module, in which one program is a producer and its consumers."""

from __future__ import annotations

import math
import re

import torch

from softfuse.emit.gluon.consumer import Consumer
from softfuse.emit.gluon.layouts import Layouts
from softfuse.emit.gluon.preamble import HELPERS, IMPORTS, NAMES, ON_DEMAND
from softfuse.emit.gluon.producer import Producer
from softfuse.emit.gluon.role import held_as
from softfuse.emit.lines import Lines
from softfuse.emit.triton.signature import Described, Printed, Signature
from softfuse.emit.triton.spelling import helpers_for, triton_type
from softfuse.ir.nodes import BOOL
from softfuse.plan.hopper import Pipeline
from softfuse.tile.roles import Roles
from softfuse.tile.statements import Kernel

_BARRIERS = ("loaded", "spent", "published", "ready", "free", "scored", "tickets", "place")
_RESERVED = "GROUP SLICE produce consume step turn slot own ticket queue band heads row_blocks nought is_new maxnreg"


def print_kernel(kernel: Kernel, roles: Roles, pipeline: Pipeline, matrices: Described) -> Printed:
    signature = Signature(kernel, (*matrices, *roles.biases.items()), (*NAMES, *_BARRIERS, *_RESERVED.split()))
    layouts = Layouts()
    producer = Producer(kernel, signature, roles, pipeline, layouts)
    consumer = Consumer(kernel, signature, roles, pipeline, layouts)
    bodies = {"produce": producer.print(), "consume": consumer.print()}
    out = Lines("    ", "#", depth=1)
    allocated = _allocate(out, consumer)
    known = [*allocated, *signature.parameters]

    functions, given = signature.definitions("gluon"), {}
    for name, body in bodies.items():
        used = set(re.findall(r"\w+", re.sub(r"#.*", "", body)))
        given[name] = "".join(f"{x}, " for x in known if x in used)
        parameters = given[name] + "GROUP: gl.constexpr" * (name == "consume")
        functions.append(f"\n@gluon.jit\ndef {name}({parameters}):\n{body}\n")
    consumers, (many, few) = pipeline.groups, pipeline.registers
    warps, registers = [pipeline.warps] * (consumers - 1) + [1], [many] * (consumers - 1) + [few]
    with out.block("gl.warp_specialize([", f"], {warps}, {registers})"):
        for group in range(consumers):
            out.add(f"(consume, ({given['consume']}{group})),")
        out.add(f"(produce, ({given['produce']})),")
    text = "".join(functions)
    helpers = helpers_for(text, ON_DEMAND)
    preamble = [IMPORTS, f"{layouts}\n", HELPERS, *helpers, *helpers_for("".join([text, *helpers])), *functions]
    # Triton moves half the lines of a tile through shared memory to sum its columns.
    scratch = 2 * kernel.blocks[roles.rows] * kernel.blocks[roles.columns] * bool(consumer.column_sums)
    return signature.printed("gluon", str(out), preamble)._replace(shared_bytes=sum(allocated.values()) + scratch)


def _allocate(out: Lines, role: Consumer) -> dict[str, int]:
    """The bytes of each name."""
    roles, layouts, stages, groups = role.roles, role.layouts, role.pipeline.stages, role.pipeline.groups
    sizes = {}

    def allocate(name: str, dtype: torch.dtype, shape: list[int], arrangement: str) -> None:
        sizes[name] = math.prod(shape) * dtype.itemsize
        out.add(f"{name} = gl.allocate_shared_memory({triton_type(dtype)}, {shape}, {arrangement})")

    copied = zip((roles.resident, roles.streamed, roles.biases), (groups, stages, stages * groups), strict=True)
    matrices = [(x.target, count, role.lines(x), x.value.attr.dtype) for lets, count in copied for x in lets]
    matrices += [(sums.first, len(sums.limbs), role.scores, role.half) for sums in role.additions]
    for variable, count, axes, dtype in matrices:
        shape, dtype = [role.blocks[axis] for axis in axes], torch.uint8 if dtype == BOOL else dtype
        allocate(role.shared(variable), dtype, [count, *shape], layouts.shared(shape[1], dtype))
    for variable in (*roles.staged, *roles.published):
        shape = [stages, role.blocks[role.columns]] if variable in roles.staged else [role.kernel.blocks[role.rows]]
        allocate(role.shared(variable), held_as(variable), shape, layouts.plain())
    for name in ("tickets", *map(role.shared, roles.outer)):
        allocate(name, torch.int32, [stages, 1], layouts.plain())
    # The producer arrives twice at a slot: before the copies, and after its own stores.
    of_slots = {"ready": 2, "free": groups} | ({"scored": groups} if role.pipeline.releases_keys else {})
    for name, arrivals in of_slots.items():
        allocate(name, torch.int64, [stages, 1], "mbarrier.MBarrierLayout()")
        with out.block(f"for slot in gl.static_range({stages}):"):
            out.add(f"mbarrier.init({name}.index(slot), count={arrivals})")
    allocate("place", torch.int32, [len(role.task_axes), 1], layouts.plain())
    for name, arrivals in ({"loaded": 2, "spent": groups} | ({"published": groups} if roles.published else {})).items():
        allocate(name, torch.int64, [1], "mbarrier.MBarrierLayout()")
        out.add(f"mbarrier.init({name}, count={arrivals})")
    out.add("fence_async_shared()")
    return sizes
