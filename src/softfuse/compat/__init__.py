"""Every private part of PyTorch that softfuse uses, under one name. Both 2.11 and 2.13 have them."""

# ruff: noqa: F401, F403

from torch._dynamo.exc import SkipFrame, TorchRuntimeError
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from softfuse.compat.arithmetic import *
from softfuse.compat.calls import *
from softfuse.compat.eager import *
from softfuse.compat.frames import *
from softfuse.compat.hooks import *
from softfuse.compat.sizes import *
from softfuse.compat.tracing import *
from softfuse.compat.transforms import *
