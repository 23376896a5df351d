"""The ``score`` command on large files: its time beside scoring in memory, and its peak memory."""

import atexit
import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

import torchdensity as td
from benchmarks import datasets
from benchmarks.harness import Contender, Job
from torchdensity.cli.commands import commands
from torchdensity.serialization import load, save

_PIECE = 1_000_000
# A child's ru_maxrss starts from its parent's, so the child reads its own peak from Linux.
_REPORT_PEAK = """
import pathlib
from torchdensity.cli import main
status = pathlib.Path("/proc/self/status")
try:
    main()
finally:
    print(status.read_text().split("VmHWM:")[1].split()[0])
"""


def _files(data, n, rows, dim, dtype, suffix):
    """A saved model, a file of queries from the same distribution, and a place for results."""
    folder = Path(tempfile.mkdtemp(prefix="torchdensity-batch-"))
    atexit.register(shutil.rmtree, folder)
    x, queries = datasets.data_and_queries(data, n, _PIECE, dim, dtype, "cpu")
    bandwidth, names = datasets.bandwidth(data, x), [f"x{axis}" for axis in range(dim)]
    paths = folder / "model.safetensors", folder / f"queries.{suffix}", folder / f"out.{suffix}"
    training = pa.table(list(x.numpy().T), names)
    save(td.KernelDensity(bandwidth).fit(training), paths[0])
    writer = pq.ParquetWriter if suffix == "parquet" else pyarrow.csv.CSVWriter
    with writer(paths[1], training.schema) as file:
        for start in range(0, rows, _PIECE):
            piece = (queries + 0.01 * bandwidth * torch.randn_like(queries))[: rows - start]
            file.write_table(pa.table(list(piece.numpy().T), names))
    return paths


def score(device, data, n, rows, dim, dtype="float32"):
    """Both sides run in this process, so neither pays for importing torch."""
    model, queries, out = _files(data, n, rows, dim, dtype, "parquet")

    def command():
        arguments = ["score", str(model), str(queries), "--out", str(out), "--device", device]
        with contextlib.redirect_stderr(io.StringIO()):
            commands(arguments, standalone_mode=False)

    def in_memory():
        points = np.column_stack([column.to_numpy() for column in pq.read_table(queries).columns])
        scores = load(model, device).score_samples(points)
        pq.write_table(
            pa.table({"log_density": scores}), out, use_dictionary=False, compression=None
        )

    def accuracy(_):
        kde, picked = load(model), np.linspace(0, rows - 1, 100).astype(int)
        h = kde.bandwidth_.double()
        points = torch.tensor(np.asarray(pq.read_table(queries).take(picked))).double()
        exponents = -0.5 * ((points[:, None] - kde.data_.double()) / h).square().sum(2)
        expected = exponents.logsumexp(1) - h.log().sum() - np.log(n * (2 * np.pi) ** (dim / 2))
        actual = pq.read_table(out).column(0).take(picked).to_numpy()
        return f"error {np.abs(actual - expected.numpy()).max():.0e}"

    return Job(command, {"read, score, write": lambda: Contender(in_memory)}, accuracy, n * rows)


def _peak_of(*arguments):
    def command():
        run = [sys.executable, "-c", _REPORT_PEAK, *arguments]
        return int(subprocess.run(run, capture_output=True, check=True).stdout)

    return Job(command, {}, lambda kibibytes: f"peak {kibibytes / 1024:.0f} MiB")


def memory(device, data, n, rows, dim, suffix, dtype="float32"):
    model, queries, out = _files(data, n, rows, dim, dtype, suffix)
    return _peak_of("score", model, queries, "--out", out, "--device", device)


def classes(device, data, n, rows, dim, estimator, count):
    """A probability for every class in every row."""
    model, queries, out = _files(data, n, rows, dim, "float32", "parquet")
    training = load(model).data_
    labels = torch.arange(n) % count
    settings = {"bandwidth": 0.3} if estimator == "KernelDensityClassifier" else {}
    save(getattr(td, estimator)(**settings).fit(training, labels), model)
    return _peak_of("score", model, queries, "--out", out, "--device", device)
