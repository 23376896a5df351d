"""A device that is not there: its tensors compute on the CPU, but say that they live elsewhere.

It raises where a GPU would, and counts what a GPU would pay for. As "mps" it also has no float64.
"""

import contextlib
import dataclasses
import traceback
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_MAY_MIX = {
    *("copy_", "new_tensor", "__set__", "backward", "grad", "_has_compatible_shallow_copy_type"),
    *("expand_as", "view_as", "reshape_as", "__setitem__", "is_set_to", "is_same_size"),
}
_INDEXING = {"__getitem__", "index_put", "index_put_"}
_READS = {
    *(
        "_local_scalar_dense",
        "equal",
        "nonzero",
        "masked_select",
        "bincount",
        "_linalg_check_errors",
    ),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave", "_linalg_eigh"),
}
_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh", "set_"}


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def is_away(tensor):
    return getattr(_storage(tensor), "away", False)


def _send(tensor, away=True):
    if (storage := _storage(tensor)) is not None:
        storage.away = away
    return tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclasses.dataclass
class Costs:
    """Where each was incurred. A stall drains the queue: a read, or an unpinned copy from the host."""

    launches: list[str] = dataclasses.field(default_factory=list)
    stalls: list[str] = dataclasses.field(default_factory=list)


class _Operations(TorchDispatchMode):
    def __init__(self, owner):
        super().__init__()
        self.owner = owner

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, owner, name = (
            func(*args, **(kwargs or {})),
            self.owner,
            func.overloadpacket.__name__,
        )
        if owner.calling is None and any(map(is_away, _tensors((args, kwargs)))):
            for tensor in _tensors(result):  # A backward formula, which Python does not see.
                _send(tensor)
        elif not owner.calling:
            return result
        if name in ("median", "nanmedian") and isinstance(result, tuple):
            raise RuntimeError(f"CUDA has no deterministic {name} along an axis; use median_along")
        indices = _tensors(args[1]) if name in ("index", "index_put", "index_put_") else ()
        filling = name != "index" and len(indices) == 1 and args[2].numel() == 1
        if name in _READS or (any(i.dtype == torch.bool for i in indices) and not filling):
            owner.note("stalls", name)
        if not (func.is_view or name in _FREE or name == "_local_scalar_dense"):
            owner.note("launches", name)
        return result


class StandIn(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.costs = torch.device(kind, 0), None
        self.calling = None  # within a call from Python, whether it runs on the device

    def note(self, cost, name):
        if self.costs is not None:
            frames = (f for f in traceback.extract_stack()[::-1] if "torchdensity/" in f.filename)
            where = next(
                (f"{f.filename.rpartition('torchdensity/')[2]}:{f.lineno}" for f in frames), ""
            )
            getattr(self.costs, cost).append(f"{name} {where}")

    @contextlib.contextmanager
    def counting(self):
        self.costs = Costs()
        try:
            yield self.costs
        finally:
            self.costs = None

    def _is_mine(self, device):
        return (
            isinstance(device, str | torch.device) and torch.device(device).type == self.device.type
        )

    def _run(self, away, func, *args, **kwargs):
        before, self.calling = self.calling, away
        try:
            return func(*args, **kwargs)
        finally:
            self.calling = before

    def _arrived(self, tensor):
        if self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("the stand-in for MPS has no float64")
        return _send(tensor)

    def _to(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (self.device if is_away(args[0]) else args[0].device, args[0].dtype, *args[1:])
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        away = is_away(tensor) if device is None else self._is_mine(device)
        queued = away and non_blocking and getattr(_storage(tensor), "pinned", False)
        if (moving := away != is_away(tensor)) and not queued:
            self.note("stalls", "upload" if away else "download")
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        result = self._run(away, tensor.to, CPU if away else device, copy=copy or moving, **options)
        return self._arrived(result) if away else _send(result, False)

    def _attribute(self, name, func, tensor):
        told = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return told[name] if name in told and is_away(tensor) else func(tensor)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if getattr(func, "namespace", "") == "aten":  # From a backward formula.
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(getattr(func.__self__, "__name__", ""), func, args[0])
        if name in ("to", "type_as"):
            return self._to(*args, **kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            _storage(pinned).pinned = True
            return pinned
        if name == "cpu":
            return self._to(args[0], CPU)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return self._to(*args, **{k: v for k, v in kwargs.items() if v is not None})
        if name in ("_parse_to", "device", "backward", "grad"):
            return self._run(None, func, *args, **kwargs)
        given = _tensors(args[0] if name == "__deepcopy__" else (args, kwargs))
        there = [tensor for tensor in given if is_away(tensor)]
        if there and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"can't convert a {self.device} tensor to numpy; use .cpu() first")
            self.note("stalls", name)
            return self._run(False, lambda: func(args[0].clone(), *args[1:], **kwargs))
        here = [tensor for tensor in given if not is_away(tensor) and tensor.ndim]
        if there and here:
            if name not in _MAY_MIX and not (name in _INDEXING and is_away(args[0])):
                raise RuntimeError(f"{name}: found tensors on both {self.device} and the CPU")
            if name in _INDEXING or name in ("copy_", "__setitem__"):
                self.note("stalls", "transfer")
        away = bool(there) if kwargs.get("device") is None else self._is_mine(kwargs["device"])
        if away and kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if (generator := kwargs.get("generator")) is not None and self._is_mine(
            generator.device
        ) != away:
            raise RuntimeError(
                f"{name}: the generator is on {generator.device}, and the tensor is not"
            )
        if away and name in ("tensor", "new_tensor", "as_tensor"):
            self.note("stalls", "upload")
        result = self._run(away, func, *args, **kwargs)
        old = [_storage(tensor) for tensor in given]
        for tensor in _tensors(result) if away else ():
            if name in ("tensor", "as_tensor") and not _storage(tensor).resizable():
                result = tensor = tensor.clone()  # It shared an array's memory.
            if is_away(tensor) or not any(_storage(tensor) is storage for storage in old):
                self._arrived(tensor)
        return result


def _generator_class(mode):
    real = torch.Generator

    class Kind(type(real)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    class Generator(real, metaclass=Kind):
        def __new__(cls, device="cpu"):
            return real.__new__(cls) if mode._is_mine(device) else real(device)

        def __init__(self, device="cpu"):
            pass

        device = mode.device

    return Generator


@contextlib.contextmanager
def _as_cuda(mode, launch):
    from triton.runtime.jit import KernelInterface

    from torchdensity._engine import fallback
    from torchdensity._engine.triton import layout

    def launcher(kernel, grid):
        def counted(*arguments, **options):
            if not all(map(is_away, _tensors(arguments))):
                raise ValueError("a Triton kernel was given a tensor on the CPU")
            mode.note("launches", kernel.fn.__name__)
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                if launch is not None:
                    return launch(kernel, arguments, options)
                return kernel.run(*arguments, grid=grid, warmup=False, **options)

        return counted

    with (
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch.object(layout, "_card", lambda _: layout.Card("cuda", 90, 227 * 1024, 132)),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: 0,
            device=lambda _: contextlib.nullcontext(),
            get_device_name=lambda *_: "stand-in",
            synchronize=lambda *_: None,
        ),
        mock.patch.dict(fallback.failures, clear=True),
    ):
        yield


@contextlib.contextmanager
def stand_in(kind="xpu", launch=None):
    """Within this, ``.device`` of what it gives is a place that tensors and models can be sent to.

    As "cuda" it takes Triton's kernels, which need TRITON_INTERPRET=1, or else a function to
    ``launch`` each with its arguments and options.
    """
    mode, run_backward = StandIn(kind), torch.autograd._engine_run_backward

    def watched_backward(*args, **kwargs):
        with mode:
            return run_backward(*args, **kwargs)

    with (
        _as_cuda(mode, launch) if kind == "cuda" else contextlib.nullcontext(),
        mock.patch.object(torch.autograd, "_engine_run_backward", watched_backward),
        mock.patch.object(torch, "Generator", _generator_class(mode)),
        # Its hooks see a tensor's device from both sides of the pretence.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda _: None),
        _Operations(mode),
        mode,
    ):
        yield mode
