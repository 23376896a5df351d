"""Bayes' rule over a kernel density for each class."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._kernels.lookup import KernelLike, find_kernel, kernel_name
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.mixture import Mixture
from torchdensity._runtime.tensors import widest_float
from torchdensity._selection.rules import DegenerateDataWarning
from torchdensity._selection.selection import Request, select_bandwidth
from torchdensity.estimators.base import fitting
from torchdensity.estimators.classifier import Classifier
from torchdensity.estimators.density import sample_weights


class KernelDensityClassifier(Classifier):
    """p(k | x) is proportional to p(x | k) p(k), with a kernel density for each class.

    Args:
        bandwidth: as for KernelDensity. A rule is applied class by class; a class with no spread
            takes the bandwidth of all the data.
        priors: a list in class order or a mapping from labels; None keeps the classes' shares.

    Outside every kernel's support, the posterior is the prior.

    >>> KernelDensityClassifier(1.0).fit([0, 1, 5], ["a", "a", "b"]).predict([4])
    array(['b'], dtype='<U1')
    """

    _tensors = ("data_", "targets_", "class_totals_", "weights_", "bandwidths_")
    _facts = ("_kernel", "_classes", "_class_dtype")

    bandwidth: Any
    kernel: KernelLike
    bandwidth_type: str | None
    data_: Tensor
    weights_: Tensor | None
    bandwidths_: Tensor
    _kernel: KernelLike

    def __init__(
        self,
        bandwidth: Any = "scott",
        priors: Any = None,
        kernel: KernelLike = "gaussian",
        bandwidth_type: str | None = None,
    ) -> None:
        super().__init__(
            bandwidth=bandwidth, priors=priors, kernel=kernel, bandwidth_type=bandwidth_type
        )

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Copy the data and resolve a bandwidth for each class."""
        data, facts = self._training_points(X)
        weights = sample_weights(sample_weight, data)
        labels, kernel = self._label_state(y, data, weights), find_kernel(self.kernel)
        kernel.log_mass(data.shape[1])  # Refuses a profile that cannot be normalised.
        bandwidths, degenerate = [], []
        groups = _class_rows(labels["targets_"], weights, len(labels["_classes"]))
        for label, rows in zip(labels["_classes"], groups, strict=True):
            own = data[rows]
            chosen = rows if (own != own[:1]).any() else slice(None)
            own_weights = None if weights is None else weights[chosen]
            request = Request(
                self.bandwidth, self.bandwidth_type, kernel, data[chosen], own_weights
            )
            selection = select_bandwidth(request)
            bandwidths.append(selection.bandwidth)
            degenerate += [label] * bool(selection.degenerate_axes)
        if degenerate:
            message = (
                f"the classes {degenerate[:20]} have constant or dependent columns, whose bandwidths were "
                "made up from the other columns'; consider giving the bandwidth as a number"
            )
            warnings.warn(message, DegenerateDataWarning, stacklevel=3)
        self._commit(
            data.device,
            data_=data.clone(memory_format=torch.contiguous_format),
            weights_=None if weights is None else weights.clone(),
            bandwidths_=torch.stack(bandwidths),
            _kernel=self.kernel,
            **labels,
            **facts,
        )
        return self

    def _mixtures(self, dtype: torch.dtype) -> list[Mixture | None]:
        def build(reused: bool) -> list[Mixture | None]:
            weights, name = self.weights_, kernel_name(self._kernel)
            bandwidths = self.bandwidths_.to(widest_float(self.data_.device))
            return [
                Mixture(
                    self.data_[None, rows].to(dtype),
                    Bandwidth.of(bandwidth),
                    name,
                    None if weights is None else weights[None, rows].to(bandwidths.dtype),
                    checked=True,
                    reused=reused,
                )
                if len(rows)
                else None
                for rows, bandwidth in zip(
                    _class_rows(self.targets_, weights, len(bandwidths)), bandwidths, strict=True
                )
            ]

        return self._cached(dtype, build)

    def class_log_prob(self, X: Any) -> Tensor:
        """Log class-conditional densities, (..., D) -> (..., classes)."""
        query, shape = self._query_points(X)
        self._check_queries(query)
        query = query.to(torch.promote_types(query.dtype, self.data_.dtype))[None]
        columns = [
            torch.full_like(query[..., 0], -math.inf)
            if mixture is None
            else mixture.log_prob(query)
            for mixture in self._mixtures(query.dtype)
        ]
        return torch.stack(columns, -1).reshape(*shape, len(columns))

    def forward(self, X: Any) -> Tensor:
        """Log posteriors, (..., D) -> (..., classes), differentiable in ``X``."""
        likelihood = self.class_log_prob(X)
        log_priors = self.priors_.log().to(likelihood.dtype)
        joint = likelihood + log_priors
        return torch.where(
            (joint > -math.inf).any(-1, keepdim=True), joint, log_priors
        ).log_softmax(-1)


def _class_rows(targets: Tensor, weights: Tensor | None, classes: int) -> tuple[Tensor, ...]:
    """The rows of positive weight in each class."""
    rows = targets.argsort(stable=True)
    rows = rows if weights is None else rows[weights[rows] > 0]
    return rows.split(targets[rows].bincount(minlength=classes).tolist())
