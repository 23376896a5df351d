"""What every estimator shares: parameters, fitted state, devices and scikit-learn's hooks."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchdensity._runtime.tensors import as_float_tensor, check_points, check_size
from torchdensity._runtime.upstream import is_transformed, revision

_Method = TypeVar("_Method", bound=Callable[..., Any])
_DESCRIPTION = "description"
_FUNCTION = {"function": True}
with torch.inference_mode(False):
    _UNPLACED = torch.empty(0, dtype=torch.float32, device="cpu")


class NotFittedError(ValueError, AttributeError):
    """The estimator was used before ``fit``."""


def fitting(method: _Method) -> _Method:
    """Run a method so that the tensors it makes are plain: usable later with or without autograd."""

    @functools.wraps(method)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return method(*args, **kwargs)

    return cast(_Method, plain)


def like_input(result: Tensor, given: Any) -> Any:
    """scikit-learn's verbs answer a tensor with a tensor, and anything else with NumPy."""
    return result if isinstance(given, Tensor) else result.numpy(force=True)


def _column_names(table: Any) -> list[str] | None:
    names = list(getattr(table, "column_names", None) or getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "to_numpy"):
        return value.to_numpy().tolist()
    if isinstance(value, range):
        return list(value)
    if callable(value):
        return _FUNCTION
    raise TypeError(f"cannot save {value!r}: it is not a number, text or an array")


class Estimator(nn.Module):
    """Constructors only store their arguments; ``fit`` sets all the fitted state at once, last.

    Fitted tensors are not buffers, because DistributedDataParallel would overwrite every rank's
    with rank 0's. They still follow ``.to()`` and appear in ``state_dict()``.
    """

    _tensors: ClassVar[tuple[str, ...]] = ()  # attributes that hold a tensor or None
    _facts: ClassVar[tuple[str, ...]] = ()  # attributes that JSON can hold
    _extra_keys: ClassVar[frozenset[str]] = frozenset()  # saved parameters and buffers
    _estimator_kind: ClassVar[str] = "density_estimator"
    _checks_own_values: ClassVar[bool] = False  # finds NaN in passing, more cheaply
    _COMMON_FACTS = ("n_features_in_", "_feature_names", "_flat")

    n_features_in_: int
    _feature_names: list[str] | None
    _flat: bool  # fitted on (N,), so it scores elementwise
    _placement: Tensor  # empty; follows .to()
    _moved: bool
    _cache: dict[Any, Any]

    def __init__(self, **parameters: Any) -> None:
        super().__init__()
        # Past Module.__setattr__, which would adopt a Parameter or Module given as an argument.
        self.__dict__.update(parameters)
        self.__dict__.update(_placement=_UNPLACED, _moved=False, _cache={})

    # scikit-learn's protocol

    @classmethod
    def _parameter_defaults(cls) -> dict[str, Any]:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        return {parameter.name: parameter.default for parameter in parameters}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in self._parameter_defaults()}

    def set_params(self, **parameters: Any) -> Self:
        """Change the constructor's arguments; they take effect at the next ``fit``."""
        known = self._parameter_defaults()
        for name in parameters.keys() - known.keys():
            raise ValueError(
                f"{type(self).__name__} has no parameter {name!r}; it has {', '.join(known)}"
            )
        self.__dict__.update(parameters)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_features_in_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        classifier = self._estimator_kind == "classifier"
        return Tags(
            estimator_type=self._estimator_kind,
            target_tags=TargetTags(required=classifier),
            classifier_tags=ClassifierTags() if classifier else None,
            input_tags=InputTags(one_d_array=True),
        )

    def extra_repr(self) -> str:
        defaults = self._parameter_defaults()
        shown = {name: repr(value) for name, value in self.get_params().items()}
        return ", ".join(f"{k}={text}" for k, text in shown.items() if text != repr(defaults[k]))

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names of the table given to ``fit``, if it had any."""
        if self._feature_names is None:
            raise AttributeError("feature_names_in_")
        return np.array(self._feature_names, dtype=object)

    # Input

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit(X) first")

    def _training_points(self, X: Any, appending: bool = False) -> tuple[Tensor, dict[str, Any]]:
        """Checked (N, D) points, which may share memory with ``X``, and the facts about them."""
        device = self._placement.device if self._moved or appending else None
        points = as_float_tensor(self._by_name(X, "X") if appending else X, "X", device).detach()
        if points.ndim not in (1, 2):
            raise ValueError(f"X must have shape (N, D) or (N,), got {tuple(points.shape)}")
        facts = {"_feature_names": _column_names(X), "_flat": points.ndim == 1}
        points = points[:, None] if points.ndim == 1 else points
        if len(points) == 0:
            raise ValueError("X is empty; it needs at least one row")
        check_size(len(points), points.shape[1], "X")
        if not self._checks_own_values:
            check_points(points, "X")
        if appending:
            self._check_features(points.shape[1], "X")
            facts = {name: getattr(self, name) for name in facts}
        elif (names := _column_names(X)) and len(set(names)) < len(names):
            raise ValueError(f"X repeats a column name: {names}; rename the columns")
        if self._placement.dtype == torch.float64:
            points = points.double()
        return points, {**facts, "n_features_in_": points.shape[1]}

    def _by_name(self, table: Any, name: str) -> Any:
        """A table's columns in the order of ``fit``."""
        if self._feature_names is None or isinstance(table, Tensor):
            return table
        names = _column_names(table)
        if names is None or names == self._feature_names:
            return table
        if missing := [column for column in self._feature_names if column not in names]:
            raise ValueError(f"{name} lacks the columns {missing} that the model was fitted on")
        return np.column_stack([table[column] for column in self._feature_names])

    def _check_features(self, count: int, name: str) -> None:
        if count != self.n_features_in_:
            raise ValueError(
                f"{name} has {count} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )

    def _query_points(self, X: Any, name: str = "X") -> tuple[Tensor, tuple[int, ...]]:
        """Queries as (M, D) on the model's device, and the shape that their scores should take."""
        self._require_fitted()
        query = as_float_tensor(self._by_name(X, name), name, self._placement.device)
        single = self.n_features_in_ == 1
        if self._flat or (single and query.ndim < 2):
            query = query[..., None]
        self._check_features(query.shape[-1] if query.ndim else 1, name)
        check_size(query.numel() // self.n_features_in_, 1, name)
        rows = query if query.ndim == 2 else query.reshape(-1, self.n_features_in_)
        return rows, tuple(query.shape[:-1])

    # State

    def _commit(self, device: torch.device, **state: Any) -> None:
        if device != self._placement.device:
            state["_placement"] = self._placement.new_empty(0, device=device)
        self.__dict__.update(state, _cache={})

    def _cached(self, key: Any, build: Callable[[bool], Any]) -> Any:
        """``build(True)``, kept until a fitted tensor changes, or ``build(False)`` if that is unsafe."""
        if is_transformed():
            return build(False)
        tensors = [t for name in self._tensors if (t := self.__dict__[name]) is not None]
        if self._is_training() or any(t.requires_grad or t.is_inference() for t in tensors):
            return build(False)
        cache, stamp = self._cache, [(id(t), revision(t)) for t in tensors]
        entry = cache.get(key)
        if entry is None or entry[0] != stamp:
            entry = cache[key] = (stamp, fitting(build)(True), tensors)
        return entry[1]

    def _is_training(self) -> bool:
        """Whether an optimiser could be changing the model."""
        return any(parameter is not None for parameter in self._parameters.values())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        placement = fn(self._placement)
        tensors = {name: self.__dict__.get(name) for name in self._tensors}
        moved = {name: fn(t) for name, t in tensors.items() if t is not None}
        self._moved |= placement.device != self._placement.device
        self.__dict__.update(moved, _placement=placement, _cache={})
        super()._apply(fn, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        tensors = {
            name: _trimmed(t) for name in self._tensors if (t := state.get(name)) is not None
        }
        return state | tensors | {"_cache": {}}

    def _saved_parameters(self) -> dict[str, Any]:
        return self.get_params()

    def _saved_state(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in (*self._tensors, *self._facts, *self._COMMON_FACTS)
        }

    def _restore(
        self, device: torch.device, parameters: dict[str, Any], state: dict[str, Any]
    ) -> None:
        """Adopt a saved fit. Subclasses check it here, before anything changes."""
        self._commit(device, **parameters, **state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.__sklearn_is_fitted__():
            return
        state = self._saved_state()
        tensors = {name: t for name in self._tensors if (t := state.pop(name)) is not None}
        description = {
            "estimator": type(self).__name__,
            "parameters": self._saved_parameters(),
            "facts": state,
            "tensors": list(tensors),
        }
        text = bytearray(json.dumps(description, default=_as_json).encode())
        destination[prefix + _DESCRIPTION] = torch.frombuffer(text, dtype=torch.uint8).clone()
        destination.update(
            {prefix + name.strip("_"): _trimmed(t.detach()) for name, t in tensors.items()}
        )

    @fitting
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key[len(prefix) :]: t for key, t in state_dict.items() if key.startswith(prefix)}
        own_keys = {_DESCRIPTION, *(name.strip("_") for name in self._tensors), *self._extra_keys}
        unexpected_keys.extend(prefix + key for key in given if key not in own_keys)
        if _DESCRIPTION not in given:
            if self.__sklearn_is_fitted__() or given.keys() - self._extra_keys:
                missing_keys.append(prefix + _DESCRIPTION)
            return
        description = json.loads(given[_DESCRIPTION].cpu().numpy().tobytes())
        if description["estimator"] not in (kind.__name__ for kind in type(self).__mro__):
            error_msgs.append(
                f"the state is of a {description['estimator']}, not a {type(self).__name__}"
            )
            return
        keys = {name: name.strip("_") for name in description["tensors"]}
        if absent := [prefix + key for key in keys.values() if key not in given]:
            missing_keys.extend(absent)
            return
        placed = self._moved or self.__sklearn_is_fitted__()
        device = self._placement.device if placed else given[next(iter(keys.values()))].device
        keys |= {key: key for key in self._extra_keys if key in given}
        state = dict.fromkeys(self._tensors) | {
            name: _copy_to(given[key], device) for name, key in keys.items()
        }
        state |= {name: description["facts"][name] for name in (*self._facts, *self._COMMON_FACTS)}
        saved = description["parameters"]
        parameters = {name: saved[name] for name in self._parameter_defaults() if name in saved}
        for section in (parameters, state):
            for name, value in section.items():
                if isinstance(value, dict) and value == _FUNCTION:
                    section[name] = getattr(self, name.strip("_"))
                    if not callable(section[name]):
                        raise ValueError(
                            f"the saved model used its own function as {name.strip('_')}; "
                            "construct this one with the same function, then load"
                        )
        self._restore(device, parameters, state)


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype == torch.float64:
        tensor = as_float_tensor(tensor, "state", device)
    return tensor.detach().to(device, copy=True)


def _trimmed(tensor: Tensor) -> Tensor:
    """Without the spare room that ``partial_fit`` keeps behind it, which pickling would write out."""
    spare = tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
    return tensor.detach().clone() if spare else tensor
