"""Two gloo ranks on loopback: sharded estimators, and the score command under torchrun."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from brute_force import log_density
from fixtures.command import run
from fixtures.two_ranks import CHECKS

import torchdensity as td
from torchdensity.distributed import ShardedKernelDensity

TESTS = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting ranks is slow, so one pair runs all the checks."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "fixtures.two_ranks"]
    ranks = [subprocess.Popen([*command, rank, folder], env=ENVIRONMENT) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(outcomes, name):
    failures = outcomes[0][name] + outcomes[1].get(name, "")
    assert not failures, failures


def test_a_process_group_is_needed():
    with pytest.raises(ValueError, match="init_process_group"):
        ShardedKernelDensity(td.KernelDensity(1.0)).fit([0.0])


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(22, 2)), columns=["x", "y"])
    # In batches of 7: an odd count, an even one, none complete, and one row for two ranks.
    table.loc[[9, *range(14, 21)], "x"] = np.nan
    table.to_csv("t.csv", index_label="id")
    run("fit t.csv --columns x,y --bandwidth 0.5 --out model")
    return table


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} "
        "-m torchdensity.cli score model t.csv --out s.csv --keep id --batch-rows 7 --device cpu"
    )
    return subprocess.run(
        [sys.executable, *line.split()],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_torchrun_writes_one_ordered_result(table):
    result = torchrun()
    assert result.returncode == 0 and result.stderr.count("Wrote 22 rows") == 1, result.stderr
    scores, complete = pd.read_csv("s.csv"), table.dropna().to_numpy()
    assert scores["id"].tolist() == list(range(22))
    assert scores["log_density"].isna().equals(table["x"].isna())
    np.testing.assert_allclose(
        scores["log_density"].dropna(), log_density(complete, complete, 0.5)[0]
    )


def test_a_mistake_under_torchrun_is_reported_once(table):
    Path("t.csv").write_text(Path("t.csv").read_text() + "22,oops,1\n")
    result = torchrun()
    assert result.returncode != 0 and result.stderr.count("row 23, column 'x'") == 1
    assert "lost another rank" not in result.stderr
    assert sorted(os.listdir()) == ["model", "t.csv"]
