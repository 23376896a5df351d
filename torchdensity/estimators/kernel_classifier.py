"""Bayes' rule over a kernel density for each class."""

import dataclasses
import functools
import math
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._kernels.lookup import KernelLike, find_kernel, kernel_name
from torchdensity._model.bandwidth import BANDWIDTH_TYPES, Bandwidth, bandwidth_factor
from torchdensity._model.categories import CategoryKernel, Columns, Rows
from torchdensity._model.classes import ClassDensities
from torchdensity._model.smoothing import log_posterior
from torchdensity._runtime.arguments import check_choice, nan_if_no_such_row
from torchdensity._runtime.medians import median_along
from torchdensity._runtime.tables import per_column
from torchdensity._runtime.tensors import cast, widest_float
from torchdensity._selection.prediction.classes import ClassChoice, choose_classes, class_penalties
from torchdensity._selection.prediction.holding_out import make_sample
from torchdensity._selection.request import Request
from torchdensity._selection.rules import DegenerateDataWarning
from torchdensity._selection.selection import kernel_ratio, select_bandwidth
from torchdensity.estimators.base import column_labels, fitting
from torchdensity.estimators.classifier import Classifier
from torchdensity.estimators.density import excluded_rows, sample_weights
from torchdensity.estimators.predictor import read_widths
from torchdensity.estimators.stretchable import Stretchable

# Under a rule, a class has no spread of its own to go by if this share of its rows are equal.
_MOSTLY_EQUAL = 0.9


class KernelDensityClassifier(Stretchable, Classifier):
    """p(k | x) is proportional to p(x | k) p(k), with a kernel density for each class.

    Args:
        bandwidth: "auto" chooses for the log loss of held-out rows: one bandwidth for all classes
            unless separate ones win, and how far each kernel moves toward its class's mean. It also
            takes about one label in N to be random, so that no single mistake costs without limit. Or
            as for KernelDensity; a rule is then applied class by class, and the kernels stay on the rows.
        priors: a list in class order or a mapping from labels; None keeps the classes' shares.
        bandwidth_type: "scalar", "diagonal" or "full"; under "auto", None chooses.
        trainable: let an optimiser stretch the bandwidth, through ``log_stretch``.
        categorical: the columns that hold categories; by default a table's text, boolean and
            categorical columns.

    Outside every kernel's support, the posterior is the prior.

    >>> KernelDensityClassifier(1.0).fit([0, 1, 5], ["a", "a", "b"]).predict([4])
    array(['b'], dtype='<U1')
    """

    _tensors = ("data_", "targets_", "class_totals_", "weights_", "_widths", "_penalties", "_means")
    _facts = ("_kernel", "_classes", "_class_dtype", "shrinkage_", "label_noise_")
    _if_absent: ClassVar[dict[str, Any]] = {"shrinkage_": 0.0, "label_noise_": 0.0}

    bandwidth: Any
    kernel: KernelLike
    bandwidth_type: str | None
    categorical: Any
    data_: Tensor
    weights_: Tensor | None
    shrinkage_: float
    label_noise_: float
    _widths: Tensor  # one bandwidth for all classes, or one for each, along the first axis
    _penalties: Tensor | None
    _means: Tensor | None
    _kernel: KernelLike

    def __init__(
        self,
        bandwidth: Any = "auto",
        priors: Any = None,
        kernel: KernelLike = "gaussian",
        bandwidth_type: str | None = None,
        trainable: bool = False,
        categorical: Any = None,
    ) -> None:
        super().__init__(
            bandwidth=bandwidth,
            priors=priors,
            kernel=kernel,
            bandwidth_type=bandwidth_type,
            trainable=trainable,
            categorical=categorical,
        )

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Copy the data and resolve the bandwidths."""
        automatic = isinstance(self.bandwidth, str) and self.bandwidth == "auto"
        data, facts = self._training_points(
            X, categorical=self.categorical, numbers_stay=not automatic
        )
        weights = sample_weights(sample_weight, data)
        labels, kernel = self._label_state(y, data, weights), find_kernel(self.kernel)
        check_choice(self.bandwidth_type, (None, *BANDWIDTH_TYPES), "bandwidth_type")
        columns, targets = Columns(facts["_categories"], data.shape[1]), labels["targets_"]
        rows, classes = columns.split(data), len(labels["_classes"])
        kernel.log_mass(rows.numbers.shape[1])  # Refuses a profile that cannot be normalised.
        # A compact kernel's own log loss is infinite wherever a row is out of its class's reach.
        judged = kernel if kernel.built_in and not kernel.compact else GAUSSIAN

        def sample() -> Any:
            return make_sample(
                rows, targets[:, None].to(widest_float(data.device)), weights, columns.sizes
            )

        if automatic:
            kind = self.bandwidth_type or ("diagonal" if self.trainable else None)
            choice = choose_classes(sample(), classes, kind, judged.name)
            shape = rows.numbers.shape[1], choice.bandwidths.ndim == 3
            ratio = kernel_ratio(kernel, *shape) / kernel_ratio(judged, *shape)
            choice = choice._replace(bandwidths=choice.bandwidths * ratio)
        else:
            choice = self._as_asked(rows.numbers, labels, weights, kernel, columns, facts)
        if columns.sizes and choice.penalties.isnan().any():
            bandwidth = _as_bandwidth(choice.bandwidths)
            choice = choice._replace(
                penalties=class_penalties(sample(), classes, bandwidth, kernel.name)
            )
        self._commit(
            data.device,
            data_=data.clone(memory_format=torch.contiguous_format),
            weights_=None if weights is None else weights.clone(),
            _widths=choice.bandwidths.contiguous(),
            _penalties=choice.penalties if columns.sizes else None,
            shrinkage_=choice.shrinkage,
            label_noise_=0.0 if self.trainable else choice.label_noise,
            _means=choice.means,
            _kernel=self.kernel,
            **labels,
            **facts,
        )
        self._start_training()
        return self

    def _as_asked(
        self,
        numbers: Tensor,
        labels: dict[str, Any],
        weights: Tensor | None,
        kernel: Kernel,
        columns: Columns,
        facts: dict[str, Any],
    ) -> ClassChoice:
        """For a number or a named rule. The penalties are NaN unless they were given."""
        asked, names, dim = self.bandwidth, column_labels(facts), numbers.shape[1]
        widths = read_widths(None, columns, names, numbers)
        if (
            columns.sizes
            and not isinstance(asked, str)
            and (np.ndim(asked) == 1 or not columns.numeric)
        ):
            widths = read_widths(asked, columns, names, numbers)
        if not widths[:dim].isnan().any():
            asked = widths[:dim]
        elif not isinstance(asked, str):
            asked = per_column(asked, names, "bandwidth")
        request = Request(asked, self.bandwidth_type, kernel, numbers, weights)
        if isinstance(asked, str):
            return ClassChoice(_class_by_class(request, labels), widths[dim:] ** -2)
        return ClassChoice(select_bandwidth(request).bandwidth[None], widths[dim:] ** -2)

    def _upgrade(self, version: int, saved: dict[str, Any]) -> None:
        super()._upgrade(version, saved)
        if (widths := saved.pop("bandwidths_", None)) is not None:
            saved["_widths"] = widths[:1] if (widths == widths[:1]).all() else widths

    def _stretch_shape(self) -> torch.Size:
        return self._widths.shape[1:]

    def _stretched(self, widths: Tensor, log_stretch: Tensor) -> Tensor:
        bandwidth = _as_bandwidth(widths).stretched(log_stretch)
        factor = bandwidth.factor
        return factor @ factor.mT if bandwidth.is_matrix else factor.reshape(widths.shape)

    @property
    def bandwidths_(self) -> Tensor:
        """Each class's bandwidth over the numeric columns: (classes,), (classes, D) or (classes, D, D)."""
        self._require_fitted()
        widths = self._current_widths()
        return widths.expand(len(self._classes), *widths.shape[1:])

    @property
    def smoothing_(self) -> Tensor | None:
        """For each categorical column, the share of a row's mass that the other categories get."""
        self._require_fitted()
        return None if self._penalties is None else self._columns().smoothing(self._penalties)

    def _columns(self) -> Columns:
        return Columns(self._categories, self.n_features_in_)

    def _densities(self, dtype: torch.dtype) -> ClassDensities:
        def build(reused: bool) -> ClassDensities:
            columns, categories = self._columns(), None
            rows = columns.split(
                cast(self.data_, torch.promote_types(self.data_.dtype, torch.float32))
            )
            if self._means is not None:
                means = self._means[self.targets_]
                rows = rows._replace(numbers=rows.numbers.to(means).lerp(means, self.shrinkage_))
            if rows.codes is not None and self._penalties is not None:
                floor = 1 / (len(self.data_) + 1)
                categories = CategoryKernel(rows.codes, columns.sizes, self._penalties, floor)
            return ClassDensities(
                rows.to(dtype), self.targets_, len(self._classes), _as_bandwidth(self._current_widths()),
                kernel_name(self._kernel), self.weights_, categories, reused,
            )  # fmt: skip

        densities: ClassDensities = self._cached(dtype, build)
        return densities

    def _asked(
        self, X: Any, exclude: Any
    ) -> tuple[ClassDensities, Rows, Tensor | None, tuple[int, ...]]:
        query, shape = self._query_points(X)
        self._check_queries(query)
        dtype = torch.promote_types(query.dtype, self.data_.dtype)
        rows = self._columns().split(query).to(dtype)
        left_out = excluded_rows(exclude, shape, self.data_)
        return self._densities(dtype), rows, left_out, (*shape, len(self._classes))

    def class_log_prob(self, X: Any, exclude: Any = None) -> Tensor:
        """Log class-conditional densities, (..., D) -> (..., classes)."""
        densities, rows, left_out, shape = self._asked(X, exclude)
        logs = densities.log_prob(rows, left_out)
        if self.label_noise_:
            pooled = (logs + self._log_shares(logs.dtype)).logsumexp(1, keepdim=True)
            kept = logs + math.log1p(-self.label_noise_)
            logs = kept.logaddexp(pooled + math.log(self.label_noise_)).where(
                self.class_totals_ > 0, logs
            )
        return nan_if_no_such_row(logs.reshape(shape), exclude, len(self.data_), 1)

    def _log_shares(self, dtype: torch.dtype) -> Tensor:
        return cast((self.class_totals_ / self.class_totals_.sum()).log(), dtype)

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log posteriors, (..., D) -> (..., classes), differentiable in ``X``.

        ``exclude`` names a training row whose kernel each query leaves out.
        """
        densities, rows, left_out, shape = self._asked(X, exclude)
        dtype = rows.numbers.dtype
        if self.priors is None:
            joint = densities.log_joint(rows, None, left_out)
            logs = log_posterior(joint, self._log_shares(dtype), self.label_noise_)
        else:
            priors = self.priors_.log()
            if self.label_noise_:
                joint = self.class_log_prob(X, exclude).reshape(-1, shape[-1]) + cast(priors, dtype)
            else:
                joint = densities.log_joint(rows, priors, left_out)
            logs = log_posterior(joint, cast(priors, dtype))
        return nan_if_no_such_row(logs.reshape(shape), exclude, len(self.data_), 1)


def _as_bandwidth(widths: Tensor) -> Bandwidth:
    kind = BANDWIDTH_TYPES[widths.ndim - 1]
    return Bandwidth(kind, bandwidth_factor(cast(widths, widest_float(widths.device)), kind))


def _class_by_class(request: Request, labels: dict[str, Any]) -> Tensor:
    """A rule's bandwidth for each class; one with no spread takes that of all the data."""
    data, weights, targets = request.data, request.weights, labels["targets_"]
    order = targets.argsort(stable=True)
    order = order if weights is None else order[weights[order] > 0]
    groups = order.split(targets[order].bincount(minlength=len(labels["_classes"])).tolist())
    bandwidths, degenerate = [], []
    pooled = functools.cache(lambda: select_bandwidth(request))
    for label, rows in zip(labels["_classes"], groups, strict=True):
        own = data[rows]
        if len(own) and (own == median_along(own, 0)).all(1).sum() <= _MOSTLY_EQUAL * len(own):
            own_weights = None if weights is None else weights[rows]
            selection = select_bandwidth(
                dataclasses.replace(request, data=own, weights=own_weights)
            )
        else:
            selection = pooled()
        bandwidth, axes = selection.bandwidth, selection.degenerate_axes
        if axes and bandwidth.ndim:
            # A width near zero would rule the class out for the least change in such a column.
            at, bandwidth = (axes,) * bandwidth.ndim, bandwidth.clone()
            bandwidth[at] = bandwidth[at].maximum(pooled().bandwidth[at])
        bandwidths.append(bandwidth)
        degenerate += [label] * bool(axes)
    if degenerate:
        message = (
            f"the classes {degenerate[:20]} have constant or dependent columns, whose bandwidths were "
            'taken from all the data; consider bandwidth="auto"'
        )
        warnings.warn(message, DegenerateDataWarning, stacklevel=5)
    return torch.stack(bandwidths)
