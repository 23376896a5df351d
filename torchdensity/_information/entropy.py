"""The entropy of a sample."""

import torch
from torch import Tensor

from torchdensity._information.evidence import beyond_noise, larger, may_hold
from torchdensity._information.gaussian import Gaussian, lost_volume, standard_twin
from torchdensity._information.margins import Margins
from torchdensity._information.neighbors import among_themselves, log_density, standard_error
from torchdensity._information.sample import Sample
from torchdensity._information.spacings import NORMAL_ENTROPY
from torchdensity._information.tables import tabulated
from torchdensity._information.ties import prepared


def _peakedness(whitened: Tensor, dim: Tensor, sample: Sample) -> Tensor:
    return sample.mean(log_density(among_themselves(whitened, sample), dim, sample))


@tabulated
def _of_even_twin(columns: int, rows: int, device: torch.device) -> Tensor:
    sample = Sample.of(torch.empty(1, rows, 0, device=device, dtype=torch.float32), None)
    dim = sample.shares.new_full((1, 1, 1), columns)
    return _peakedness(standard_twin(sample, columns), dim, sample)


def sample_entropy(sample: Sample) -> Tensor:
    """(B, 1, 1): that of the nearly normal scores, and what each column's map took away."""
    margins = Margins(*prepared(sample))
    sample, width = margins.sample, sample.columns.shape[1]
    if width == 1:
        return margins.entropies()
    mix = margins.mix(lambda columns: Gaussian.of(columns, sample).volume)
    # Whitening and the maps both push separate clusters together, so plainer columns are tried too.
    plain, scores = margins.only_for_tails(mix), margins.scores(mix)
    fit, dim = Gaussian.of(scores, sample), margins.dim
    if sample.even and not may_hold(~margins.varies):
        expected = _of_even_twin(width, scores.shape[2], scores.device)
    else:
        expected = _peakedness(standard_twin(sample, width, margins.varies), dim, sample)
    both = torch.cat([fit.whiten(scores), margins.scores(plain)])
    of_whitened, of_plain = _peakedness(both, torch.cat([dim, dim]), sample.twice()).chunk(2)

    noise = standard_error(dim, sample.size / 2)
    volume = fit.volume_along(margins.varies) + lost_volume(sample.size, dim, width)
    first = margins.entropy_taken(mix) + volume - beyond_noise(of_whitened - expected, noise)
    second = margins.entropy_taken(plain) - (of_plain - expected)
    return dim * NORMAL_ENTROPY - larger(-first, -second, 2 * noise)
