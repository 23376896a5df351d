"""Predicting from kernel weights: the mean of any values, and class probabilities."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_direct import direct_means
from torchdensity._engine.mean_job import Terms
from torchdensity._kernels.lookup import KernelLike, kernel_name
from torchdensity._model.bandwidth import Bandwidth, bandwidth_factor, read_bandwidth
from torchdensity._model.smoothing import (
    OwnAxes,
    log_posterior,
    relative_log_weights,
    row_numbers,
)
from torchdensity._runtime.arguments import (
    ARRAYS,
    Batch,
    check_count,
    nan_if_no_such_row,
    per_point,
    point_sets,
    query_rows,
)
from torchdensity._runtime.arrays import plain_array
from torchdensity._runtime.masks import fill_masked, masked_weights, read_mask, without_padding
from torchdensity._runtime.tables import labels_of, per_column
from torchdensity._runtime.tensors import as_float_tensor, cast


def kernel_mean(
    query: Any,
    data: Any,
    values: Any,
    bandwidth: Any,
    kernel: KernelLike = "gaussian",
    weights: Any = None,
    *,
    bandwidth_type: str | None = None,
    exclude: Any = None,
    mask: Any = None,
    query_mask: Any = None,
) -> Tensor:
    """The kernel-weighted mean of ``values`` at ``query``, differentiable in every float argument.

    m(x) = sum_n w_n k((x - x_n) / h) v_n / sum_n w_n k((x - x_n) / h)

    Args:
        query: (..., M, D). A row with NaN or infinity gives NaN.
        data: (..., N, D). NaN or infinity here or in ``values`` makes every mean NaN.
        values: (..., N, V), or (N,) for one number a row.
        bandwidth: a number, a (D,) vector, or a (D, D) matrix on the scale of a covariance.
        kernel: a name, or a function from radii to the unnormalised kernel.
        weights: (..., N), non-negative. A row of weight zero is absent and gets no gradient.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        exclude: (..., M), the row of ``data`` to leave out for each query.
        mask: (..., N), True for the real rows of a padded batch.
        query_mask: (..., M), likewise; a masked query gives 0.

    Returns:
        (..., M, V), or (..., M) for values of shape (N,). It is 0 where no kernel reaches the query.

    >>> import torch
    >>> kernel_mean(torch.tensor([[2.0]]), torch.tensor([[1.0], [3.0]]), torch.tensor([4.0, 8.0]), 1.0)
    tensor([6.])
    """
    if not isinstance(data, ARRAYS):
        bandwidth = per_column(bandwidth, labels_of(data), "bandwidth")
    query, data = point_sets(query, data)
    values = as_float_tensor(values, "values", data.device)
    flat = values.ndim == 1
    values = values[:, None] if flat else values
    if values.ndim < 2 or values.shape[-2] != data.shape[-2] or values.shape[-1] == 0:
        raise ValueError(
            f"values must have shape (..., {data.shape[-2]}, V), a row for each row of data, "
            f"got {tuple(values.shape)}"
        )
    if values.dtype != data.dtype:
        query, data, values = query.double(), data.double(), values.double()
    name = kernel_name(kernel)

    def general(query: Tensor, data: Tensor, values: Tensor, bandwidth: Any) -> Tensor:
        call = _read(
            query, data, values, bandwidth, bandwidth_type, weights, exclude, mask, query_mask
        )
        terms = call.terms._replace(values=cast(call.carried, call.terms.data.dtype))
        return call.answer(cast(kernel_means(terms, name)[1], data.dtype))

    means = None
    if name == "gaussian" and weights is mask is query_mask is bandwidth_type is None:
        means = direct_means(query, data, values, 0, bandwidth, exclude, general)
    means = general(query, data, values, bandwidth) if means is None else means
    return means[..., 0] if flat else means


def class_log_posterior(
    query: Any,
    data: Any,
    labels: Any,
    bandwidth: Any,
    kernel: KernelLike = "gaussian",
    weights: Any = None,
    *,
    num_classes: int | None = None,
    bandwidth_type: str | None = None,
    exclude: Any = None,
    mask: Any = None,
    query_mask: Any = None,
) -> Tensor:
    """The log probability of every class at ``query``, in one differentiable pass over the data.

    p(c | x) = sum_{n in c} w_n k((x - x_n) / h) / sum_n w_n k((x - x_n) / h)

    A faint class is as accurate in log space as the likeliest. A class with no rows has log
    probability -inf. Where no kernel reaches the query, the classes' shares answer.

    Args:
        labels: (..., N), class numbers from 0.
        num_classes: by default the largest label plus one. Give it under ``torch.compile`` and
            ``vmap``, and on a GPU, where finding it stalls the host.
        exclude: (..., M), the row of ``data`` to leave out for each query. To score a batch against
            itself, pass ``torch.arange(N)``.

    The other arguments are those of :func:`kernel_mean`.

    Returns:
        (..., M, num_classes).

    >>> import torch
    >>> data = torch.tensor([[1.0], [3.0]])
    >>> class_log_posterior(torch.tensor([[2.0]]), data, [0, 1], 1.0).exp()
    tensor([[0.5000, 0.5000]])
    """
    if not isinstance(data, ARRAYS):
        bandwidth = per_column(bandwidth, labels_of(data), "bandwidth")
    query, data = point_sets(query, data)
    labels, name = _class_numbers(labels, data), kernel_name(kernel)
    if num_classes is None:
        real = fill_masked(labels, read_mask(mask, data))
        num_classes = max(int(real.max()), 0) + 1 if real.numel() else 1
    classes = check_count(num_classes, "num_classes")

    def general(query: Tensor, data: Tensor, labels: Tensor, bandwidth: Any) -> Tensor:
        labels = labels[..., None]
        call = _read(
            query, data, labels, bandwidth, bandwidth_type, weights, exclude, mask, query_mask
        )
        terms = call.terms._replace(labels=call.carried[..., 0])
        return call.answer(cast(_log_posteriors(terms, name, classes), data.dtype))

    logs = None
    if name == "gaussian" and weights is mask is query_mask is bandwidth_type is None:
        logs = direct_means(query, data, labels, classes, bandwidth, exclude, general)
    return general(query, data, labels, bandwidth) if logs is None else logs


def _log_posteriors(terms: Terms, kernel: str, classes: int) -> Tensor:
    assert terms.labels is not None
    log_sums = kernel_means(terms, kernel, classes)[0]
    if kernel == "gaussian" and terms.log_weights is None:
        return log_sums.log_softmax(2)
    each = (
        torch.ones_like(terms.data[..., 0])
        if terms.log_weights is None
        else terms.log_weights.exp()
    )
    totals = each.new_zeros(len(each), classes).scatter_add(
        1, terms.labels.clamp(0, classes - 1), each
    )
    priors = relative_log_weights(totals + (totals == 0).all(1, keepdim=True), totals.dtype)
    return log_posterior(log_sums, priors[:, None])


def _class_numbers(labels: Any, data: Tensor) -> Tensor:
    try:
        given = labels if isinstance(labels, Tensor) else plain_array(labels, "labels").copy()
        numbers = torch.as_tensor(given, device=data.device)
    except (TypeError, ValueError):
        numbers = None
    if numbers is None or numbers.is_floating_point() or numbers.is_complex():
        raise TypeError(
            "labels must be whole class numbers from 0; KernelDensityClassifier takes any labels"
        )
    if numbers.shape[-1:] != data.shape[-2:-1]:
        raise ValueError(
            f"labels must have one for each of the {data.shape[-2]} rows, "
            f"got shape {tuple(numbers.shape)}"
        )
    return cast(numbers, torch.long)


class _Call(NamedTuple):
    """A call's arguments, with their batch axes folded."""

    terms: Terms
    carried: Tensor  # (B, N, V): the values or the labels
    batch: Batch
    query_mask: Tensor | None
    exclude: Any

    def answer(self, result: Tensor) -> Tensor:
        result = nan_if_no_such_row(
            self.batch.unfold(result), self.exclude, self.carried.shape[1], 1
        )
        return fill_masked(result, self.query_mask, 1)


def _read(
    query: Tensor,
    data: Tensor,
    carried: Tensor,
    bandwidth: Any,
    bandwidth_type: str | None,
    weights: Any,
    exclude: Any,
    mask: Any,
    query_mask: Any,
) -> _Call:
    mask, query_mask = read_mask(mask, data), read_mask(query_mask, query, "query_mask")
    weights = masked_weights(per_point(weights, "weights", data), mask, data.dtype)
    query, data = without_padding(query, query_mask), without_padding(data, mask)
    carried = fill_masked(carried, mask, 1)
    bandwidth, kind = read_bandwidth(bandwidth, bandwidth_type, data)
    factor, axes = bandwidth_factor(bandwidth, kind), 2 if kind == "full" else 1
    batch = Batch(query, (data, 2), (carried, 2), (factor, axes), (weights, 1))
    rows = query_rows(exclude, query, data, batch)
    own = OwnAxes(batch.fold(data, 2), Bandwidth(kind, batch.fold(factor, axes)))
    data = own.data
    terms = Terms(
        own(batch.fold_queries(query, 1)),
        data,
        own.widths,
        log_weights=None
        if weights is None
        else relative_log_weights(batch.fold(weights, 1), data.dtype),
        query_ids=rows,
        data_ids=None if rows is None else row_numbers(data),
    )
    return _Call(terms, batch.fold(carried, 2), batch, query_mask, exclude)
