"""Model files: safetensors, with a JSON description in the metadata and no pickle."""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

import torchdensity
from torchdensity._runtime import jsonable
from torchdensity._runtime.threads import run_each
from torchdensity.estimators.base import Estimator
from torchdensity.estimators.saved import FORMAT_VERSION

FORMAT = "torchdensity"
# safetensors reads at most 100 MB of header, in which every quote of the description is escaped.
MAX_DESCRIPTION_BYTES = 45_000_000
_BYTES_A_SECOND = 2e9  # checked and copied


class ModelFileError(ValueError):
    """The file is not a model that this version can load."""


def check_destination(path: str | os.PathLike[str]) -> Path:
    """The file that writing to ``path`` would replace, past any links."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device, not a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK) or (
        target.exists() and not os.access(target, os.W_OK)
    ):
        raise PermissionError(f"cannot write {path}: it, or its folder, is read-only")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty draft beside ``path``, which takes its place only if the block succeeds."""
    target = check_destination(path)
    # A folder, so that whatever a writer leaves beside its file is removed too.
    with tempfile.TemporaryDirectory(prefix=".torchdensity-", dir=target.parent) as folder:
        draft = Path(folder) / Path(path).name
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)


def _bytes(tensor: Tensor) -> np.ndarray:
    array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array.reshape(-1).view(np.uint8)


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{list(tensor.shape)}{tensor.dtype}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(_bytes(tensor).data, total)
    return f"{total:08x}"


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Out of the mapped file. NumPy asks for huge pages, which are quicker to fill."""
    return {
        name: t.clone() if t.dtype == torch.bfloat16 else torch.from_numpy(t.numpy().copy())
        for name, t in tensors.items()
    }


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU tensors with no memory in common, as safetensors requires."""
    tensors, seen = {}, set()
    for name, tensor in state.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return tensors


def save(model: Estimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator. If writing fails, a file already at ``path`` is left as it was."""
    if not isinstance(model, Estimator):
        raise TypeError(
            f"model must be a torchdensity estimator, got {type(model).__name__}; "
            "the call is save(model, path)"
        )
    model._require_fitted()
    tensors = _unshared(model.state_dict())
    description = tensors.pop("description").numpy().tobytes().decode()
    if len(description) > MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"the model's names, labels and arguments take {len(description):,} bytes; "
            f"a model file holds {MAX_DESCRIPTION_BYTES:,}"
        )
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "written_by": torchdensity.__version__,
        "description": description,
        "crc32": _checksum(description, tensors),
    }
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _check_format(metadata: dict[str, str], path: object) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelFileError(f"{path} is a safetensors file, but not a torchdensity model")
    version = metadata.get("format_version", "")
    if not version.isdecimal() or int(version) < 1:
        raise ModelFileError(f"{path} is damaged: its format version is {version!r}")
    if int(version) > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, and this torchdensity reads up to "
            f"{FORMAT_VERSION}; upgrade torchdensity"
        )


def _read(path: str | os.PathLike[str]) -> tuple[str, dict[str, Tensor]]:
    # safetensors reports every failure to open as "no such file"; this gives the real cause.
    open(path, "rb", buffering=0).close()
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            names = file.keys()
            with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
                tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ModelFileError(
            f"{path} is truncated, or is not a model file written by torchdensity.save ({error})"
        ) from None
    description = metadata.get("description", "")
    jobs: list[Callable[[], Any]] = [
        lambda: _checksum(description, tensors),
        lambda: _copied(tensors),
    ]
    checksum, copies = run_each(jobs, sum(t.nbytes for t in tensors.values()) / _BYTES_A_SECOND)
    if metadata.get("crc32") != checksum:
        raise ModelFileError(f"{path} is damaged: its contents do not match its checksum")
    return description, copies


def _construct(description: dict[str, Any]) -> Estimator:
    name, parameters = description["estimator"], description["parameters"]
    kind = getattr(torchdensity, name) if name in torchdensity.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, Estimator)):
        raise ValueError(
            f"this torchdensity has no estimator {name!r}; upgrade it, or, for a subclass of "
            "your own, pass an instance as into="
        )
    if unknown := sorted(parameters.keys() - kind._parameter_defaults().keys()):
        raise ValueError(f"this {name} has no argument {unknown[0]!r}; upgrade torchdensity")
    if own := [key for key, value in parameters.items() if value == jsonable.FUNCTION]:
        raise ValueError(
            f"a file holds no code, and this model used its own function as {own[0]}; "
            f"pass into={name}({own[0]}=that_function)"
        )
    return kind(**parameters)


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    into: Estimator | None = None,
) -> Any:
    """Read an estimator written by :func:`save`, on whichever device it was fitted.

    Args:
        path: the model file.
        device: where the model goes; by default the CPU, or wherever ``into`` is.
        into: an estimator to fill and return. Needed only for code that a file cannot hold:
            a subclass, or a kernel given as a function.
    """
    text, tensors = _read(path)
    try:
        description = jsonable.loads(text)
        model = _construct(description) if into is None else into
        if not model._is_described_by(description):
            raise ValueError(f"it holds a {description['estimator']}, not a {type(model).__name__}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _unusable(path, error) from None
    if device is not None:
        model.to(device)
    try:
        model._load(description, tensors, own=True)
    except torch.OutOfMemoryError:
        raise
    except (
        AttributeError,
        LookupError,
        RuntimeError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise _unusable(path, error) from error
    return model


def _unusable(path: object, error: Exception) -> ModelFileError:
    cause = f"its description lacks {error}" if isinstance(error, KeyError) else error
    return ModelFileError(f"cannot load {path}: {cause}")
