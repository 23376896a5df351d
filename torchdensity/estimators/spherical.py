"""Kernel density estimation on the unit sphere."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.metric import check_directions, unit_vectors
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.space import SPHERE, Space
from torchdensity._model.sphere import from_degrees, to_degrees
from torchdensity._runtime.tensors import as_float_tensor, widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity._selection.selection import Request
from torchdensity.estimators.kernel_fitting import KernelEstimator

_GEOGRAPHIC_NAMES = dict.fromkeys(("lat", "latitude"), "latitude") | dict.fromkeys(
    ("lon", "long", "lng", "longitude"), "longitude"
)


_EARTH_METRES = 6_371_008.8
_RADIANS_IN = {"rad": 1.0, "deg": math.pi / 180, "m": 1 / _EARTH_METRES, "km": 1e3 / _EARTH_METRES}
_WITH_UNIT = re.compile(rf"\s*(\d*\.?\d+(?:e[+-]?\d+)?)\s*({'|'.join(_RADIANS_IN)})\s*")


def in_radians(bandwidth: Any, degrees: bool) -> Any:
    """A bandwidth on the sphere as a number or a rule."""
    if isinstance(bandwidth, str) and (match := _WITH_UNIT.fullmatch(bandwidth.lower())):
        return float(match[1]) * _RADIANS_IN[match[2]]
    if isinstance(bandwidth, str):
        return bandwidth
    if degrees and (as_float_tensor(bandwidth, "bandwidth") > math.pi).any():
        raise ValueError(
            f"bandwidth is in radians, so {bandwidth} would make the density flat; "
            f'give its unit, as in "{bandwidth} m", "{bandwidth} km" or "{bandwidth} deg"'
        )
    return bandwidth


class SphericalKernelDensity(KernelEstimator):
    """A density of directions, per unit area, with von Mises-Fisher kernels of concentration 1 / h^2.

    Args:
        bandwidth: h, about the kernel's angular deviation in radians; an angle or a distance on the
            Earth with its unit, such as "2 deg", "500 m" or "40 km"; or "scott" or "loo".
        degrees: rows are (latitude, longitude) in degrees, rather than vectors of any length.

    The other arguments are as for KernelDensity.

    >>> kde = SphericalKernelDensity(0.1, degrees=True).fit([[0.0, 179.0]])
    >>> bool(kde([0.0, -179.0]) > kde([0.0, 170.0]))
    True
    """

    _facts = (*KernelEstimator._facts, "_degrees")

    degrees: bool
    _degrees: bool

    def __init__(
        self,
        bandwidth: Any = "scott",
        degrees: bool = False,
        trainable: bool = False,
        rtol: float | None = None,
        random_state: int | None = 0,
        progress: bool = False,
        max_rows: int | None = None,
        **ignored: Any,
    ) -> None:
        super().__init__(
            ignored,
            bandwidth=bandwidth,
            degrees=degrees,
            trainable=trainable,
            rtol=rtol,
            random_state=random_state,
            progress=progress,
            max_rows=max_rows,
        )

    def _training_points(
        self, X: Any, appending: bool = False, **options: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        points, facts = super()._training_points(X, appending, **options)
        degrees = self._degrees if appending else bool(self.degrees)
        return read_directions(points, facts["_feature_names"], degrees), facts | {
            "_degrees": degrees
        }

    def _request(
        self, new: Tensor, facts: dict[str, Any], **common: Any
    ) -> tuple[Request, dict[str, Any]]:
        bandwidth = in_radians(self.bandwidth, facts["_degrees"])
        if isinstance(bandwidth, str) and bandwidth not in ("scott", "loo"):
            raise ValueError(
                f"bandwidth must be a number, one with a unit such as '500 m', 'scott' or 'loo', "
                f"got {bandwidth!r}"
            )
        if common["scales"] is not None:
            raise ValueError("sample_scale is not supported on the sphere")
        return Request(bandwidth, "scalar", GAUSSIAN, space=SPHERE, **common), {
            "_kernel": "gaussian"
        }

    def summary(self) -> str:
        width, rule = float(self.bandwidth_.detach()), self._rule or "given"
        on_earth = f", or {width * _EARTH_METRES / 1e3:.3g} km on the Earth" * self._degrees
        return (
            f"SphericalKernelDensity of {len(self.data_):,} rows\n"
            f"{'bandwidth':16}{width:.3g} radians{on_earth} ({rule})\n"
            f"{'guards':16}{', '.join(self.guards_) or 'none'}"
        )

    def _is_directional(self) -> bool:
        return True

    def _space(self) -> Space:
        return SPHERE

    def _as_points(self, query: Tensor) -> Tensor:
        return directions(query, self._degrees)

    def _as_samples(self, points: Tensor, shape: torch.Size) -> Tensor:
        return super()._as_samples(to_degrees(points) if self._degrees else points, shape)


def read_directions(points: Tensor, columns: list[str] | None, degrees: bool) -> Tensor:
    """Training rows, checked, as unit vectors."""
    if points.shape[1] < 2 or (degrees and points.shape[1] != 2):
        wanted = "(latitude, longitude) rows" if degrees else "vectors of at least two features"
        raise ValueError(f"X must hold {wanted}, got {points.shape[1]} feature(s)")
    names = [name.strip().lower() for name in columns or ()]
    axes = [_GEOGRAPHIC_NAMES.get(name) for name in names]
    if axes == ["longitude", "latitude"] or (axes == ["latitude", "longitude"] and not degrees):
        raise ValueError(
            f"X has the columns {columns}; for places, put latitude first and set degrees to true"
        )
    if not degrees:
        check_directions(points, "X")
    return directions(points, degrees)


def directions(points: Tensor, degrees: bool) -> Tensor:
    if not degrees:
        # Vectors that are unit to rounding keep their values, which a narrow kernel would notice.
        unit = unit_vectors(points)
        close = (unit - points).detach().norm(dim=1, keepdim=True) < 2 * torch.finfo(unit.dtype).eps
        return unit + torch.where(close, points - unit, 0.0).detach()
    if not is_transformed() and (points[:, 0].abs() > 90).any():
        raise ValueError("X has a latitude beyond 90 degrees; rows must be (latitude, longitude)")
    # In float32, unit vectors would blur places that the degrees tell apart.
    return from_degrees(points.to(widest_float(points.device)))
