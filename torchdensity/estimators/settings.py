"""An estimator's constructor arguments, and scikit-learn's conventions, which need no scikit-learn."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import nn

# scikit-learn's ways to tune a search, which never change the answer here.
_TUNING = frozenset({"algorithm", "leaf_size", "n_jobs", "atol", "breadth_first"})
# Its ways to choose a distance, with the values that mean the Euclidean one.
_EUCLIDEAN: dict[str, tuple[Any, ...]] = {
    "metric": ("euclidean", "l2", "minkowski"),
    "metric_params": (None, {}),
    "p": (2,),
}
_ROUTED = ("fit", "partial_fit", "score", "predict", "predict_proba", "predict_log_proba")


class NotFittedError(ValueError, AttributeError):
    """The estimator was used before ``fit``. scikit-learn's error of this name catches it too."""

    def __new__(cls, *args: Any) -> Self:
        # Whoever catches scikit-learn's has imported it, so we never have to.
        theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", None)
        kind: Any = cls
        return super().__new__(kind if theirs is None else _joined(kind, theirs), *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFittedError, self.args


@functools.cache
def _joined(ours: type, theirs: type) -> Any:
    return ours if issubclass(ours, theirs) else type(ours.__name__, (ours, theirs), {})


@functools.cache
def _defaults(method: Callable[..., Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


class _RequestSetter:
    """``set_fit_request`` and its like; each exists only where its method takes metadata."""

    def __init__(self, method: str) -> None:
        self.method = method

    def __get__(self, estimator: "Settings | None", owner: type["Settings"]) -> Any:
        known, method = owner._metadata(self.method), self.method
        if not known:
            raise AttributeError(f"set_{method}_request")

        def set_request(self: Settings, **requests: bool | str | None) -> Settings:
            """Say which metadata scikit-learn should route to this method: True, False or an alias."""
            from sklearn import get_config
            from sklearn.utils.metadata_routing import UNCHANGED

            if not get_config()["enable_metadata_routing"]:
                raise RuntimeError(
                    "This method is only available when metadata routing is enabled; "
                    "call sklearn.set_config(enable_metadata_routing=True)"
                )
            if unknown := requests.keys() - known:
                raise TypeError(f"{method} takes {', '.join(known)}, but not {', '.join(unknown)}")
            changed = {(method, k): alias for k, alias in requests.items() if alias != UNCHANGED}
            self._routing(self._requests | changed)
            self._requests = self._requests | changed
            return self

        return set_request if estimator is None else set_request.__get__(estimator)


class Settings(nn.Module):
    """Constructors only store their arguments; ``fit`` checks them."""

    _estimator_kind: ClassVar[str] = "density_estimator"
    _requests: dict[tuple[str, str], Any] = {}  # noqa: RUF012 (replaced, never changed)
    training = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # scikit-learn would take ``**ignored`` for an argument of that name.
        signature = inspect.signature(constructor := cls.__init__)
        if (rest := signature.parameters.get("ignored")) and rest.kind == rest.VAR_KEYWORD:
            named = list(signature.parameters.values())[:-1]
            constructor.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]

    def __init__(self, ignored: dict[str, Any] | None = None, /, **parameters: Any) -> None:
        """``ignored`` holds any further keywords, of which scikit-learn's tuning ones are allowed."""
        super().__init__()
        # Past Module.__setattr__, which would adopt a Parameter or Module given as an argument.
        self.__dict__.update(parameters)
        del self.__dict__["training"]  # scikit-learn allows no public attribute but the arguments.
        for name, value in (ignored or {}).items():
            if not self._ignores(name, value):
                raise TypeError(
                    f"{type(self).__name__}() got an unexpected keyword argument {name!r}"
                )

    def _ignores(self, name: str, value: Any) -> bool:
        if name in _EUCLIDEAN and value not in _EUCLIDEAN[name]:
            raise ValueError(
                f"{type(self).__name__} measures Euclidean distances, so it cannot take {name}={value!r}"
                + "; use SphericalKernelDensity" * (value in ("haversine", "cosine"))
            )
        return name in _TUNING or name in _EUCLIDEAN

    @classmethod
    def _parameter_defaults(cls) -> dict[str, Any]:
        return _defaults(cls.__init__)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments; if ``deep``, also those of an estimator among them."""
        parameters = {name: getattr(self, name) for name in self._parameter_defaults()}
        for name, value in list(parameters.items()):
            if deep and isinstance(value, Settings):
                parameters |= {f"{name}__{key}": v for key, v in value.get_params().items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Change the constructor's arguments; they take effect at the next ``fit``."""
        known, inner = self._parameter_defaults(), []
        own = {name: value for name, value in parameters.items() if name in known}
        for name in parameters.keys() - own.keys():
            outer, _, rest = name.partition("__")
            if outer in known and isinstance(
                part := own.get(outer, getattr(self, outer)), Settings
            ):
                inner.append((part, {rest: parameters[name]}))
            elif not self._ignores(name, parameters[name]):
                raise ValueError(
                    f"{type(self).__name__} has no parameter {name!r}; it has {', '.join(known)}"
                )
        for part, changes in inner:
            part.set_params(**changes)
        for name, value in own.items():
            setattr(self, name, value)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ and name in self._parameter_defaults():
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        defaults = self._parameter_defaults()
        shown = {name: repr(value) for name, value in self.get_params(deep=False).items()}
        return ", ".join(f"{k}={text}" for k, text in shown.items() if text != repr(defaults[k]))

    def __sklearn_clone__(self) -> Self:
        from sklearn.base import clone

        parameters = self.get_params(deep=False)
        fresh = type(self)(**{name: clone(v, safe=False) for name, v in parameters.items()})
        if self._requests:
            fresh._requests = self._requests
        return fresh

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        kind = self._estimator_kind
        return Tags(
            estimator_type=kind,
            target_tags=TargetTags(required=kind in ("classifier", "regressor")),
            classifier_tags=ClassifierTags() if kind == "classifier" else None,
            regressor_tags=RegressorTags() if kind == "regressor" else None,
        )

    @classmethod
    def _metadata(cls, method: str) -> list[str]:
        """The method's arguments other than the data and the target."""
        names = _defaults(getattr(cls, method)) if hasattr(cls, method) else ()
        return [name for name in names if name not in ("X", "y")]

    def _routing(self, requests: dict[tuple[str, str], Any]) -> Any:
        from sklearn.utils.metadata_routing import MetadataRequest

        routing = MetadataRequest(owner=type(self).__name__)
        for method in _ROUTED:
            for name in self._metadata(method):
                getattr(routing, method).add_request(param=name, alias=requests.get((method, name)))
        return routing

    def get_metadata_routing(self) -> Any:
        """What each method asks scikit-learn's pipelines and searches to pass on to it."""
        return self._routing(self._requests)

    set_fit_request = _RequestSetter("fit")
    set_partial_fit_request = _RequestSetter("partial_fit")
    set_score_request = _RequestSetter("score")
    set_predict_request = _RequestSetter("predict")
    set_predict_proba_request = _RequestSetter("predict_proba")
    set_predict_log_proba_request = _RequestSetter("predict_log_proba")
