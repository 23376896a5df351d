"""The entropy of a sample."""

import torch
from torch import Tensor

from torchdensity._information.evidence import beyond_noise, larger, may_hold
from torchdensity._information.gaussian import Gaussian, is_short, lost_volume, standard_twin
from torchdensity._information.margins import Margins
from torchdensity._information.neighbors import among_themselves, log_density, standard_error
from torchdensity._information.sample import Sample
from torchdensity._information.spacings import NORMAL_ENTROPY
from torchdensity._information.tables import tabulated
from torchdensity._information.ties import prepared


def _peakedness(whitened: Tensor, plain: Tensor, varies: Tensor, sample: Sample) -> Tensor:
    """(2, B, 1, 1): the neighbours' mean log density of each of two forms of a sample."""
    pair, dim = sample.twice(), varies.sum(1, keepdim=True).to(plain.dtype)
    near = among_themselves(torch.cat([whitened, plain]), pair)
    return pair.mean(log_density(near, torch.cat([dim, dim]), pair)).unflatten(0, (2, -1))


def _of_twin(sample: Sample, varies: Tensor) -> Tensor:
    short = is_short(sample.size, varies.shape[1])
    whitened, plain = (
        standard_twin(sample, varies, flag) for flag in (short, torch.ones_like(short))
    )
    return _peakedness(whitened, plain, varies, sample)


@tabulated
def _of_even_twin(columns: int, rows: int, device: torch.device) -> Tensor:
    sample = Sample.of(torch.empty(1, rows, 0, device=device, dtype=torch.float32), None)
    return _of_twin(sample, torch.ones(1, columns, 1, dtype=torch.bool, device=device))


def sample_entropy(sample: Sample) -> Tensor:
    """(B, 1, 1): that of the nearly normal scores, and what each column's map took away."""
    margins = Margins(*prepared(sample))
    sample, width = margins.sample, sample.columns.shape[1]
    if width == 1:
        return margins.entropies()
    short = is_short(sample.size, width)
    mix = margins.mix(lambda columns: Gaussian.of(columns, sample, short).volume)
    # Whitening and the maps both push separate clusters together, so plainer columns are tried too.
    plain, scores = margins.only_for_tails(mix), margins.scores(mix)
    fit, dim = Gaussian.of(scores, sample, short), margins.dim
    if sample.even and not may_hold(~margins.varies):
        expected = _of_even_twin(width, scores.shape[2], scores.device)
    else:
        expected = _of_twin(sample, margins.varies)
    found = _peakedness(fit.whiten(scores), margins.scores(plain), margins.varies, sample)
    of_whitened, of_plain = found - expected

    noise = standard_error(dim, sample.size / 2)
    volume = fit.volume_along(margins.varies) + lost_volume(sample.size, dim, width, short)
    first = margins.entropy_taken(mix) + volume - beyond_noise(of_whitened, noise)
    second = margins.entropy_taken(plain) - of_plain
    return dim * NORMAL_ENTROPY - larger(-first, -second, 2 * noise)
