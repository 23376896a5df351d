"""Every private torch interface that the package uses, each with a slower public way back."""

import ctypes
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

# What torch hands to autograd, vmap and operator hooks, for which it declares no types.
Hook: TypeAlias = Any
_Function = TypeVar("_Function", bound=Callable[..., object])
_TeamTask = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call_in_team = _TeamTask(lambda task: task())


class _Probe(torch.autograd.Function):
    """In the older style, which ``torch.func`` refuses to run."""

    @staticmethod
    def forward(ctx: object) -> None:
        return None


def _refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except RuntimeError:
        return True
    return False


def probe_func_transform() -> bool:
    return _refused(_Probe.apply)


def probe_forward_mode() -> bool:
    return not _refused(lambda: forward_ad.make_dual(torch.zeros(()), torch.zeros(())))


def probe_trace() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return torch.jit.is_tracing() or get_proxy_mode() is not None  # type: ignore[attr-defined]


def _in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _in_trace() -> bool:
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(proxy) is not None


def _if_present(private: Callable[[], bool], public: Callable[[], bool]) -> Callable[[], bool]:
    try:
        private()
    except (AttributeError, TypeError):
        return public
    return private


in_func_transform: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", probe_func_transform
)
in_forward_mode = _if_present(_in_forward_mode, probe_forward_mode)
in_trace = _if_present(_in_trace, probe_trace)


def is_transformed() -> bool:
    """Under torch.compile or torch.func, Python can neither read tensors' values nor keep tensors."""
    return torch.compiler.is_compiling() or in_func_transform()


def is_followed(*tensors: Tensor) -> bool:
    """Whether a derivative or a transform may follow these, which a plain loop would lose."""
    recording = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return recording or is_transformed() or in_forward_mode()


def revision(tensor: Tensor) -> Hashable:
    """Differs after any write to the tensor. Without torch's counter it always differs."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):
        return object()


# The public decorator imports the compiler, which takes a second. These releases only set a flag.
_ONLY_SETS_A_FLAG = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)


def trace_time_constant(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``."""
    if not _ONLY_SETS_A_FLAG:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Team(NamedTuple):
    """torch's own OpenMP threads. After each torch operation they spin for milliseconds, so threads
    of ours would have to fight them for the cores, and make a brief job slower than on one thread."""

    run: Callable[[Callable[[], None], int], None]  # a task, on so many threads
    address: int  # of GOMP_parallel, for compiled code


def openmp_team() -> Team | None:
    if os.name != "posix":
        return None
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    start.argtypes = (_TeamTask, ctypes.py_object, ctypes.c_uint, ctypes.c_uint)
    start.restype = None
    address = ctypes.cast(start, ctypes.c_void_p).value or 0
    return Team(lambda task, threads: start(_call_in_team, task, threads, 0), address)
