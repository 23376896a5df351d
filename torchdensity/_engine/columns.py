"""The columns that a kernel sum fills for each query."""

from enum import IntEnum


class Moments(IntEnum):
    """How many columns a kernel sum fills; each level includes those before it."""

    NONE = 0
    RADIAL = 1
    FIRST = 2
    SECOND = 3


# A back end returns (B, M, columns). With u = (x - q) * scale, a = stretch, r2 = a |u|^2 and
# e = weight * exp(exponent(r2)), the columns, each in units of exp(LOG_UNIT), are sums of:
LOG_UNIT = 0
TOTAL = 1  # e * shape
MASS = 2  # |e| * shape * min(r2, 1): what pruning must respect for the moments to be right
SLOPE = 3  # e * slope * a
RADIAL = 4  # e * slope * r2
FIRST = 5  # D columns of e * slope * a * u, then D columns of e * slope * a * u^2


def column_count(moments: Moments, dim: int) -> int:
    return 2 if moments == Moments.NONE else FIRST + (moments - Moments.RADIAL) * dim
