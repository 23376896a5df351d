"""What the kernel density estimators share: their data, their bandwidth and its training."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchdensity._kernels.lookup import KernelLike, find_kernel, kernel_name
from torchdensity._model.bandwidth import BANDWIDTH_TYPES, Bandwidth
from torchdensity._model.making import make_mixture
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import Space
from torchdensity._runtime.arguments import check_rtol
from torchdensity._runtime.tensors import (
    as_float_tensor,
    cast,
    check_scales,
    in_ascending_order,
    widest_float,
)
from torchdensity._selection.rules import warn_if_degenerate
from torchdensity._selection.selection import (
    Request,
    check_usable,
    select_adaptive,
    select_bandwidth,
)
from torchdensity.estimators.base import fitting
from torchdensity.estimators.density import (
    CalibratedDensity,
    excluded_rows,
    one_per_row,
    sample_shape,
    sample_weights,
)
from torchdensity.estimators.distribution import KernelDistribution
from torchdensity.estimators.growth import Appender


class KernelEstimator(CalibratedDensity):
    """Subclasses say how to choose a bandwidth, and which mixture their data makes."""

    _tensors = ("data_", "weights_", "scales_", "bandwidth_history_", "_bandwidth")
    _facts: ClassVar[tuple[str, ...]] = (
        "_kernel",
        "degenerate_axes_",
        "guards_",
        "converged_",
        "history_",
    )
    _extra_keys = frozenset({"log_stretch", "reference_factor"})

    bandwidth: Any
    trainable: bool
    adaptive = False
    rtol: float | None
    random_state: int | None
    progress: bool

    data_: Tensor
    weights_: Tensor | None
    scales_: Tensor | None
    degenerate_axes_: list[int]
    guards_: list[str]
    converged_: bool
    history_: list[float]
    bandwidth_history_: Tensor | None
    log_stretch: nn.Parameter | None
    reference_factor: Tensor | None
    _bandwidth: Tensor
    _kernel: KernelLike

    def __init__(self, **parameters: Any) -> None:
        super().__init__(**parameters)
        # The parameter exists before fit, and is never rebound, so any optimiser made earlier holds it.
        self.register_parameter(
            "log_stretch", nn.Parameter(torch.zeros(())) if self.trainable else None
        )
        self.register_buffer("reference_factor", None)

    def _request(self, data: Tensor, new: Tensor, **common: Any) -> tuple[Request, dict[str, Any]]:
        """Check the settings and the ``new`` rows; returns what to ask for, and state to keep."""
        raise NotImplementedError

    def _space(self) -> Space:
        raise NotImplementedError

    @fitting
    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, sample_scale: Any = None
    ) -> Self:
        """Copy (N, D) or (N,) data and resolve the bandwidth; ``y`` is ignored.

        ``sample_scale`` gives each point its own multiple of the bandwidth.
        """
        data, facts = self._training_points(X)
        columns = (data, sample_weights(sample_weight, data), _sample_scales(sample_scale, data))
        copies = [
            c if c is None else c.clone(memory_format=torch.contiguous_format) for c in columns
        ]
        self._fit(copies[0], copies[1], copies[2], facts, len(data))
        return self

    @fitting
    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, sample_scale: Any = None
    ) -> Self:
        """Append rows. A rule then sees all the data so far; a trainable bandwidth keeps its value."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, sample_scale)
        new, facts = self._training_points(X, appending=True)
        new_weights = sample_weights(sample_weight, new, allow_all_zero=True)
        new_scales = _sample_scales(sample_scale, new)
        appender, counts = self._cache.get("appender") or Appender(), (len(self.data_), len(new))
        data = appender.extend("data", self.data_, new)
        weights = appender.extend_optional("weights", self.weights_, new_weights, *counts)
        old_scales = None if self.adaptive else self.scales_
        scales = appender.extend_optional("scales", old_scales, new_scales, *counts)
        if self.reference_factor is not None and self.adaptive:
            raise ValueError(
                "partial_fit cannot update adaptive scales under a trainable bandwidth; use fit"
            )
        if self.reference_factor is None:
            self._fit(data, weights, scales, facts, len(new), earlier=self._cache.get("spread"))
        else:
            self._request(data, new, weights=weights, scales=scales)
            self._commit(data.device, data_=data, weights_=weights, scales_=scales)
        self._cache["appender"] = appender
        return self

    def _fit(
        self, data: Any, weights: Any, scales: Any, facts: Any, added: int, earlier: Any = None
    ) -> None:
        check_rtol(self.rtol)
        request, state = self._request(
            data,
            data if added == len(data) else data[len(data) - added :],
            weights=weights,
            scales=scales,
            random_state=self.random_state,
            progress=self.progress,
        )
        if not self.adaptive:
            chosen = select_bandwidth(request, earlier)
        elif scales is None:
            chosen, scales = select_adaptive(request)
        else:
            raise ValueError("sample_scale and adaptive=True both set the scales; choose one")
        warn_if_degenerate(chosen.degenerate_axes)
        self._commit(
            data.device,
            data_=data,
            weights_=weights,
            scales_=scales,
            _bandwidth=chosen.bandwidth,
            degenerate_axes_=chosen.degenerate_axes,
            guards_=chosen.guards,
            converged_=chosen.converged,
            history_=chosen.objectives,
            bandwidth_history_=chosen.steps,
            **facts,
            **state,
        )
        self._start_training_from()
        if chosen.spread is not None:
            self._cache["spread"] = (chosen.spread, len(data))

    def _start_training_from(
        self, reference: Tensor | None = None, stretch: Tensor | None = None
    ) -> None:
        if not self.trainable:
            self._parameters["log_stretch"] = self._buffers["reference_factor"] = None
            return
        if reference is None or stretch is None:
            reference = Bandwidth.of(self._bandwidth).factor[0].clone()
            stretch = self.data_.new_zeros(self._bandwidth.shape)
        if self.log_stretch is None:
            self.log_stretch = nn.Parameter(stretch)
        self.log_stretch.data, self.log_stretch.grad = stretch, None
        self.reference_factor = reference

    def _saved_state(self) -> dict[str, Any]:
        return super()._saved_state() | {"_bandwidth": self._wide_bandwidth()}

    def _restore(
        self, device: torch.device, parameters: dict[str, Any], state: dict[str, Any]
    ) -> None:
        find_kernel(state["_kernel"])
        check_usable(state["_bandwidth"].double().cpu(), torch.float64)
        trained = state.pop("reference_factor", None), state.pop("log_stretch", None)
        if trained[0] is not None and not self.trainable:
            parameters = parameters | {"bandwidth": state["_bandwidth"].tolist()}
        super()._restore(device, parameters | {"trainable": self.trainable}, state)
        self._start_training_from(*trained)

    def _width(self) -> Bandwidth:
        if self.reference_factor is None or self.log_stretch is None:
            return Bandwidth.of(self._bandwidth)
        factor = cast(self.reference_factor, widest_float(self.data_.device))[None]
        return Bandwidth(BANDWIDTH_TYPES[self._bandwidth.ndim], factor).stretched(self.log_stretch)

    def _wide_bandwidth(self) -> Tensor:
        return self._bandwidth if self.reference_factor is None else self._width().value

    @property
    def bandwidth_(self) -> Tensor:
        """The bandwidth in data units: (), (D,) or (D, D). Differentiable if trainable."""
        self._require_fitted()
        return self._wide_bandwidth().to(
            torch.promote_types(self.data_.dtype, torch.float32), copy=True
        )

    def _mixture(self, dtype: torch.dtype = torch.float32) -> Mixture:
        """The fitted density, computing in ``dtype`` or the data's type, whichever is wider."""
        self._require_fitted()
        dtype = torch.promote_types(dtype, self.data_.dtype)

        def column(values: Tensor | None) -> Tensor | None:
            return (
                None
                if values is None
                else values.to(torch.promote_types(dtype, values.dtype))[None]
            )

        def build(reused: bool) -> Mixture:
            check_rtol(self.rtol)
            return make_mixture(
                cast(self.data_, dtype)[None],
                self._width()._replace(scales=column(self.scales_)),
                kernel_name(self._kernel),
                column(self.weights_),
                self._space(),
                None if self.rtol is None else float(self.rtol),
                checked=True,
                reused=reused,
            )

        mixture: Mixture = self._cached((dtype, self.rtol, kernel_name(self._kernel)), build)
        return mixture

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log densities, (..., D) -> (...); ``exclude`` names a training row to leave out of each."""
        query, shape = self._query_points(X)
        query = self._as_points(query)
        mixture = self._mixture(query.dtype)
        rows = excluded_rows(exclude, shape, self.data_)
        query = cast(query, mixture.centres.dtype)[None]
        return mixture.log_prob(query, None if rows is None else rows[None]).reshape(shape)

    def loo_log_prob(self) -> Tensor:
        """Each training point's log density under all the other rows, (N,)."""
        mixture = self._mixture()
        if self.weights_ is not None and int((self.weights_ > 0).sum()) < 2:
            raise ValueError("leaving one row out needs at least two rows of positive weight")
        rows = torch.arange(len(self.data_), device=self.data_.device)
        return mixture.log_prob(mixture.centres, rows[None])[0]

    def rsample(self, n: Any = 1, generator: torch.Generator | None = None) -> Tensor:
        """Like :meth:`sample`, keeping the gradient to a trainable bandwidth."""
        shape = sample_shape(n)
        return self._as_samples(self._mixture().draw(shape.numel(), generator), shape)

    def sample(self, n: Any = 1, generator: torch.Generator | None = None) -> Tensor:
        """Draw ``n`` points, or a shape of them; the generator defaults to torch's own."""
        with torch.no_grad():
            return self.rsample(n, generator)

    @torch.no_grad()
    def level(self, mass: Any) -> Tensor:
        """The log density whose upper level set holds ``mass``: the highest-density region's edge.

        It is read off 2^15 to 2^20 seeded samples, as many as a few seconds allow.
        """
        mixture = self._mixture()
        shares = as_float_tensor(mass, "mass", self.data_.device)
        if not ((shares > 0) & (shares < 1)).all():
            raise ValueError(f"mass must lie strictly between 0 and 1, got {mass!r}")

        def ranked(_: bool) -> Tensor:
            rows, dim = self.data_.shape
            affordable = 2**20 if dim <= 2 else min(int(5e10 / (rows * (dim + 8))), 2**24 // dim)
            generator = torch.Generator(self.data_.device).manual_seed(self.random_state or 0)
            samples = mixture.draw(max(2**15, min(2**20, affordable)), generator)
            return in_ascending_order(mixture.log_prob(samples[None])[0]).flip(0)

        scores: Tensor = self._cached("levels", ranked)
        return scores[(shares * len(scores)).long().clamp_max(len(scores) - 1)]

    def distribution(self) -> KernelDistribution:
        """This model as a ``torch.distributions.Distribution``."""
        self._require_fitted()
        return KernelDistribution(self)


def _sample_scales(values: Any, points: Tensor) -> Tensor | None:
    scales = one_per_row(values, "sample_scale", points)
    if scales is not None:
        check_scales(scales, "sample_scale")
    return scales
