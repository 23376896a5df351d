"""``bandwidth="auto"`` over ranks: one choice, made on a sample of all their rows."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.parts import Parts
from torchdensity._selection import auto
from torchdensity.distributed.peers import Peers
from torchdensity.estimators.fitted import on_device
from torchdensity.estimators.kernel_fitting import KernelEstimator, row_state
from torchdensity.estimators.kernel_rows import Rows


def _at(rows: Rows, index: Any) -> Rows:
    return Rows(rows.data[index], *(c if c is None else c[index] for c in rows[1:]))


def _joined(parts: list[Rows], device: torch.device) -> Rows:
    columns = (
        None if same[0] is None else torch.cat([on_device(c, device, "X") for c in same])
        for same in zip(*parts, strict=True)
    )
    return Rows(*columns)  # type: ignore[arg-type]


def masses_of(rows: Rows) -> Tensor:
    """(N,) in float64 on the CPU."""
    if rows.masses is None:
        return torch.ones(len(rows.data), dtype=torch.float64, device="cpu")
    return rows.masses.cpu().double()


def kept_share(parts: Parts, kept: Tensor | None = None) -> float:
    """The share of the kernels' weight that lies within the walls, and is ``kept``."""
    weights = torch.ones_like(parts.centres[:, 0]) if parts.weights is None else parts.weights
    weights = weights.cpu().double()
    masses = weights if parts.inside is None else weights * parts.inside.cpu()
    if kept is None:
        return float(masses.sum() / weights.sum())
    return float(masses[kept.cpu()].sum() / masses.sum())


@dataclasses.dataclass(frozen=True)
class Sample:
    """The same on every rank. A row's chance to be in it follows its weight."""

    parts: list[Rows | None]  # from each rank
    chances: Tensor | None  # None if all are equal
    whole_rows: int
    whole_size: float  # the effective number of all the rows


def draw_sample(
    peers: Peers, rows: Rows | None, total: float, whole_rows: int, seed: int
) -> Sample:
    def own() -> tuple[Rows, Tensor, float] | None:
        if rows is None:
            return None
        shares = masses_of(rows) / total
        most = auto.SAMPLE_ROWS
        chances = (shares * most).clamp_max(1) if whole_rows > most else shares.sign()
        levels = np.random.default_rng([seed, peers.rank]).random(len(chances))
        kept = torch.from_numpy(levels) < chances
        each = shares if rows.counts is None else shares / rows.counts.cpu().clamp_min(1)
        sampled = _joined([_at(rows, kept.to(rows.data.device))], torch.device("cpu"))
        return sampled, chances[kept], float(shares @ each)

    gathered = peers.facts(peers.each(own))
    present = [each for each in gathered if each is not None]
    chances = torch.cat([each[1] for each in present])
    return Sample(
        [each and each[0] for each in gathered],
        None if (chances == chances[0]).all() else chances,
        whole_rows,
        1 / sum(each[2] for each in present),
    )


def fit_share(
    model: KernelEstimator, rows: Rows, facts: dict[str, Any], sample: Sample, rank: int
) -> float:
    """Give the model this rank's kernels, and return their weight in the unit of the rows'."""
    device, parts = rows.data.device, sample.parts
    drawn = _joined([part for part in parts if part is not None], device)
    if sample.chances is not None:
        each = on_device(1 / sample.chances, device, "sample_weight")
        drawn = drawn._replace(weights=each if drawn.weights is None else each * drawn.weights)
    request, state = model._asked(drawn, len(drawn.data), facts)
    model._choose(dataclasses.replace(request, whole_rows=sample.whole_rows), state)
    if (choice := model._chosen()) is not None:
        saved = choice.for_size(sample.whole_size).to_state()
        model._commit(device, _choice={"facts": saved[0], "tensors": saved[1]})
    # Kernels are shaped by their neighbours, for which the other ranks' sampled rows stand in.
    others = [part for r, part in enumerate(parts) if part is not None and r != rank]
    around = _joined([rows, *others], device)
    model._carry_over(*model._asked(around, len(rows.data), facts))
    return _keep_first(model, len(rows.data)) * float(masses_of(around).sum())


def _keep_first(model: KernelEstimator, count: int) -> float:
    """Drop the later rows and their kernels; returns the share of the mass that is left."""
    rows = model._rows()
    state = row_state(_at(rows, slice(count)).copied(None))
    state["scales_"] = None if model.scales_ is None else model.scales_[:count].clone()
    if model._parts is None:
        masses = masses_of(rows)
        share = float(masses[:count].sum() / masses.sum())
    else:
        parts = Parts.from_state(model._parts)
        owners = parts.owners
        owners = torch.arange(len(rows.data), device=rows.data.device) if owners is None else owners
        kept = (owners < count).nonzero()[:, 0]
        names = ("centres", "weights", "owners", "scales", "local", "inside")
        own = {name: each[kept] for name in names if (each := getattr(parts, name)) is not None}
        state["_parts"], share = parts._replace(**own).to_state(), kept_share(parts, kept)
    model._commit(rows.data.device, **state)
    return share
