"""Kernel density estimation on the unit sphere."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.nearest import check_directions, unit_vectors
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.space import SPHERE, Space
from torchdensity._model.sphere import from_degrees, to_degrees
from torchdensity._runtime.tensors import widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity._selection.selection import Request
from torchdensity.estimators.kernel_base import KernelEstimator

_GEOGRAPHIC_NAMES = dict.fromkeys(("lat", "latitude"), "latitude") | dict.fromkeys(
    ("lon", "long", "lng", "longitude"), "longitude"
)


class SphericalKernelDensity(KernelEstimator):
    """A density of directions, per unit area, with von Mises-Fisher kernels of concentration 1 / h^2.

    Args:
        bandwidth: h, about the kernel's angular deviation in radians; or "scott" or "loo".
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
    ) -> None:
        super().__init__(
            bandwidth=bandwidth,
            degrees=degrees,
            trainable=trainable,
            rtol=rtol,
            random_state=random_state,
            progress=progress,
        )

    def _training_points(self, X: Any, appending: bool = False) -> tuple[Tensor, dict[str, Any]]:
        points, facts = super()._training_points(X, appending)
        degrees = self._degrees if appending else bool(self.degrees)
        if points.shape[1] < 2 or (degrees and points.shape[1] != 2):
            wanted = "(latitude, longitude) rows" if degrees else "vectors of at least two features"
            raise ValueError(f"X must hold {wanted}, got {points.shape[1]} feature(s)")
        names = [name.strip().lower() for name in facts["_feature_names"] or ()]
        axes = [_GEOGRAPHIC_NAMES.get(name) for name in names]
        if axes == ["longitude", "latitude"] or (axes == ["latitude", "longitude"] and not degrees):
            raise ValueError(
                f"X has the columns {facts['_feature_names']}; for places, put latitude first "
                "and set degrees to true"
            )
        if not degrees:
            check_directions(points, "X")
        return _directions(points, degrees), facts | {"_degrees": degrees}

    def _request(self, data: Tensor, new: Tensor, **common: Any) -> tuple[Request, dict[str, Any]]:
        if isinstance(self.bandwidth, str) and self.bandwidth not in ("scott", "loo"):
            raise ValueError(
                f"bandwidth must be a number, 'scott' or 'loo', got {self.bandwidth!r}"
            )
        if common["scales"] is not None:
            raise ValueError("sample_scale is not supported on the sphere")
        return Request(self.bandwidth, "scalar", GAUSSIAN, data, space=SPHERE, **common), {
            "_kernel": "gaussian"
        }

    def _space(self) -> Space:
        return SPHERE

    def _as_points(self, query: Tensor) -> Tensor:
        return _directions(query, self._degrees)

    def _as_samples(self, points: Tensor, shape: torch.Size) -> Tensor:
        return super()._as_samples(to_degrees(points) if self._degrees else points, shape)


def _directions(points: Tensor, degrees: bool) -> Tensor:
    if not degrees:
        # Vectors that are unit to rounding keep their values, which a narrow kernel would notice.
        unit = unit_vectors(points)
        close = (unit - points).detach().norm(dim=1, keepdim=True) < 2 * torch.finfo(unit.dtype).eps
        return unit + torch.where(close, points - unit, 0.0).detach()
    if not is_transformed() and (points[:, 0].abs() > 90).any():
        raise ValueError("X has a latitude beyond 90 degrees; rows must be (latitude, longitude)")
    # In float32, unit vectors would blur places that the degrees tell apart.
    return from_degrees(points.to(widest_float(points.device)))
