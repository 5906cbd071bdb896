"""Every private part of PyTorch that softfuse uses. Both 2.11 and 2.13 have them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.exc import InternalTorchDynamoError, RestartAnalysis, ShortenTraceback, SkipFrame, TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import CompileContext, TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, fake_tensor_tls, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, make_fx
from torch.nn.modules import transformer
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from softfuse.errors import Unsupported

__all__ = [
    "FakeTensor",
    "FloorDiv",
    "HigherOrderOperator",
    "Max",
    "Min",
    "OpOverload",
    "PythonMod",
    "SkipFrame",
    "TorchRuntimeError",
    "disable_proxy_modes_tracing",
    "make_fx",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "unset_fake_temporarily",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SET_GRAD_ENABLED = torch._C._set_grad_enabled
GraphBreak = torch._dynamo.exc.Unsupported
DYNAMO_RESTARTS = (RestartAnalysis,)
CHECKPOINT = tag_activation_checkpoint
SDPA = torch._C._nn.scaled_dot_product_attention
detect_causal_mask = transformer._detect_is_causal_mask
canonical_mask = torch.nn.functional._canonical_mask
without_transforms = temporarily_clear_interpreter_stack
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None, unless a compiled function is running
_AS_USUAL = contextlib.nullcontext()
_HAS_MPS = torch.backends.mps.is_built()  # whose autocast is not among "any"
profiled = torch._C._profiler._RecordFunctionFast
# A later wrapper may do something that `compiled` must not leave out.
_FIRST_UNREAD_WRAPPER = "2.14"


def fake_mode() -> Any:
    return TracingContext.get().fake_mode


def functionalised(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function without mutation, but for a `copy_` to each edited argument at its end.

    `torch.func.functionalize` would fix symbolic sizes, and leave the mutation inside composite ops.
    """

    def run(*args: Any) -> Any:
        wrapped: list[Any] = []

        def keeping_arguments(*inner: Any) -> Any:
            wrapped.extend(inner)
            return function(*inner)

        result = dispatch_functionalize(keeping_arguments, FunctionalTensorMode())(*args)
        for arg, wrapper in zip(args, wrapped, strict=True):
            if isinstance(arg, torch.Tensor) and torch._functionalize_has_metadata_mutation(wrapper.elem):  # type: ignore[attr-defined]
                raise Unsupported("changes the shape of an argument in place")
            if isinstance(arg, torch.Tensor) and torch._functionalize_has_data_mutation(wrapper.elem):  # type: ignore[attr-defined]
                arg.copy_(wrapper.from_functional())
        return result

    return run


def graph_being_traced() -> torch.fx.Graph:
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def expression(number: Any) -> Any:
    """A SymInt as an int or a sympy expression."""
    if not isinstance(number, SYMBOLIC):
        return number
    expr = _cancelled(number.node.expr)
    return int(expr) if expr.is_Integer else expr


@functools.lru_cache(maxsize=4096)
def _cancelled(expr: Any) -> Any:
    """The shape of a view keeps quotients such as `n**2 // n`, which would hide that two sizes are equal."""

    def divided(top: Any, bottom: Any) -> Any:
        ratio = sympy.cancel(top / bottom)
        return ratio if ratio.is_integer else FloorDiv(top, bottom)

    return expr.replace(FloorDiv, divided) if expr.has(FloorDiv) else expr


def first_expression(number: torch.SymInt) -> Any:
    """The expression before any guard proved it equal to another."""
    return number.node._expr


def hint(number: Any) -> Any:
    """The value seen at capture, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def symbol_hints(number: torch.SymInt) -> dict[Any, int]:
    """The value seen at capture of each symbol in it."""
    return {x: int(number.node.shape_env.backed_var_to_val[x]) for x in number.node.expr.free_symbols}


_declared: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def declared_limits(shape_env: Any) -> dict[Any, Any]:
    """The top of each range given to `mark_dynamic`. Dynamo raises if a guard narrows such a range."""
    if shape_env not in _declared:
        _declared[shape_env] = {
            first_expression(size): constraint.vr.upper
            for x in shape_env.tracked_fakes or ()
            for at, constraint in enumerate(getattr(x.symbolic_context, "constraint_sizes", None) or ())
            if hasattr(constraint, "vr") and isinstance(size := x.fake.shape[at], torch.SymInt)
        }
    return {shape_env.replace(symbol): top for symbol, top in _declared[shape_env].items()}


def is_known(shape_env: Any, claim: Any) -> bool:
    """Whether a claim about sizes is true without a guard."""
    return bool(shape_env._maybe_evaluate_static(claim))


def stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the largest stride down."""
    strides = [hint(stride) or float("inf") for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def frames_skipped() -> int:
    """How many frames Dynamo has given up on, and left to run in eager."""
    frames = torch._dynamo.utils.counters["frames"]
    return frames["total"] - frames["ok"]


def breaks_in_stock_layers() -> int:
    """Those that no graph has claimed."""
    return sum(_is_in_stock_layers(x) and not hasattr(x, "is_claimed") for x in torch._dynamo.utils.graph_break_reasons)


def claim_break_in_stock_layers(module: torch.fx.GraphModule) -> bool:
    """Whether the graph ends in one."""
    if (reason := getattr(module, "compile_subgraph_reason", None)) is None:
        return False
    reason.is_claimed = True
    return reason.graph_break and _is_in_stock_layers(reason)


def _is_in_stock_layers(reason: Any) -> bool:
    """Dynamo never resumes within PyTorch's own code. A mask is read only for layers of the user's, where it does."""
    functions = {x.name for x in reason.user_stack if x.filename == transformer.__file__}
    return bool(functions) and detect_causal_mask.__name__ not in functions


def checkpoints_skipped() -> int:
    """How many activation checkpoints Dynamo has left to run in eager."""
    breaks = torch._dynamo.utils.counters["graph_break"]
    return sum(count for cause, count in breaks.items() if "torch.utils.checkpoint.checkpoint" in cause)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage(tensor: torch.Tensor) -> int:
    return unwrapped(tensor).untyped_storage()._cdata


def ends_in_graph_break(module: torch.fx.GraphModule) -> str | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return str(reason.reason).strip().splitlines()[0] if reason and reason.graph_break else None


def bare_forward(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """Calling the module itself would print its generated code beside any error. Dynamo's generates that lazily."""
    getattr(module, "real_recompile", bool)()
    return module.forward


def is_last_recompilation() -> bool:
    compile_id = CompileContext.current_compile_id()
    return bool(compile_id and (compile_id.frame_compile_id or 0) + 1 == torch._dynamo.config.recompile_limit)


def config_setter(**changes: Any) -> Callable[[], Callable[[], None]]:
    """A function that changes Dynamo's settings and returns their undoing, far faster than `config.patch`."""
    return torch._dynamo.config._make_closure_patcher(**changes)  # type: ignore[attr-defined]


def compiled(
    function: Callable, backend: Callable, compiling: Callable[[], Any], note_failure: Callable[[Exception], None]
) -> Callable[[tuple, dict], Any]:
    """`torch.compile`, as a function of `args` and `kwargs`. Each frame is compiled within the context `compiling()`.

    One that Dynamo fails to trace runs in eager, for this call only: the arguments may be at fault. The call cannot
    just be made again, since the frames before a graph break have had their effects.

    PyTorch's wrapper takes longer than a small kernel, for the sake of stances, tracers and transforms. Where none is
    at work, this only hands Dynamo's callback to the interpreter. Guards are checked there, as ever.
    """
    context: Any = torch._dynamo.optimize(backend)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE
        return lambda args, kwargs: function(*args, **kwargs)
    convert = context.callback

    def callback(*args: Any, **kwargs: Any) -> Any:
        with compiling():
            try:
                return convert(*args, **kwargs)
            except (TorchRuntimeError, InternalTorchDynamoError) as error:
                note_failure(error)
                torch._dynamo.utils.counters["frames"]["total"] -= 1  # it is not given up on
                return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)

    # The cache's key.
    callback._torchdynamo_orig_backend = convert._torchdynamo_orig_backend  # type: ignore[attr-defined]
    context.callback = callback
    wrapper = context(function)
    needs_wrapper = torch._dynamo.config.compiled_autograd or torch.__version__ >= _FIRST_UNREAD_WRAPPER
    inner, usual = wrapper._torchdynamo_orig_callable, eval_frame.DynamoStance()

    def call(args: tuple, kwargs: dict) -> Any:
        if needs_wrapper or is_transformed() or vars(eval_frame._stance) != vars(usual) or _is_captured():
            with compiling(), compiling_under_transforms() if is_transformed() else _AS_USUAL:
                return wrapper(*args, **kwargs)
        with torch._C._PreserveDispatchKeyGuard():  # type: ignore[attr-defined]
            prior = set_eval_frame(callback)
            try:
                return inner(*args, **kwargs)
            except BaseException as error:
                set_eval_frame(None)
                end_transforms()
                if isinstance(error, ShortenTraceback):
                    raise error.remove_dynamo_frames() from None
                raise
            finally:
                set_eval_frame(prior)

    return call


def _is_captured() -> bool:
    return bool(TracingContext.try_get() or is_fx_symbolic_tracing() or torch._C._is_tracing())


def allocator(device: torch.device) -> Callable[[tuple, tuple, torch.dtype], torch.Tensor]:
    """`empty_strided`. Where it can be, it is Inductor's, which takes half the time."""
    inductors: Any = torch._C._dynamo.guards

    def anywhere(shape: tuple, strides: tuple, dtype: torch.dtype) -> torch.Tensor:
        if card is not None and card == torch._C._cuda_getDevice():
            return inductors._empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    card = device.index if device.type == "cuda" else None
    return inductors._empty_strided_cpu if device.type == "cpu" else anywhere


def on_card(index: int) -> contextlib.AbstractContextManager:
    """`torch.cuda.device`, but quick where there is nothing to change. A negative index is no card."""
    return _AS_USUAL if index < 0 or index == torch._C._cuda_getDevice() else torch.cuda.device(index)


def no_autocast() -> Any:
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() or _HAS_MPS else _AS_USUAL


def no_modes() -> Any:
    """Hides ops from dispatch modes. A selective checkpoint expects the same ones in each call, and ours vary."""
    return torch._C._DisableTorchDispatch() if torch._C._len_torch_dispatch_stack() else _AS_USUAL


def is_tracing() -> bool:
    has_modes = torch._C._len_torch_dispatch_stack() > 0  # which is quicker to ask
    return has_modes and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def evaluate_symbolically(expr: Any, symbols: Mapping[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expr)


def compile_with_inductor(module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None) -> Any:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=list_mode_options(mode) if mode else None)


def is_inlined() -> bool:
    """While Dynamo traces: whether it is inside a call, and not in the frame that it began with."""
    translator = InstructionTranslator.current_tx()
    return len(translator.output._current_tx) > 1 and not translator.output.export


def has_backend(is_ours: Callable[[Any], bool]) -> bool:
    """While Dynamo traces: whether that is for such a backend, or a wrapper of one."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while backend is not None and not is_ours(backend):
        inner = (getattr(backend, name, None) for name in ("_torchdynamo_orig_backend", "compiler_fn", "func"))
        backend = next(filter(None, inner), None)
    return backend is not None


def calling_module() -> Any:
    """While Dynamo traces: the `self` of the innermost method that it is in."""
    frames = reversed(InstructionTranslator.current_tx().output._current_tx)
    variable = next((x.symbolic_locals["self"] for x in frames if "self" in x.symbolic_locals), None)
    return getattr(variable, "value", None)


def wrap_backend(wrap: Callable[[Any], Any]) -> None:
    """While Dynamo traces: put `wrap(backend)` in place of its backend, for this graph alone."""
    output = InstructionTranslator.current_tx().output
    output.compiler_fn = wrap(output.compiler_fn)


def root_code() -> types.CodeType:
    """While Dynamo compiles: the code of the frame that it began with."""
    return InstructionTranslator.current_tx().f_code


@contextlib.contextmanager
def noting_assignments(note: Callable[[torch.fx.Node, str, Mapping[str, Any], int], None]) -> Iterator[None]:
    """While Dynamo traces, `note` gets each tensor that a variable is set to, its name, modules and call depth."""
    original = TensorVariable.set_name_hint

    def set_name_hint(self: Any, name: str) -> None:
        output = InstructionTranslator.current_tx().output
        note(self.proxy.node, name, output.current_tx.nn_module_stack, len(output._current_tx))
        original(self, name)

    TensorVariable.set_name_hint = set_name_hint  # type: ignore[method-assign]
    try:
        yield
    finally:
        TensorVariable.set_name_hint = original  # type: ignore[method-assign]


def break_at_custom_functions(must_break: Callable[[list[torch.dtype]], bool], cause: str) -> None:
    """Dynamo then leaves an `autograd.Function` to eager, if the dtypes of its tensors call for that."""
    original = AutogradFunctionVariable.call_apply

    def call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        given: list[Any] = []
        VariableTracker.visit(given.append, (args, kwargs))
        if must_break([x.dtype for x in given if x.is_tensor()]):
            torch._dynamo.exc.unimplemented(gb_type=cause, context=self.fn_cls.__name__, explanation=cause, hints=[])
        return original(self, tx, args, kwargs)

    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign]


def _intercept(function: Callable, handle: Callable[[Any, Any, list, dict], Any]) -> None:
    """For one of PyTorch's that Dynamo would put in the graph. Where `handle` gives None, Dynamo goes on as before."""
    handlers = TorchInGraphFunctionVariable._get_handlers()
    earlier = handlers.get(function, lambda *args, **kwargs: None)
    handlers[function] = lambda self, tx, *args, **kwargs: (
        handle(self, tx, list(args), kwargs) or earlier(self, tx, *args, **kwargs)
    )


def specialise_flags(function: Callable, is_wanted: Callable[[], bool]) -> None:
    """Dynamo then guards an argument such as `length > 1`, where it would break the graph once the length changes."""

    def is_flag(x: Any) -> bool:
        return type(x) is SymNodeVariable and isinstance(x.sym_num, torch.SymBool)

    def fixed(x: Any) -> Any:
        return torch._dynamo.utils.specialize_symnode(x) if is_flag(x) else x

    def handle(self: Any, tx: Any, args: list, kwargs: dict) -> Any:
        if not (any(map(is_flag, (*args, *kwargs.values()))) and is_wanted()):
            return None
        return self.call_function(tx, list(map(fixed, args)), {name: fixed(x) for name, x in kwargs.items()})

    _intercept(function, handle)


def trace_instead(function: Callable, stand_in: Callable, is_wanted: Callable[[], bool]) -> None:
    def handle(self: Any, tx: Any, args: list, kwargs: dict) -> Any:
        return VariableTracker.build(tx, stand_in).call_function(tx, args, kwargs) if is_wanted() else None

    _intercept(function, handle)


def argument_source(placeholder: torch.fx.Node) -> str:
    """The Python expression that Dynamo reads an argument of its graph from, such as `L['self'].weight`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", placeholder.name)
    return name() if callable(name) else name


def is_marked_dynamic(tensor: torch.Tensor) -> bool:
    return any(name.startswith("_dynamo_") and "indices" in name for name in vars(tensor))


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    return [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]


def has_bfloat16_dot() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def may_use_amx() -> bool:
    """Asks the operating system, which grants the registers process by process."""
    return torch.cpu._init_amx()


def apply(function: type[torch.autograd.Function], constants: tuple, tensors: Sequence[torch.Tensor]) -> Any:
    """`function.apply`, where no transform is at work and it has no `setup_context`."""
    alive = map(torch._C._functorch.unwrap_if_dead, tensors)
    return super(torch.autograd.Function, function).apply(*constants, *alive)  # type: ignore[misc]


def keeps_graph() -> bool:
    """In a backward pass: whether it may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


@contextlib.contextmanager
def faking_meta_constants() -> Iterator[None]:
    """While Dynamo traces, `torch.tensor(..., device="meta")` gives a real tensor, which other ops would refuse."""
    before, fake_tensor_tls.allow_non_fake_inputs_override = fake_tensor_tls.allow_non_fake_inputs_override, True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_only_mapped() -> bool:
    """Whether no transform but `vmap` is at work."""
    kinds = {x.key() for x in torch._C._functorch.get_interpreter_stack() or ()}
    return kinds <= {torch._C._functorch.TransformType.Vmap} and forward_ad._current_level < 0


def end_transforms() -> None:
    """Those that an error has left at work. A graph has no `finally`."""
    functorch = torch._C._functorch
    while (top := functorch.peek_interpreter_stack()) and top.key() == functorch.TransformType.Vmap:
        functorch._vmap_decrement_nesting()  # in 2.11, the call below would end each twice
    functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)


@contextlib.contextmanager
def compiling_under_transforms() -> Iterator[None]:
    """Dynamo traces under a transform only for backends that run its graph op by op, as ours then does.

    It also refuses views and intermediates there, which are as good as any tensor to us.
    """
    refuse, describe = InstructionTranslator._throw_if_in_functorch, MetaTensorDescriber.describe_tensor

    def as_no_view(self: Any, tensor: torch.Tensor, **options: Any) -> Any:
        found = describe(self, tensor, **options)
        return (
            dataclasses.replace(found, is_view=False, base=None, is_leaf=True) if found.is_functorch_wrapped else found
        )

    InstructionTranslator._throw_if_in_functorch = lambda self: None  # type: ignore[method-assign]
    MetaTensorDescriber.describe_tensor = as_no_view  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        InstructionTranslator._throw_if_in_functorch = refuse  # type: ignore[method-assign]
        MetaTensorDescriber.describe_tensor = describe  # type: ignore[method-assign]


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has tensors that are negated lazily, and zeros that have no memory at all."""
    try:
        if tensor.data_ptr() and not tensor.is_neg():
            return tensor
    except RuntimeError:
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            message = "softfuse takes no `is_grads_batched` or `vectorize=True`. Use torch.func.jacrev or vmap."
            raise RuntimeError(message) from None
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor
