"""An estimator's fitted state: setting it, moving and casting it, and what is derived from it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self, TypeVar, cast

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity._runtime.upstream import is_transformed, revision
from torchdensity.estimators.link import LINK, Link
from torchdensity.estimators.settings import NotFittedError, Settings

_Method = TypeVar("_Method", bound=Callable[..., Any])
# A cast must leave a column's typical deviation at least this many of the new type's steps.
_FEWEST_STEPS = 4
with torch.inference_mode(False):
    _UNPLACED = torch.empty(0, dtype=torch.float32, device="cpu")


def fitting(method: _Method) -> _Method:
    """Run a method so that the tensors it makes are plain: usable later with or without autograd."""

    @functools.wraps(method)
    def plain(*args: Any, **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return method(*args, **kwargs)
        if not torch.is_grad_enabled():
            return method(*args, **kwargs)
        with torch.set_grad_enabled(False):
            return method(*args, **kwargs)

    return cast(_Method, plain)


def map_tensors(change: Callable[[str, Tensor], Any], value: Any, path: str) -> Any:
    """``value`` with ``change(path, tensor)`` for each tensor in it, through dicts and lists."""
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(change, item, f"{path}.{i}") for i, item in enumerate(value)]
    return value


def _in_range(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the float type can hold the tensor's largest finite value."""
    if tensor.is_meta or tensor.numel() == 0:
        return True
    largest, limits = float(tensor.nan_to_num(0, 0, 0).abs().max()), torch.finfo(dtype)
    return largest == 0 or limits.tiny <= largest <= limits.max


def _keeps_spread(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the float type's steps are fine beside each column's spread, as is not so for timestamps."""
    if tensor.is_meta or tensor.numel() == 0:
        return True
    tensor = tensor.cpu()  # CUDA refuses these medians under deterministic algorithms.
    centre, limits = tensor.median(0).values, torch.finfo(dtype)
    offsets = (tensor - centre).abs()
    # NaN for a constant column, which passes.
    spread = offsets.masked_fill(offsets == 0, torch.nan).nanmedian(0).values
    return not (spread < _FEWEST_STEPS * limits.eps * centre.abs().clamp_min(limits.tiny)).any()


def on_device(tensor: Tensor, device: torch.device, name: str) -> Tensor:
    """In its own type, unless that is float64 and the device has none."""
    if tensor.dtype != torch.float64 or widest_float(device) == torch.float64:
        return tensor.to(device)
    if not _in_range(tensor, torch.float32):
        raise ValueError(
            f"{device} has no float64, and {name} is beyond float32's range; rescale it"
        )
    return tensor.float().to(device)


class Fitted(Settings):
    """``fit`` sets all the fitted state at once, last.

    Fitted tensors are not buffers, because DistributedDataParallel would overwrite every rank's
    with rank 0's. They still follow ``.to()`` and appear in ``state_dict()``.
    """

    # Attributes that hold a tensor, None, or dicts and lists of tensors and plain values.
    _tensors: ClassVar[tuple[str, ...]] = ()
    # Those that .half() and .float() round. Weights, totals, widths and the rest keep their digits.
    _rounded: ClassVar[tuple[str, ...]] = ("data_",)
    _facts: ClassVar[tuple[str, ...]] = ()  # attributes that hold plain values
    _COMMON_FACTS: ClassVar[tuple[str, ...]] = ("n_features_in_",)

    n_features_in_: int
    _placement: Tensor  # empty; follows .to()
    _moved: bool
    _cache: dict[Any, Any]

    def __init__(self, ignored: dict[str, Any] | None = None, /, **parameters: Any) -> None:
        super().__init__(ignored, _placement=_UNPLACED, _moved=False, _cache={}, **parameters)
        self._link()

    def _link(self) -> None:
        self._buffers[LINK] = Link.of(self, self._placement.device)
        self._non_persistent_buffers_set.add(LINK)

    @fitting
    def _follow(self, source: "Fitted") -> None:
        """Take a copy of the fitted state of ``source``, leaving parameters and buffers alone."""
        if type(source) is not type(self) or not source.__sklearn_is_fitted__():
            return
        if (identity := source._recall("identity")) is None:
            source._remember("identity", identity := object())
        if self._recall("identity") is identity:
            return
        device = (self if self._moved or self.__sklearn_is_fitted__() else source)._placement.device

        def copied(path: str, tensor: Tensor) -> Tensor:
            result = on_device(tensor.detach(), device, path)
            return result.clone() if result.device == tensor.device else result

        state = {name: getattr(source, name) for name in self._state_names()}
        state |= {name: map_tensors(copied, state[name], name) for name in self._tensors}
        self._commit(device, **state)
        self._remember("identity", identity)

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in self.__dict__

    def _require_fitted(self) -> None:
        if "n_features_in_" not in self.__dict__:
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit(X) first")

    @classmethod
    def _state_names(cls) -> tuple[str, ...]:
        return (*cls._tensors, *cls._facts, *cls._COMMON_FACTS)

    def _commit(self, device: torch.device, **state: Any) -> None:
        if device != self._placement.device:
            self.__dict__["_placement"] = _placed(self._placement.dtype, device)
            self._link()
        self.__dict__.update(state, _cache={})

    def _settle(self) -> None:
        """Work out any fitted state that has been put off."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._parameter_defaults() or name in self._state_names():
            self.__dict__["_cache"] = {}

    def _fitted_tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for name in self._tensors:
            if isinstance(value := self.__dict__.get(name), Tensor):
                found.append(value)
            elif value is not None:
                map_tensors(lambda _, tensor: found.append(tensor), value, name)
        return found

    def _remember(self, key: Hashable, value: Any) -> None:
        """Keep something derived from the model, until its state or an argument changes."""
        self._cache[key] = (value, [(t, revision(t)) for t in self._fitted_tensors()])

    def _recall(self, key: Hashable) -> Any:
        """What ``_remember`` kept, or None."""
        entry = self._cache.get(key)
        if entry is None:
            return None
        for tensor, stamp in entry[1]:
            if revision(tensor) != stamp or tensor.requires_grad:
                return None
        return entry[0]

    def _cached(self, key: Hashable, build: Callable[[bool], Any]) -> Any:
        """``build(True)``, kept until the model changes, or ``build(False)`` if that is unsafe."""
        if is_transformed() or (self._parameters and self._is_training()):
            return build(False)
        if (value := self._recall(key)) is not None:
            return value
        for tensor in self._fitted_tensors():
            if tensor.requires_grad or tensor.is_inference():
                return build(False)
        value = _built(build)
        self._remember(key, value)
        return value

    def _is_training(self) -> bool:
        """Whether an optimiser could be changing the model."""
        for parameter in self._parameters.values():  # noqa: SIM110 (any() takes four times as long)
            if parameter is not None:
                return True
        return False

    def _may_round(self, name: str, tensor: Tensor, dtype: torch.dtype) -> bool:
        return name in self._rounded and _in_range(tensor, dtype) and _keeps_spread(tensor, dtype)

    @fitting
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self._placement.float()).device

        def follow(path: str, tensor: Tensor) -> Tensor:
            if tensor.dtype == torch.float64 != widest_float(device):
                tensor = on_device(tensor, device, path)
            dtype = fn(tensor.new_empty(0)).dtype
            if dtype == tensor.dtype:
                return fn(tensor)
            widens = dtype.itemsize > tensor.itemsize
            rounds = not widens and self._may_round(path.partition(".")[0], tensor, dtype)
            return (
                fn(tensor)
                if tensor.is_floating_point() and (widens or rounds)
                else tensor.to(device)
            )

        state = {
            n: map_tensors(follow, v, n) for n, v in self.__dict__.items() if n in self._tensors
        }
        buffers = {
            name: map_tensors(follow, t, name) for name, t in self._buffers.items() if name != LINK
        }
        placement = fn(_within_reach(self._placement, device))
        super()._apply(lambda tensor: fn(_within_reach(tensor, device)), recurse)
        self._buffers.update(buffers)
        self._moved |= device != self._placement.device
        self.__dict__.update(state, _placement=placement, _cache={})
        self._link()
        return self


@fitting
def _built(build: Callable[[bool], Any]) -> Any:
    return build(True)


def _within_reach(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(widest_float(device)) if tensor.dtype == torch.float64 else tensor


def _placed(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(
        0, dtype=widest_float(device) if dtype == torch.float64 else dtype, device=device
    )
