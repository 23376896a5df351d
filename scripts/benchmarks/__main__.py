"""Time the workloads of configs/benchmarks/SUITE.toml beside their peers."""

import argparse
import importlib
import itertools
import math
import platform
import tomllib
import warnings
from pathlib import Path

import torch

from benchmarks.harness import ROUNDS, race

CONFIGS = Path(__file__).parents[2] / "configs" / "benchmarks"


def workloads(suite):
    """Each table of the file, over the defaults; a list under ``each`` makes one per value."""
    path = Path(suite) if suite.endswith(".toml") else CONFIGS / f"{suite}.toml"
    config = tomllib.loads(path.read_text())
    for table in config["workload"]:
        settings = config.get("defaults", {}) | table
        each = settings.pop("each", {})
        for values in itertools.product(*each.values()):
            varied = dict(zip(each, values, strict=True))
            shown = {
                k: v for k, v in (table | varied).items() if k not in ("each", "target", "peers")
            }
            name = " ".join(v if k in ("job", "data") else f"{k}={v}" for k, v in shown.items())
            yield name, settings | varied


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["scoring"], help="names or .toml paths")
    parser.add_argument("--only", default="", help="run workloads whose name contains this")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns for each contender")
    parser.add_argument("--peers", nargs="*", help="time only these peers; none times ours alone")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    hardware = torch.cuda.get_device_name() if arguments.device != "cpu" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    summary, ratios = [], []
    for suite in arguments.suites:
        for name, settings in workloads(suite):
            if arguments.only not in name:
                continue
            print(f"\n{name}", flush=True)
            module, function = settings.pop("job").split(".")
            target, peers = settings.pop("target", None), settings.pop("peers", None)
            peers = peers if arguments.peers is None else arguments.peers
            torch.manual_seed(0)
            job = getattr(importlib.import_module(f"benchmarks.{module}"), function)
            try:
                outcome = race(job(device=arguments.device, **settings), peers, arguments.rounds)
            except FileNotFoundError as error:
                print(f"  skipped: {error}")
                continue
            ratios.append(outcome.ratio)
            verdict = (
                ""
                if target is None
                else f"{target:.3g}x {'met' if outcome.ratio >= target else 'MISSED'}"
            )
            summary.append(
                f"| {name} | {outcome.seconds * 1e3:.4g} | {outcome.peer} | "
                f"{outcome.ratio:.3g}x | {verdict} | {outcome.accuracy} |"
            )
    print("\n| workload | ms | against | ratio | target | accuracy |\n|---|---|---|---|---|---|")
    print("\n".join(summary))
    if known := [math.log(ratio) for ratio in ratios if math.isfinite(ratio)]:
        print(f"\ngeometric mean ratio: {math.exp(sum(known) / len(known)):.3g}x")


main()
