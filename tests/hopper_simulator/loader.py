"""Executes a kernel's source with stand-ins for Triton's modules, and launches it."""

import ast
import builtins
import functools
import inspect
import itertools
import linecache
from types import ModuleType, SimpleNamespace

import torch

from . import global_memory, language, mbarrier, tma, wgmma
from .errors import KERNEL_FILE_PREFIX
from .partitions import Event, Program, current, warp_specialize
from .shared_memory import allocate_shared_memory
from .tensors import DTYPES, DType, Layout, float32, int32, int64, to_tensor


def constexpr(value):
    return value


def kernel_argument(value, annotation=None):
    if annotation is constexpr or value is None or isinstance(value, str | DType | Layout | Kernel):
        return value
    if isinstance(value, tuple):
        return tuple(map(kernel_argument, value))
    if isinstance(value, torch.Tensor):
        return global_memory.pointer_to(value)
    if hasattr(value, "block_shape"):
        return tma.Descriptor(value)
    if isinstance(annotation, DType):
        return to_tensor(value, annotation)
    if isinstance(value, bool):
        return to_tensor(value)
    return to_tensor(value, float32 if isinstance(value, float) else int32 if -(2**31) <= value < 2**31 else int64)


class Kernel:
    def __init__(self, function):
        self.function, self.__name__ = function, function.__name__
        self.trace: list[list[list[Event]]] = []  # by program, with axis 0 the fastest, then by partition

    def __call__(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid)

    def launch(self, grid, /, *arguments, num_warps=4, **keywords):
        signature = inspect.signature(self.function, eval_str=True)
        parameters = signature.parameters
        bound = signature.bind(*arguments, **{name: keywords[name] for name in keywords if name in parameters})
        bound.apply_defaults()
        values = [kernel_argument(value, parameters[name].annotation) for name, value in bound.arguments.items()]
        grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
        self.trace = []
        for index in itertools.product(*map(range, reversed(grid))):
            program = Program(index[::-1], grid)
            self.trace.append(program.trace)
            program.run(self.function, values, self.__name__, num_warps)


def jit(function=None, **options):
    return Kernel(function) if function else jit


def run_time_value(value):
    if isinstance(value, tuple | list):
        return tuple(map(run_time_value, value))
    return to_tensor(value) if isinstance(value, int | float) else value


def run_time_range(*bounds, **hints):
    dtype = sum(map(to_tensor, bounds)).dtype
    return (to_tensor(index, dtype) for index in range(*bounds))


class RunTimeValues(ast.NodeTransformer):
    """Within a kernel, a number becomes a tensor once it is assigned or returned, and `range` gives tensors."""

    def visit_Assign(self, node):
        self.generic_visit(node)
        if node.value:
            node.value = ast.copy_location(ast.Call(ast.Name("__run_time_value", ast.Load()), [node.value], []), node)
        return node

    visit_Return = visit_Assign

    def visit_AnnAssign(self, node):
        return node if ast.unparse(node.annotation).endswith("constexpr") else self.visit_Assign(node)

    def visit_Name(self, node):
        return ast.copy_location(ast.Name("__run_time_range", node.ctx), node) if node.id == "range" else node


def members(module, *names) -> dict:
    return {name: getattr(module, name) for name in names}


def stand_ins() -> SimpleNamespace:
    """The names of Triton 3.6 and of 3.9 together."""
    functions = language.MATH | language.LIBDEVICE
    libdevice = SimpleNamespace(**{name: language.mathematical(name, each) for name, each in functions.items()})
    hopper = SimpleNamespace(
        **members(wgmma, "warpgroup_mma", "warpgroup_mma_init", "warpgroup_mma_wait"),
        fence_async_shared=lambda cluster=False: current().fence(),
        mbarrier=SimpleNamespace(
            **members(mbarrier, "init", "invalidate", "expect", "arrive", "wait"), MBarrierLayout=Layout
        ),
        tma=SimpleNamespace(
            **members(tma, "async_load", "async_store", "store_wait"),
            async_copy_global_to_shared=tma.async_load,
            async_copy_shared_to_global=tma.async_store,
        ),
    )
    layouts = "Auto Blocked Coalesced DistributedLinear DotOperand NVMMADistributed NVMMAShared Slice SwizzledShared"
    common = {
        **DTYPES,
        **language.FUNCTIONS,
        **members(global_memory, "load", "store", "atomic_add"),
        "constexpr": constexpr,
        "static_range": range,
        "extra": SimpleNamespace(libdevice=libdevice),
    }
    gluon_language = SimpleNamespace(
        **common,
        **{f"{name}Layout": Layout for name in layouts.split()},
        **{name: lambda: current().record("barrier") for name in ("thread_barrier", "barrier")},
        allocate_shared_memory=allocate_shared_memory,
        warp_specialize=warp_specialize,
        _core=SimpleNamespace(builtin=lambda function: lambda *arguments: None),  # which only annotate the IR
        nvidia=SimpleNamespace(hopper=hopper),
    )
    host = SimpleNamespace(hopper=SimpleNamespace(TensorDescriptor=tma.TensorDescriptor))
    gluon = SimpleNamespace(jit=jit, constexpr_function=constexpr, language=gluon_language, nvidia=host)
    return SimpleNamespace(
        jit=jit,
        cdiv=lambda x, y: -(-x // y),
        language=SimpleNamespace(**common, PropagateNan=language.PropagateNan, range=run_time_range),
        experimental=SimpleNamespace(gluon=gluon),
    )


TRITON = stand_ins()


def import_stand_in(name, globals=None, locals=None, fromlist=(), level=0):
    package, *path = name.split(".")
    if package != "triton":
        return builtins.__import__(name, globals, locals, fromlist, level)
    return functools.reduce(getattr, path, TRITON) if fromlist else TRITON


def load(source: str) -> ModuleType:
    file = f"{KERNEL_FILE_PREFIX}{hash(source):x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    tree = ast.parse(source, file)
    for node in ast.walk(tree):
        decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
        if any(ast.unparse(decorator).partition("(")[0].endswith("jit") for decorator in decorators):
            RunTimeValues().visit(node)
    module = ModuleType("simulated_kernel")
    module.__builtins__ = vars(builtins) | {
        "__import__": import_stand_in,
        "__run_time_value": run_time_value,
        "__run_time_range": run_time_range,
    }
    exec(compile(ast.fix_missing_locations(tree), file, "exec"), vars(module))
    return module
