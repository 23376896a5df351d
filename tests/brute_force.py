"""Float64 brute force and closed forms, written without the library."""

import math

import torch
from scipy import integrate, special

COMPACT = {
    "parzen": lambda r: torch.ones_like(r),
    "tophat": lambda r: torch.ones_like(r),
    "epanechnikov": lambda r: 1 - r**2,
    "linear": lambda r: 1 - r,
    "biweight": lambda r: (1 - r**2) ** 2,
    "triweight": lambda r: (1 - r**2) ** 3,
    "tricube": lambda r: (1 - r**3) ** 3,
    "cosine": lambda r: torch.cos(math.pi * r / 2),
}
SMOOTH_LOG = {
    "gaussian": lambda r: -(r**2) / 2,
    "exponential": lambda r: -r,
    "logistic": lambda r: math.log(4) - r - 2 * torch.log1p(torch.exp(-r)),
}
KERNELS = [*SMOOTH_LOG, *COMPACT]
_POWERS = {  # (1 - r^a)^b
    "tophat": (1, 0),
    "epanechnikov": (2, 1),
    "linear": (1, 1),
    "biweight": (2, 2),
    "triweight": (2, 3),
    "tricube": (3, 3),
}
CONTRACT = {torch.float32: (1e-4, 1e-5), torch.float64: (1e-10, 1e-12)}


def log_mass(kernel, dim):
    if kernel == "parzen":
        return 0.0
    if kernel == "gaussian":
        return dim / 2 * math.log(2 * math.pi)
    sphere = math.log(2) + dim / 2 * math.log(math.pi) - math.lgamma(dim / 2)
    if kernel in _POWERS:
        a, b = _POWERS[kernel]
        return sphere + special.betaln(dim / a, b + 1) - math.log(a)
    if kernel == "exponential":
        return sphere + math.lgamma(dim)
    if kernel == "logistic":
        eta = {1: 0.5, 2: math.log(2)}.get(dim) or (1 - 2.0 ** (2 - dim)) * special.zeta(dim - 1)
        return sphere + math.log(4 * eta) + math.lgamma(dim)
    radial = integrate.quad(
        lambda r: math.cos(math.pi * r / 2) * r ** (dim - 1), 0, 1, epsabs=0, epsrel=1e-13
    )
    return sphere + math.log(radial[0])


def wide(values):
    if torch.is_tensor(values):
        return values.cpu().double()
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def displacements(query, data, bandwidth):
    """(M, N, D) in bandwidths, and the log volume of the bandwidth."""
    query, data, bandwidth = wide(query), wide(data), wide(bandwidth)
    difference = data[None] - query[:, None]
    if bandwidth.ndim < 2:
        return difference / bandwidth, bandwidth.expand(data.shape[1]).log().sum()
    factor = torch.linalg.cholesky((bandwidth + bandwidth.T) / 2)
    return difference @ torch.linalg.inv(factor).T, factor.diagonal().log().sum()


def log_density(
    query, data, bandwidth, kernel="gaussian", weights=None, scales=None, exclude=None, nudge=0.0
):
    """Differentiable log densities, and their depth below the kernel's peak.

    ``nudge`` moves every distance by that fraction.
    """
    u, log_volume = displacements(query, data, bandwidth)
    count, dim = u.shape[1:]
    r = (2 * u.abs().amax(2) if kernel == "parzen" else u.norm(dim=2)) * (1 + nudge)
    weights = wide([1.0] * count if weights is None else weights).expand(r.shape)
    if exclude is not None:
        weights = weights * (torch.arange(count, device="cpu") != exclude.cpu()[:, None])
    if scales is not None:
        r = r / wide(scales)
    if kernel in COMPACT:
        value = torch.where(r <= 1, COMPACT[kernel](r.clamp(max=1)), 0.0)
        log_k = torch.where(value > 0, torch.where(value > 0, value, 1.0).log(), -math.inf)
    else:
        log_k = SMOOTH_LOG[kernel](r)
    if scales is not None:
        log_k = log_k - dim * wide(scales).log()
    live = (weights > 0) & (log_k > -math.inf)
    terms = torch.where(live, log_k + torch.where(live, weights, 1.0).log(), -1e300)
    height = torch.where(live.any(1), terms.logsumexp(1) - weights.sum(1).log(), -math.inf)
    return height - log_volume - log_mass(kernel, dim), height.detach().abs()


def allowed_error(expected, depth, dtype, rtol=None):
    near, tail = CONTRACT[dtype]
    return (rtol or near) + tail * depth + 2 * torch.finfo(dtype).eps * expected.abs()


def assert_meets_contract(actual, query, data, bandwidth, kernel="gaussian", rtol=None, **options):
    """For a compact kernel, distances may be off by a few roundings."""
    dtype, actual = actual.dtype, wide(actual).detach()
    nudge = 12 * torch.finfo(dtype).eps if kernel in COMPACT else 0.0
    bounds = []
    for sign in (1, -1):
        value, depth = log_density(query, data, bandwidth, kernel, nudge=sign * nudge, **options)
        slack = allowed_error(value, depth, dtype, rtol).nan_to_num(posinf=0.0)
        bounds.append(value.detach() - sign * slack.detach())
    bad = ~((bounds[0] <= actual) & (actual <= bounds[1]))
    assert not bad.any(), f"{actual[bad][:4]} outside {bounds[0][bad][:4]} .. {bounds[1][bad][:4]}"


def clusters(count, dim, dtype=torch.float32, groups=5, apart=10.0, seed=0):
    """The same seed gives the same cluster centres, whatever the count."""
    generator = torch.Generator("cpu").manual_seed(seed)
    centres = torch.randn(groups, dim, generator=generator, device="cpu").double() * apart
    points = torch.randn(count, dim, dtype=torch.float64)
    return (points + centres.to(points.device)[torch.randint(groups, (count,))]).to(dtype)


def random_bandwidth(kind, dim, width):
    if kind == "scalar":
        return torch.tensor(width, dtype=torch.float64)
    widths = width * (0.7 + 0.6 * torch.rand(dim, dtype=torch.float64))
    if kind == "diagonal":
        return widths
    mixing = torch.eye(dim) + 0.3 * torch.randn(dim, dim, dtype=torch.float64) / dim**0.5
    factor = widths[:, None] * mixing
    return factor @ factor.T
