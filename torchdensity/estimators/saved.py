"""One versioned form of an estimator's state, which checkpoints, model files and pickles all hold."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchdensity._runtime import jsonable
from torchdensity.estimators.fitted import Fitted, fitting, map_tensors, on_device
from torchdensity.estimators.link import LINK

FORMAT_VERSION = 2
DESCRIPTION = "description"


def _key(path: str) -> str:
    """A tensor's name in a checkpoint: "data" for ``data_``, "warp.knots" for ``_warp["knots"]``."""
    name, dot, rest = path.partition(".")
    return name.strip("_") + dot + rest


def _trimmed(_: str, tensor: Tensor) -> Tensor:
    """Without the spare room that ``partial_fit`` keeps behind it, which pickling would write out."""
    spare = tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
    return tensor.detach().clone() if spare else tensor


def _place(state: dict[str, Any], path: str, tensor: Tensor) -> None:
    holder: Any = state
    *outer, last = path.split(".")
    for step in outer:
        holder = holder[int(step) if isinstance(holder, list) else step]
    holder[int(last) if isinstance(holder, list) else last] = tensor


def _check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the saved model has format version {version}, and this torchdensity reads up to "
            f"{FORMAT_VERSION}; upgrade torchdensity"
        )


class Saved(Fitted):
    """The saved state is the arguments, and the attributes named in ``_tensors`` and ``_facts``."""

    _extra_keys: ClassVar[frozenset[str]] = frozenset()  # saved parameters and buffers
    # Values for arguments and state that older saved models lack; a subclass's adds to its bases'.
    # Without an entry, an argument takes its default and a tensor is None.
    _if_absent: ClassVar[dict[str, Any]] = {}

    def _saved_parameters(self) -> dict[str, Any]:
        """The arguments, in a form that a file can hold."""
        return self.get_params(deep=False)

    def _saved_state(self) -> dict[str, Any]:
        """The fitted state, as tensors and plain values."""
        return {name: getattr(self, name) for name in self._state_names()}

    def _upgrade(self, version: int, saved: dict[str, Any]) -> None:
        """Rewrite an older version's arguments and state, where their names or meanings changed.

        A model that was pickled before ``fit`` has only arguments.
        """

    def _restore(
        self, device: torch.device, parameters: dict[str, Any], state: dict[str, Any]
    ) -> None:
        """Adopt a saved fit. Subclasses check it here, before anything changes."""
        self._commit(device, **parameters, **state)

    @classmethod
    @functools.cache
    def _absent_values(cls) -> dict[str, Any]:
        values = dict.fromkeys(cls._tensors) | cls._parameter_defaults()
        for base in reversed(cls.__mro__):
            values |= vars(base).get("_if_absent", {})
        return values

    def _current(
        self, version: int, saved: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Takes the arguments and the state out of ``saved``, as this version has them."""
        _check_version(version)
        if version < FORMAT_VERSION:
            self._upgrade(version, saved)
        absent = self._absent_values()

        def take(names: Iterable[str]) -> dict[str, Any]:
            return {n: saved.pop(n) if n in saved else copy.deepcopy(absent[n]) for n in names}

        parameters = take(self._parameter_defaults())
        if "n_features_in_" not in saved:
            return parameters, {}
        return parameters, take({*self._state_names(), *self._extra_keys & saved.keys()})

    # Checkpoints and model files

    def _described(self) -> tuple[str, dict[str, Tensor]]:
        """JSON, and the fitted tensors that it names."""
        state, tensors = self._saved_state(), dict[str, Tensor]()
        for name in self._tensors:
            state[name] = map_tensors(
                tensors.__setitem__, state[name], name
            )  # None in each one's place
        description = {
            "estimator": type(self).__name__,
            "version": FORMAT_VERSION,
            "parameters": self._saved_parameters(),
            "facts": state,
            "tensors": list(tensors),
        }
        return jsonable.dumps(description), {_key(path): t for path, t in tensors.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.__sklearn_is_fitted__():
            text, tensors = self._described()
            encoded = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            destination[prefix + DESCRIPTION] = encoded.clone()
            destination.update({prefix + k: _trimmed(k, t.detach()) for k, t in tensors.items()})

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
        if DESCRIPTION not in given:
            own = {*map(_key, self._tensors), *self._extra_keys}
            unexpected_keys.extend(prefix + k for k in given if k.partition(".")[0] not in own)
            if self.__sklearn_is_fitted__() or given.keys() - self._extra_keys:
                missing_keys.append(prefix + DESCRIPTION)
            return
        description = jsonable.loads(given.pop(DESCRIPTION).cpu().numpy().tobytes().decode())
        keys = [_key(path) for path in description["tensors"]]
        unexpected_keys.extend(
            prefix + key for key in given if key not in {*keys, *self._extra_keys}
        )
        if not self._is_described_by(description):
            error_msgs.append(
                f"the state is of a {description['estimator']}, not a {type(self).__name__}"
            )
        elif absent := [prefix + key for key in keys if key not in given]:
            missing_keys.extend(absent)
        else:
            self._load(description, given)

    def _is_described_by(self, description: dict[str, Any]) -> bool:
        return any(kind.__name__ == description["estimator"] for kind in type(self).__mro__)

    @fitting
    def _load(
        self, description: dict[str, Any], tensors: dict[str, Tensor], own: bool = False
    ) -> None:
        """Adopt what ``_described`` gave, copying the tensors unless they are this model's ``own``."""
        paths = [*description["tensors"], *self._extra_keys & tensors.keys()]
        placed = self._moved or self.__sklearn_is_fitted__()
        device = (self._placement if placed else tensors[_key(paths[0])]).device
        saved = description["parameters"] | description["facts"]
        for path in paths:
            given = tensors[path if path in self._extra_keys else _key(path)].detach()
            tensor = on_device(given, device, path)
            _place(saved, path, tensor.clone() if tensor is given and not own else tensor)
        for name, value in saved.items():
            if isinstance(value, dict) and value.keys() == jsonable.FUNCTION.keys():
                saved[name] = getattr(self, name.strip("_"), None)
                if not callable(saved[name]):
                    raise ValueError(
                        f"the saved model used its own function as {name.strip('_')}; "
                        "construct this one with the same function, then load"
                    )
        parameters, state = self._current(description.get("version", 1), saved)
        if not state:
            raise KeyError("n_features_in_")
        self._restore(device, parameters, state)

    # Pickles and copies

    def _attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        """Everything that the model holds and cannot make again, with this for its fitted state."""
        tensors = {n: map_tensors(_trimmed, v, n) for n, v in state.items() if n in self._tensors}
        own = {
            "_cache": {},
            "_parameters": dict(self._parameters),
            "_buffers": self._buffers | {LINK: None},
        }
        return super().__getstate__() | state | tensors | own

    @fitting
    def __getstate__(self) -> dict[str, Any]:
        """Beside the saved state go the Module's own attributes, and any that a user has added."""
        state = self._saved_state() if self.__sklearn_is_fitted__() else {}
        return self._attributes(state) | {"_format_version": FORMAT_VERSION}

    @fitting
    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = dict(state)
        trained = {
            k: t for k, t in (saved["_parameters"] | saved["_buffers"]).items() if t is not None
        }
        saved |= {key: trained[key].detach() for key in self._extra_keys & trained.keys()}
        version = saved.pop("_format_version", 1)
        parameters, fitted = self._current(version, saved)
        super().__setstate__(
            {k: v for k, v in saved.items() if k not in self._extra_keys} | parameters
        )
        if version < FORMAT_VERSION:
            # Parameters and buffers that have been added since.
            fresh = type(self)(**parameters)
            self._parameters = fresh._parameters | self._parameters
            self._buffers = fresh._buffers | self._buffers
        self._link()
        if fitted:
            self._restore(self._placement.device, parameters, fitted)

    def __copy__(self) -> Self:
        return self._twin(object.__new__(type(self)), lambda attributes: attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        return self._twin(twin, lambda attributes: copy.deepcopy(attributes, memo))

    @fitting
    def _twin(self, twin: Self, copied: Callable[[dict[str, Any]], dict[str, Any]]) -> Self:
        state = {name: value for name, value in self.__dict__.items() if name in self._tensors}
        twin.__dict__.update(copied(self._attributes(state)))
        twin._link()
        return twin
