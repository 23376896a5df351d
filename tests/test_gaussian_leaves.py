"""The Numba loop for whole leaves of Gaussian terms meets the contract, or stands aside."""

import pytest
import torch
from brute_force import assert_meets_contract, clusters, random_bandwidth

import torchdensity as td

pytest.importorskip("numba")


@pytest.mark.parametrize("dim", [3, 8, 24])
@pytest.mark.parametrize("kind", ["diagonal", "full"])
@pytest.mark.parametrize(("apart", "width"), [(0, 0.45), (0, 0.05), (1e4, 0.7)])
@pytest.mark.parametrize("spread_of_weights", [0, 8])
def test_against_brute_force(dtype, dim, kind, apart, width, spread_of_weights):
    data = clusters(1500, dim, dtype, groups=2, apart=apart)
    query = data[:800] + torch.randn(800, dim, dtype=dtype) * torch.rand(800, 1) ** 4 * 3
    weights = (spread_of_weights * torch.randn(1500, dtype=dtype)).exp()
    bandwidth = random_bandwidth(kind, dim, width)
    with td.use_backend("numba"):
        actual = td.functional.kde_log_prob(query, data, bandwidth, weights=weights)
    assert_meets_contract(actual[::12], query[::12], data, bandwidth, weights=weights)
