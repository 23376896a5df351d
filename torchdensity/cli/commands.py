"""The commands and their help. Each imports its work when it runs."""

import os
from pathlib import Path
from typing import Any

import click

from torchdensity.cli import options
from torchdensity.cli.messages import plain_reports


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        out = ctx.params["out"]
        for name in ("table", "model", "config"):
            given = ctx.params.get(name)
            if given is not None and os.path.exists(out) and given.samefile(out):
                raise click.UsageError(f"--out {out} is also an input; choose another name", ctx)
        if self.name != "score" and "LOCAL_RANK" in os.environ and os.getenv("WORLD_SIZE") != "1":
            raise click.ClickException(f"only score runs under torchrun; run {self.name} directly")
        del ctx.params["config"]
        with plain_reports():
            return super().invoke(ctx)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="torchdensity")
def commands() -> None:
    """Fit densities, classifiers and clusterings to tables, and score other tables with them.

    Tables are CSV, TSV, Parquet or .npy files.
    """


_features = options.names_option("--columns", "The features.  [default: the numeric columns]")
_weight = click.option("--weight", metavar="COLUMN", help="A column of row weights.")


@commands.command(cls=_Command)
@click.argument("table", type=options.INPUT)
@click.option("--out", type=options.OUTPUT, required=True, help="The model file to write.")
@click.option(
    "--estimator",
    type=click.Choice(list(options.ESTIMATORS), case_sensitive=False),
    help="What to fit.  [default: kde, or kde-classifier with --label]",
)
@_features
@click.option("--label", metavar="COLUMN", help="The column of classes, for a classifier.")
@_weight
@options.argument_options(*options.ARGUMENT_HELP)
@options.device_option
@options.table_options
@options.config_option
def fit(**given: Any) -> None:
    """Fit an estimator to TABLE and save it.

    Rows with a missing value are left out.
    """
    from torchdensity.cli import fitting

    fitting.fit(**given)


@commands.command(cls=_Command)
@click.argument("model", type=options.INPUT)
@click.argument("table", type=options.INPUT)
@options.result_options
@click.option("--p-value", is_flag=True, help="Add each row's outlier p-value.")
@options.names_option("--columns", "The features, in the model's order.  [default: by name]")
@click.option("--batch-rows", type=click.IntRange(min=1), help="Rows to score at a time.")
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=600,
    show_default=True,
    help="Under torchrun, seconds to wait for a silent process.",
)
@options.device_option
@options.table_options
@options.config_option
def score(**given: Any) -> None:
    """Score each row of TABLE with MODEL, in order.

    A row with a missing value gets an empty score. Under torchrun, the processes share the rows.
    """
    from torchdensity.cli import scoring

    scoring.score(**given)


@commands.command(cls=_Command)
@click.argument("table", type=options.INPUT)
@options.result_options
@_features
@_weight
@options.argument_options(
    "bandwidth",
    "kernel",
    "period",
    "assign",
    "bin_seeding",
    "min_bin_freq",
    "cluster_all",
    "max_iter",
)
@options.device_option
@options.table_options
@options.config_option
def cluster(**given: Any) -> None:
    """Label each row of TABLE with its mean-shift cluster.

    To keep the model, use fit --estimator mean-shift.
    """
    from torchdensity.cli import fitting

    fitting.cluster(**given)


@commands.command(cls=_Command)
@click.argument("model", type=options.INPUT)
@click.option("--out", type=options.OUTPUT, required=True, help="A .png, .svg or .pdf file.")
@click.option("--title", help="Text above the picture.")
@click.option("--dpi", type=click.IntRange(10, 1200), default=150, show_default=True)
@options.device_option
@options.config_option
def plot(model: Path, out: Path, title: str | None, dpi: int, device: str | None) -> None:
    """Draw a MODEL of one or two features."""
    from torchdensity.cli import drawing

    drawing.draw(model, out, title, dpi, device)
