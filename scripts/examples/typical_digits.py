"""Rank handwritten digits from most to least typical with a kernel density."""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import torchdensity as td

SHOWN = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/typical_digits.png"))
    out = parser.parse_args().out

    digits = load_digits()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels = torch.tensor(digits.data, dtype=torch.float32, device=device)
    kde = td.KernelDensity(bandwidth=2.5).fit(pixels)
    print(
        f"Fitted {len(pixels):,} digits of {pixels.shape[1]} pixels (the first run compiles once)."
    )

    scores = kde.loo_log_prob().cpu()
    order = scores.argsort(descending=True).tolist()
    rows = {"most typical": order[:SHOWN], "least typical": order[: -SHOWN - 1 : -1]}
    for title, chosen in rows.items():
        print(f"\n{title}:\n   row  digit  log density")
        for row in chosen[:5]:
            print(f"{row:6}  {digits.target[row]:5}  {scores[row]:11.1f}")

    batch = kde.sample(100_000)
    kde.score(batch[:10_000])
    with td.record_passes() as passes:
        start = time.perf_counter()
        kde.score(batch)
        seconds = time.perf_counter() - start
    print(
        f"\nScored {len(batch):,} queries in {seconds:.3f} s on the {passes[0].backend} back end: "
        f"{len(batch) * len(pixels) / seconds:.2g} pairs/s"
    )

    figure = Figure(figsize=(SHOWN, 2.8), layout="constrained")
    for panel, (title, chosen) in zip(figure.subfigures(2), rows.items(), strict=True):
        panel.suptitle(f"{title} (leave-one-out log density)")
        for axes, row in zip(panel.subplots(1, SHOWN), chosen, strict=True):
            axes.imshow(digits.images[row], cmap="gray_r")
            axes.set(xticks=[], yticks=[], xlabel=f"{scores[row]:.0f}")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=100)
    print(f"Saved {out}")


if __name__ == "__main__":
    main()
