"""A kernel density's categorical columns: reading their smoothing, learning it, and labelling samples."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.categorical_density import CategoricalDensity
from torchdensity._model.categories import Columns, Rows
from torchdensity._model.parts import Parts
from torchdensity._runtime.categorical import Categories, are_numbers, as_codes
from torchdensity._runtime.tensors import widest_float
from torchdensity._selection import auto
from torchdensity._selection.prediction.holding_out import wins
from torchdensity._selection.prediction.widths import density_widths
from torchdensity._selection.request import Request
from torchdensity._selection.rules import Selection
from torchdensity._selection.selection import kernel_ratio
from torchdensity.estimators.kernel_choice import Learned, Resolved, is_auto, resolve
from torchdensity.estimators.predictor import read_widths

# Shaped kernels are scored once for each combination of categories, so "auto" tries them on few.
_MOST_COMBINATIONS, _FEWEST_TO_SHAPE = 64, 60
_FOLDS, _MOST_JUDGED, _MOST_SIGHTINGS = 5, 4000, 100_000


def split_bandwidth(bandwidth: Any, columns: Columns, like: Tensor) -> tuple[Any, Tensor]:
    """What is asked for the numeric columns, and the penalties, which are NaN if not given."""
    lists_smoothing = not isinstance(bandwidth, str) and (
        np.ndim(bandwidth) == 1 or not columns.numeric
    )
    widths = read_widths(bandwidth if lists_smoothing else None, columns, None, like)
    numeric = len(widths) - len(columns.sizes)
    return widths[:numeric] if lists_smoothing else bandwidth, widths[numeric:] ** -2


def _learned(
    request: Request, columns: Columns, codes: Tensor, fixed: Tensor
) -> tuple[Tensor, Tensor]:
    rows = torch.arange(len(codes), device=codes.device)
    if request.counts is not None:
        share = min(1.0, _MOST_SIGHTINGS / float(request.counts.sum()))
        rows = rows.repeat_interleave((request.counts * share).ceil().long())
    own = request.of_rows(rows)
    return density_widths(
        Rows(own.data, codes[rows]), own.weights, own.groups, columns.sizes, fixed
    )


def resolve_with_categories(
    request: Request, columns: Columns, codes: Any, penalties: Tensor
) -> tuple[Resolved, Tensor]:
    """``request`` is about the numeric columns. Penalties that are NaN are learned."""
    rule, dim = request.bandwidth, request.data.shape[1]
    fixed = torch.cat([penalties.new_full((dim,), math.nan), penalties.rsqrt()])
    plain = request.bandwidth_type in (None, "diagonal") and request.scales is None
    plain &= not (request.adaptive or request.warp)
    if not (plain and isinstance(rule, str) and rule in ("auto", "loo")):
        resolved = resolve(request)
        if penalties.isnan().any():
            if resolved.choice is None:
                widths = Bandwidth.of(resolved.selection.bandwidth).widths(dim)[0]
                fixed[:dim] = widths / kernel_ratio(request.kernel, dim, False)
            penalties = _learned(request, columns, codes, fixed)[1]
        return resolved, penalties

    widths, penalties = _learned(request, columns, codes, fixed)
    widths = (widths * kernel_ratio(request.kernel, dim, False)).to(request.data.dtype).to(widths)
    joint = Resolved(Selection(widths), None, None)
    tries = (
        is_auto(rule) and len(codes) >= _FEWEST_TO_SHAPE and (request.data != request.data[0]).any()
    )
    if not tries or len(codes.unique(dim=0)) > _MOST_COMBINATIONS:
        return joint, penalties
    # These are chosen for the numbers alone, and may blur what the categories say about them.
    shaped, whole = (
        resolve(request),
        dataclasses.replace(request, data=columns.join(Rows(request.data, codes))),
    )
    folds = max(1, min(_FOLDS, _FOLDS * _MOST_JUDGED // len(codes)))
    rivals = (Learned(None, joint.selection, None), Learned(shaped.choice, shaped.selection, None))
    simple, rich = (_cross_fitted(learned, whole, columns, penalties, folds) for learned in rivals)
    gains = (rich.clamp_min(rich.nanmedian() - 30) - simple.clamp_min(rich.nanmedian() - 30)).to(
        widths
    )
    shares = ~gains.isnan() * (torch.ones_like(gains) if request.masses is None else request.masses)
    return shaped if wins(gains.nan_to_num(), shares / shares.sum()) else joint, penalties


def _cross_fitted(
    learned: Learned, request: Request, columns: Columns, penalties: Tensor, folds: int = _FOLDS
) -> Tensor:
    """(N,) scores, each by kernels built without that row's group; NaN beyond so many ``folds``."""
    data, wide = request.data, widest_float(request.data.device)
    numbers, codes = columns.split(data)
    assert codes is not None
    groups = (
        torch.arange(len(data), device="cpu") if request.groups is None else request.groups.cpu()
    )
    distinct, groups = groups.unique(return_inverse=True)
    dealt = torch.from_numpy(np.random.default_rng(0).permutation(len(distinct)) % _FOLDS)
    homes, scores = dealt[groups].to(data.device), torch.full_like(data[:, 0], math.nan)
    seen = len(data) if request.counts is None else float(request.counts.sum())
    for fold in range(min(folds, len(distinct)) if len(distinct) > 1 else 0):
        held, kept = (homes == fold).nonzero()[:, 0], (homes != fold).nonzero()[:, 0]
        others = dataclasses.replace(request, data=numbers).of_rows(kept)
        parts = resolve(others, learned).parts
        parts = parts or Parts(None, others.data, others.masses, None, learned.selection.bandwidth)
        numeric = (parts, request.space, request.kernel.name, len(kept), data.dtype)
        density = CategoricalDensity(columns, codes[kept], penalties.to(wide), seen, *numeric)
        scores[held] = density.log_prob(data[None, held])[0]
    return scores


def cross_fitted_scores(
    choice: auto.Choice, request: Request, columns: Columns, penalties: Tensor
) -> Tensor:
    """(N,) held-out scores under what "auto" chose. ``request`` holds all the columns."""
    return _cross_fitted(Learned(choice, Selection(penalties), None), request, columns, penalties)


def labelled(points: Tensor, categories: Categories, names: list[Any] | None, library: Any) -> Any:
    """Samples with their categories' own labels, in a table if there is a ``library`` for one."""
    tabular = library is not None and points.ndim == 2
    if not tabular and all(known is None or are_numbers(known) for known in categories):
        return points
    values = as_codes(points.reshape(-1, len(categories)), categories).numpy(force=True)
    columns = [
        column if known is None else np.fromiter(known, object, len(known))[column.astype(int)]
        for column, known in zip(values.T, categories, strict=True)
    ]
    if not tabular or names is None:
        return np.stack(columns, 1, dtype=object).reshape(points.shape)
    import narwhals as nw

    cells = (column.tolist() if column.dtype == object else column for column in columns)
    return nw.from_dict(dict(zip(names, cells, strict=True)), backend=library).to_native()
