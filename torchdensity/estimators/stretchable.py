"""A bandwidth that an optimiser can stretch, for the estimators that predict."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchdensity.estimators.base import Estimator


class Stretchable(Estimator):
    """``_widths`` is what ``fit`` chose. If trainable, ``_current_widths`` stretches it."""

    _extra_keys: ClassVar[frozenset[str]] = frozenset({"log_stretch", "reference_widths"})

    trainable: bool
    data_: Tensor
    log_stretch: nn.Parameter | None
    # A buffer, so that DistributedDataParallel gives every rank the same bandwidth.
    reference_widths: Tensor | None
    _widths: Tensor

    def __init__(self, ignored: dict[str, Any] | None = None, /, **parameters: Any) -> None:
        super().__init__(ignored, **parameters)
        # The parameter exists before fit, and is never rebound, so any optimiser made earlier holds it.
        with torch.inference_mode(False):
            stretch = nn.Parameter(torch.zeros(())) if self.trainable is True else None
        self.register_parameter("log_stretch", stretch)
        self.register_buffer("reference_widths", None)

    def _stretch_shape(self) -> torch.Size:
        return self._widths.shape

    def _stretched(self, widths: Tensor, log_stretch: Tensor) -> Tensor:
        raise NotImplementedError

    def _current_widths(self) -> Tensor:
        if self.reference_widths is None or self.log_stretch is None:
            return self._widths
        return self._stretched(self.reference_widths, self.log_stretch)

    def _start_training(
        self, reference: Tensor | None = None, stretch: Tensor | None = None
    ) -> None:
        if not self.trainable:
            self._parameters["log_stretch"] = self._buffers["reference_widths"] = None
            return
        if reference is None or stretch is None:
            dtype = torch.promote_types(self.data_.dtype, torch.float32)
            reference = self._widths.clone()
            stretch = reference.new_zeros(self._stretch_shape(), dtype=dtype)
        if self.log_stretch is None:
            self.log_stretch = nn.Parameter(stretch)
        self.log_stretch.data, self.log_stretch.grad = stretch, None
        self.reference_widths = reference

    def _saved_state(self) -> dict[str, Any]:
        return super()._saved_state() | {"_widths": self._current_widths().detach()}

    def _restore(
        self, device: torch.device, parameters: dict[str, Any], state: dict[str, Any]
    ) -> None:
        trained = state.pop("reference_widths", None), state.pop("log_stretch", None)
        super()._restore(device, parameters | {"trainable": self.trainable}, state)
        self._start_training(*trained)
