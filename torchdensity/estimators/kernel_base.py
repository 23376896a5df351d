"""What the kernel density estimators share once fitted: their state, and the density it describes."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchdensity._kernels.lookup import KernelLike, find_kernel, kernel_name
from torchdensity._model.bandwidth import BANDWIDTH_TYPES, Bandwidth
from torchdensity._model.categorical_density import CategoricalDensity
from torchdensity._model.categories import Columns
from torchdensity._model.density import Density
from torchdensity._model.parts import Parts
from torchdensity._model.questions import sampled_levels
from torchdensity._model.space import Space
from torchdensity._runtime.arguments import as_generator, check_rtol, nan_if_no_such_row
from torchdensity._runtime.tensors import as_float_tensor, cast, widest_float
from torchdensity._runtime.upstream import is_transformed, revision
from torchdensity._selection.selection import check_usable
from torchdensity.estimators.base import column_labels, fitting
from torchdensity.estimators.density import CalibratedDensity, excluded_rows, sample_shape
from torchdensity.estimators.distribution import KernelDistribution
from torchdensity.estimators.kernel_categories import labelled
from torchdensity.estimators.kernel_rows import Rows

# The state that follows from the rows, which ``_pending`` may have yet to work out.
DERIVED = (
    *("scales_", "bandwidth_history_", "_bandwidth", "_parts"),
    *("degenerate_axes_", "guards_", "converged_", "history_"),
)


class KernelModel(CalibratedDensity):
    _tensors = ("data_", "weights_", "counts_", "_groups", "_choice", "_penalties", *DERIVED[:4])
    _facts: ClassVar[tuple[str, ...]] = (
        "_kernel",
        "_rule",
        "_adapted",
        "_schedule",
        "_table_kind",
        *DERIVED[4:],
    )
    _extra_keys = frozenset({"log_stretch", "reference_factor"})
    _if_absent: ClassVar[dict[str, Any]] = dict.fromkeys(("_rule", "_schedule", "_table_kind"))

    bandwidth: Any
    trainable: bool
    rtol: float | None
    random_state: int | None

    data_: Tensor
    weights_: Tensor | None
    counts_: Tensor | None
    scales_: Tensor | None
    degenerate_axes_: list[int]
    guards_: list[str]
    converged_: bool
    history_: list[float]
    bandwidth_history_: Tensor | None
    log_stretch: nn.Parameter | None
    reference_factor: Tensor | None
    _groups: Tensor | None
    _bandwidth: Tensor
    _parts: dict[str, object] | None  # None if the kernels are simply on the rows
    _choice: dict[str, Any] | None  # what "auto" chose
    _kernel: KernelLike
    _rule: str | None  # that gave the bandwidth
    _adapted: bool  # the scales were derived, not given
    _schedule: dict[str, Any] | None  # when, and under which settings, the last choice was made
    _penalties: Tensor | None = None  # of the categorical columns
    _table_kind: str | None = None  # the library whose table had such columns
    _pending: Callable[[], dict[str, object]] | None = None

    def __init__(self, ignored: dict[str, Any], /, **parameters: Any) -> None:
        super().__init__(ignored, **parameters)
        # The parameter exists before fit, and is never rebound, so any optimiser made earlier holds it.
        self._parameters["log_stretch"] = self._buffers["reference_factor"] = None
        if isinstance(self.trainable, int | np.bool_) and self.trainable:
            with torch.inference_mode(False):
                self.log_stretch = nn.Parameter(torch.zeros(()))

    def _space(self) -> Space:
        """Of the numeric columns."""
        raise NotImplementedError

    def _columns(self) -> Columns:
        return Columns(self._categories, self.data_.shape[1])

    def _rows(self) -> Rows:
        scales = None if self._adapted else self.scales_
        return Rows(self.data_, self.weights_, scales, self.counts_, self._groups)

    # State that is worked out when it is first needed, so that a stream of batches pays for it once.

    def _commit(self, device: torch.device, **state: Any) -> None:
        if "data_" in state:
            self.__dict__.pop("_pending", None)
        if "_pending" in state:
            for name in DERIVED:
                self.__dict__.pop(name, None)
        super()._commit(device, **state)
        self._note_rows()

    def _note_rows(self) -> None:
        if (rows := self.__dict__.get("data_")) is not None:
            self._cache["revision"] = revision(rows)

    def _was_edited(self) -> bool:
        """Whether ``data_`` is known to have been written to since it was stored."""
        stamp = self._cache.get("revision")
        return isinstance(stamp, int) and stamp != revision(self.data_)

    def _settle(self) -> None:
        if self._pending is not None:
            self.__dict__.update(fitting(self._pending)())
            self.__dict__.pop("_pending", None)

    def __getattr__(self, name: str) -> Any:
        if name in DERIVED and self._pending is not None:
            self._settle()
            return self.__dict__[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._was_edited() and name in self._parameter_defaults():
            self._settle()  # Under the settings that the rows were fitted with.
        super().__setattr__(name, value)
        if "revision" not in self._cache:
            self._note_rows()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._settle()
        super()._apply(fn, recurse)
        self._note_rows()
        return self

    def _twin(self, twin: Self, copied: Callable[[dict[str, Any]], dict[str, Any]]) -> Self:
        self._settle()
        super()._twin(twin, copied)._note_rows()
        return twin

    # Saving

    def _saved_state(self) -> dict[str, Any]:
        self._settle()
        return super()._saved_state() | {"_bandwidth": self._wide_bandwidth()}

    def _upgrade(self, version: int, saved: dict[str, Any]) -> None:
        saved["_adapted"] = bool(saved.get("adaptive"))

    def _restore(
        self, device: torch.device, parameters: dict[str, Any], state: dict[str, Any]
    ) -> None:
        find_kernel(state["_kernel"])
        check_usable(state["_bandwidth"].cpu().double(), torch.float64)
        trained = state.pop("reference_factor", None), state.pop("log_stretch", None)
        if trained[0] is not None and not self.trainable:
            parameters = parameters | {"bandwidth": state["_bandwidth"].tolist()}
        if trained[0] is not None and state["_parts"] is not None:
            state["_parts"] = state["_parts"] | {"bandwidth": state["_bandwidth"], "inside": None}
        super()._restore(device, parameters | {"trainable": self.trainable}, state)
        self._start_training_from(*trained)

    # The bandwidth

    def _start_training_from(
        self, reference: Tensor | None = None, stretch: Tensor | None = None
    ) -> None:
        if not self.trainable:
            self._parameters["log_stretch"] = self._buffers["reference_factor"] = None
            return
        if self._parts is not None and self._parts["local"] is not None:
            raise ValueError(
                "local covariances cannot be trained; construct it with trainable=False"
            )
        if reference is None or stretch is None:
            reference = Bandwidth.of(self._bandwidth).factor[0].clone()
            stretch = self.data_.new_zeros(self._bandwidth.shape)
        if self.log_stretch is None:
            self.log_stretch = nn.Parameter(stretch)
        self.log_stretch.data, self.log_stretch.grad = stretch, None
        self.reference_factor = reference

    def _trained_bandwidth(self) -> Bandwidth:
        assert self.reference_factor is not None and self.log_stretch is not None
        factor = cast(self.reference_factor, widest_float(self.data_.device))[None]
        return Bandwidth(BANDWIDTH_TYPES[self._bandwidth.ndim], factor).stretched(self.log_stretch)

    def _wide_bandwidth(self) -> Tensor:
        return self._bandwidth if self.reference_factor is None else self._trained_bandwidth().value

    @property
    def bandwidth_(self) -> Tensor:
        """The typical kernel's bandwidth in data units: (), (D,) or (D, D). Differentiable if trainable.

        It covers the numeric columns. A matrix that float32 cannot hold stays float64.
        """
        self._require_fitted()
        wide = self._wide_bandwidth()
        value = wide.to(torch.promote_types(self.data_.dtype, torch.float32), copy=True)
        if value.ndim == 2 and value.dtype != wide.dtype and not is_transformed():
            factor, failed = torch.linalg.cholesky_ex(value.detach())
            if failed or not 1e-17 < factor.diagonal().min() <= factor.max() < torch.inf:
                return wide.clone()
        return value

    @property
    def smoothing_(self) -> Tensor | None:
        """For each categorical column, the share of a row's mass that the other categories get."""
        self._require_fitted()
        return None if self._penalties is None else self._columns().smoothing(self._penalties)

    # The density

    def _made_density(self, dtype: torch.dtype, reused: bool) -> Density:
        rows = None if self._penalties is None else self._columns().split(self.data_)
        if self._parts is None:
            centres = self.data_ if rows is None else rows.numbers
            masses = Rows(self.data_, self.weights_, None, self.counts_).masses
            parts = Parts(None, centres, masses, None, self._bandwidth, self.scales_)
        else:
            parts = Parts.from_state(self._parts)
        kernel, rtol = kernel_name(self._kernel), check_rtol(self.rtol)
        fixed = self.reference_factor is None
        arguments = (parts, self._space(), kernel, len(self.data_), dtype, rtol, reused, fixed)
        if rows is None or rows.codes is None or self._penalties is None:
            return Density(*arguments)
        seen = len(self.data_) if self.counts_ is None else float(self.counts_.sum())
        return CategoricalDensity(self._columns(), rows.codes, self._penalties, seen, *arguments)

    def _density(self, dtype: torch.dtype = torch.float32) -> Density:
        """For queries of ``dtype`` or the data's type, whichever is wider."""
        self._require_fitted()
        if self._pending is not None:
            (torch.compiler.disable(self._settle) if is_transformed() else self._settle)()
        if dtype != self.data_.dtype:
            dtype = torch.promote_types(dtype, self.data_.dtype)
        stretch, reference = self._parameters["log_stretch"], self._buffers["reference_factor"]
        if stretch is None or reference is None:
            return self._cached(dtype, lambda reused: self._made_density(dtype, reused))
        if is_transformed() or self.data_.requires_grad:
            return self._made_density(dtype, False).with_bandwidth(self._trained_bandwidth())
        if (base := self._recall(dtype)) is None:
            self._remember(dtype, base := fitting(self._made_density)(dtype, True))
        if (torch.is_grad_enabled() and stretch.requires_grad) or not stretch.is_cpu:
            return base.with_bandwidth(self._trained_bandwidth())
        # By value, since a write through .data leaves no other trace.
        stamp = (stretch.tolist(), id(reference), revision(reference))
        if (known := self._recall(("trained", dtype))) is None or known[0] != stamp:
            density = fitting(lambda: base.with_bandwidth(self._trained_bandwidth()))()
            self._remember(("trained", dtype), known := (stamp, density, reference))
        return known[1]

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log densities, (..., D) -> (...); ``exclude`` names a training row to leave out of each."""
        query, shape = self._query_points(X)
        query = self._as_points(query)
        density = self._density(query.dtype)
        rows = excluded_rows(exclude, shape, self.data_)
        query = cast(query, density.dtype)[None]
        if rows is None:
            return density.log_prob(query).reshape(shape)
        value = density.log_prob(query, rows[None]).reshape(shape)
        return nan_if_no_such_row(value, exclude, len(self.data_))

    def loo_log_prob(self) -> Tensor:
        """Each training row's log density without its own kernels, (N,).

        Of a row with a count, one sighting is left out. Under "auto" the other kernels were shaped
        with the row in view, so this flatters; ``p_value`` does not rely on it.
        """
        density, rows = self._density(), self._rows()
        counts = 1 if rows.counts is None else rows.counts
        if rows.masses is not None and int(((rows.masses > 0) * counts).sum()) < 2:
            raise ValueError("leaving one row out needs at least two rows of positive weight")
        points = cast(self.data_, density.dtype)[None]
        own = torch.arange(density.rows, device=points.device)[None]
        if rows.counts is None:
            return density.log_prob(points, own)[0]
        return density.without_a_share(points, own, 1 / rows.counts.clamp_min(1))[0]

    def rsample(self, n: Any = 1, generator: Any = None, *, random_state: Any = None) -> Tensor:
        """Like :meth:`sample`, keeping the gradient to a trainable bandwidth.

        It is always a tensor, in which a text category is its position in ``categories_``.
        """
        shape, density = sample_shape(n), self._density()
        generator = as_generator(generator, self.data_.device, random_state)
        return self._as_samples(density.draw(shape.numel(), generator), shape)

    @torch.no_grad()
    def sample(
        self, n: Any = 1, generator: Any = None, *, random_state: Any = None, n_samples: Any = None
    ) -> Any:
        """Draw ``n`` points, or a shape of them; the generator defaults to torch's own.

        The result is a tensor. But categories come with their labels: in a table like the fitted one,
        or else, if some are text, in an array of objects. ``random_state`` and ``n_samples`` are
        scikit-learn's names for the same two arguments.
        """
        points = self.rsample(
            n if n_samples is None else n_samples, generator, random_state=random_state
        )
        if self._categories is None:
            return points
        return labelled(points, self._categories, column_labels(self.__dict__), self._table_kind)

    @torch.no_grad()
    def level(self, mass: Any) -> Tensor:
        """The log density whose upper level set holds ``mass``: the highest-density region's edge.

        It is read off 2^15 to 2^17 seeded samples, as many as a few seconds allow.
        """
        density = self._density()
        shares = as_float_tensor(mass, "mass", self.data_.device)
        if not ((shares > 0) & (shares < 1)).all():
            raise ValueError(f"mass must lie strictly between 0 and 1, got {mass!r}")
        scores = self._cached("levels", lambda _: sampled_levels(density, self._seed()))
        return scores[(shares * len(scores)).long().clamp_max(len(scores) - 1)]

    def _seed(self) -> int:
        generator = as_generator(self.random_state, torch.device("cpu"))
        return 0 if generator is None else generator.initial_seed()

    def distribution(self) -> KernelDistribution:
        """This model as a ``torch.distributions.Distribution``."""
        self._require_fitted()
        return KernelDistribution(self)
