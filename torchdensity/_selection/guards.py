"""Finding what breaks cross-validation in real data: strays, repeats, atoms and rounded axes."""

from typing import NamedTuple

import numpy as np

from torchdensity._selection.copies import near_copies

Array = np.ndarray

# A stray lies among the outermost rows, beyond an empty shell this many standard deviations thick.
OUTER_SHARE = 0.02
STRAY_GAP = 4.0
_FEWEST_FOR_STRAYS = 8
# Below this many chance ties per row, equal rows can only be copies.
_CHANCE_TIES = 0.005
# An atom is a value of one axis that this share of the rows take, and far more than its other values.
_ATOM_SHARE, _ATOM_EXCESS = 0.01, 5
_SAMPLE = 20_000


class Guarded(NamedTuple):
    rows: Array  # indices of the distinct rows that cross-validation should use
    weights: Array | None  # the mean over each row's repeats
    counts: Array  # how often each is repeated, divided by what all counts share
    tied: bool  # rounding could have made the repeats; otherwise they are copies and count once
    steps: Array  # (D,) rounding steps; 0 for a continuous axis
    targets: Array  # a mask of the rows to hold out; all of them serve as data
    acted: list[str]

    @property
    def counted(self) -> tuple[Array | None, Array]:
        """Total weights and counts, with copies counting once."""
        if not self.tied:
            return self.weights, np.ones_like(self.counts)
        return self.counts * (1.0 if self.weights is None else self.weights), self.counts


def _sample(count: int) -> Array:
    if count <= _SAMPLE:
        return np.arange(count)
    return np.random.default_rng(0).choice(count, _SAMPLE, replace=False)


def find_strays(x: Array) -> Array:
    """A mask of the rows past the first wide gap in distance from the centre."""
    if len(x) < _FEWEST_FOR_STRAYS:
        return np.zeros(len(x), bool)
    sample = x[_sample(len(x))].astype(np.float64)
    outer = int(np.ceil(OUTER_SHARE * len(sample)))
    ordered = np.sort(sample, axis=0)
    centre, span = ordered[len(sample) // 2], ordered[-1 - outer] - ordered[outer]
    # An axis that is nearly constant says nothing about what is far.
    inverse = np.divide(1, span, out=np.zeros_like(span), where=span > 0)
    scaled = (sample - centre) * inverse
    core = scaled[np.argsort(np.einsum("nd,nd->n", scaled, scaled))[:-outer]]
    variances, axes = core.var(0), np.eye(x.shape[1])
    if len(core) > 10 * x.shape[1]:
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(core.T)))
    usable = variances > 1e-6 * variances.max()
    whitening = inverse[:, None] * axes[:, usable] / np.sqrt(variances[usable])
    whitened = (x - centre.astype(x.dtype)) @ whitening.astype(x.dtype)
    radii = np.sqrt(np.einsum("nd,nd->n", whitened, whitened))
    first_outer = len(x) - 1 - int(np.ceil(OUTER_SHARE * len(x)))
    tail = np.sort(np.partition(radii, first_outer)[first_outer:])
    wide = np.flatnonzero(~(np.diff(tail) <= STRAY_GAP))
    return np.asarray(radii > tail[wide[0]]) if len(wide) else np.zeros(len(x), bool)


def group_equal_rows(x: Array) -> tuple[Array, Array] | None:
    """One index per distinct row, and each row's group; None if all rows differ."""
    keys = np.zeros(len(x), np.uint64)
    for column in x.T:
        # Adding zero turns -0.0 into 0.0. Two different rows share a key once in 2^64.
        keys += (column + 0.0).view(f"u{x.itemsize}")
        keys ^= keys >> np.uint64(31)
        keys *= np.uint64(0x9E3779B97F4A7C15)
    if np.diff(np.sort(keys)).all():
        return None
    groups = np.unique(keys, return_inverse=True)[1]
    members = np.empty(groups.max() + 1, np.intp)
    members[groups] = np.arange(len(x))
    return members, groups


def _popular_gaps(column: Array) -> Array:
    values, counts = np.unique(column.astype(np.float64), return_counts=True)
    if len(values) in (1, len(column)):
        return values[:0]
    # A few finer values among mostly whole numbers do not make the lattice finer.
    popular = counts >= np.median(np.repeat(counts, counts)) / 4
    typical = popular.sum() > 2 and counts[popular].sum() > 0.75 * len(column)
    return np.diff(values[popular] if typical else values)


def lattice_step(column: Array) -> float:
    """The spacing of the even lattice that an axis was rounded to, or 0."""
    if not len(gaps := _popular_gaps(column)):
        return 0.0
    multiples = gaps / gaps.min()
    short = multiples[multiples < 50]
    even = len(short) >= 0.3 * len(gaps) and np.mean(np.abs(short - short.round()) < 0.1) >= 0.9
    return float(gaps.min()) if even else 0.0


def rounding_step(column: Array, tied_in_distinct_rows: bool) -> float:
    """The typical spacing of the values that an axis was rounded to, or 0."""
    if (step := lattice_step(column)) or not len(gaps := _popular_gaps(column)):
        return step
    # An uneven lattice, such as logarithms of whole numbers, has neighbouring gaps alike.
    even = len(gaps) > 1 and np.mean(np.abs(np.log(gaps[1:] / gaps[:-1])) < 0.2) > 0.5
    return float(np.median(gaps)) if even or tied_in_distinct_rows else 0.0


def _mostly_tied(column: Array) -> bool:
    counts = np.unique(column, return_counts=True)[1]
    return bool(counts[counts > 1].sum() > len(column) / 2)


def find_rounding(distinct: Array, counts: Array) -> tuple[Array, bool]:
    """Each axis's step, and whether rounding to them could have made the repeats."""
    chosen = _sample(len(distinct))
    sample, repeats = distinct[chosen], np.minimum(counts[chosen], 1000)
    steps = np.array([rounding_step(np.repeat(c, repeats), _mostly_tied(c)) for c in sample.T])
    if counts.max() == 1:
        return steps, False
    spread = sample.std(0, dtype=np.float64)
    cell = np.maximum(steps, np.finfo(sample.dtype).eps * np.abs(sample).mean(0))[spread > 0]
    chance = counts.sum() * np.prod(np.minimum(cell / (3.5 * spread[spread > 0]), 1))
    return steps, bool(chance >= _CHANCE_TIES)


def find_atoms(distinct: Array) -> Array:
    """A mask of the rows at a clipped end or an inflated zero, unless too few others would be left."""
    found, sample = np.zeros(len(distinct), bool), distinct[_sample(len(distinct))]
    for column, some in zip(distinct.T, sample.T, strict=True):
        values, counts = np.unique(some, return_counts=True)
        if len(values) >= 20:
            least = max(_ATOM_SHARE * len(some), _ATOM_EXCESS * np.partition(counts, -4)[-4])
            for atom in values[counts > least]:
                found |= column == atom
    return found & ((~found).sum() >= max(20, len(found) / 20))


def column_step(column: Array, counts: Array | None) -> float:
    """The step that one axis was rounded to, or 0."""
    chosen = _sample(len(column))
    repeats = 1 if counts is None else np.ceil(counts[chosen]).clip(1, 1000).astype(np.intp)
    return rounding_step(np.repeat(column[chosen], repeats), False)


def guard(x: Array, weights: Array | None, counts: Array | None = None) -> Guarded:
    """Inspect (N, D) data whose weights and counts are all positive."""
    seen = np.ones(len(x), np.int64) if counts is None else np.ceil(counts).astype(np.int64)
    acted, strays = [], find_strays(x)
    strays &= seen[strays].sum() <= np.ceil(OUTER_SHARE * seen.sum()) or counts is None
    rows = np.flatnonzero(~strays)
    if strays.any():
        acted.append("strays")
        x, seen, weights = x[rows], seen[rows], None if weights is None else weights[rows]

    def merge(members: Array, groups: Array) -> None:
        nonlocal x, rows, seen, weights
        copies = np.bincount(groups, seen)
        weights = None if weights is None else np.bincount(groups, weights * seen) / copies
        x, rows, seen = x[members], rows[members], copies.astype(np.int64)

    if (grouped := group_equal_rows(x)) is not None:
        merge(*grouped)
    acted += ["repeats"] * bool(seen.max() > 1)
    steps, tied = find_rounding(x, seen // np.gcd.reduce(seen))
    if not tied and (first := near_copies(x)) is not None:
        merge(*np.unique(first, return_inverse=True))
        acted.append("near copies")
    atoms = find_atoms(x)
    acted += ["atoms"] * bool(atoms.any())
    return Guarded(rows, weights, seen // np.gcd.reduce(seen), tied, steps, ~atoms, acted)
