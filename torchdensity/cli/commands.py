"""The commands and their help. Each imports its work when it runs."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from torchdensity.cli import options
from torchdensity.cli.messages import plain_reports


def _check_output(out: Path, inputs: list[Path]) -> None:
    for given in inputs:
        if out.exists() and given.samefile(out):
            raise click.UsageError(f"--out {out} is also an input; choose another name")
        if options.PART_NAME.search(out.name) and given.resolve() in out.resolve().parents:
            raise click.UsageError(
                f"--out {out} would be read as a part of {given}; put it elsewhere"
            )


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> None:
        inputs = [*ctx.params.get("table", ()), *map(ctx.params.get, ("model", "image", "config"))]
        if ctx.params.get("out"):
            _check_output(ctx.params["out"], [path for path in inputs if path is not None])
        if self.name != "score" and "LOCAL_RANK" in os.environ and os.getenv("WORLD_SIZE") != "1":
            raise click.ClickException(f"only score runs under torchrun; run {self.name} directly")
        ctx.params.pop("config", None)
        with plain_reports():
            super().invoke(ctx)


def _taken(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given.pop(name) for name in names if name in given}


def _grouped(given: dict[str, Any]) -> dict[str, Any]:
    """A table command's options, with those that belong together made into one value."""
    from torchdensity.cli.table import Reading
    from torchdensity.cli.text_layout import TextOptions

    text = TextOptions(**_taken(given, TextOptions._fields))
    given["reading"] = Reading(given.pop("table"), given.pop("dtype"), given.pop("missing"), text)
    given["names"] = options.Names(**_taken(given, options.Names._fields))
    if "settings" in given:
        flags = _taken(given, options.ARGUMENT_HELP).items()
        arguments = {name: options.read_value(value) for name, value in flags if value is not None}
        given["arguments"] = arguments | given.pop("settings")
    return given


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="torchdensity")
def commands() -> None:
    """Fit densities, classifiers and clusterings to tables, and score other tables with them.

    A table is a CSV, TSV, Parquet or .npy file, several of them, or a folder of them.
    """


_POSITIVE = click.FloatRange(min=0, min_open=True)
_features = options.names_option("--columns", "The features.  [default: the numeric columns]")


@commands.command(cls=_Command)
@options.table_argument
@click.option("--out", type=options.OUTPUT, required=True, help="The model file to write.")
@click.option(
    "--estimator",
    type=click.Choice(list(options.ESTIMATORS), case_sensitive=False),
    help="What to fit.  [default: kde; kde-classifier with --label; regressor with --target]",
)
@_features
@options.names_option("--categorical", "Features whose values are categories, not amounts.")
@options.role_options(*options.ROLES)
@options.argument_options(*options.ARGUMENT_HELP)
@options.device_option
@options.table_options
@options.config_option
def fit(**given: Any) -> None:
    """Fit an estimator to TABLE and save it.

    Rows with a missing value are left out.
    """
    from torchdensity.cli import fitting

    fitting.fit(**_grouped(given))


@commands.command(cls=_Command)
@click.argument("model", type=options.INPUT)
@options.table_argument
@options.result_options
@click.option("--p-value", is_flag=True, help="Add each row's outlier p-value.")
@click.option("--explain", is_flag=True, help="Outlier detectors: add each row's oddest column.")
@click.option(
    "--quantiles",
    type=click.UNPROCESSED,
    metavar="P,Q,...",
    callback=options.read_shares,
    help="Conditional densities: add these quantiles of the target, such as 0.05,0.95.",
)
@options.names_option("--target", "Conditional densities: add the log density of these columns.")
@click.option(
    "--probabilities/--no-probabilities",
    default=True,
    help="Classifiers: whether to write a column for each class.  [default: yes]",
)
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
    from torchdensity.cli import answers, scoring

    request = answers.Request(**_taken(given, answers.Request._fields))
    scoring.score(request=request, **_grouped(given))


@commands.command(cls=_Command)
@options.table_argument
@options.result_options
@_features
@options.role_options("weight")
@options.argument_options(
    "bandwidth",
    "kernel",
    "period",
    "assign",
    "bin_seeding",
    "min_bin_freq",
    "min_cluster_size",
    "degrees",
    "spherical",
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

    fitting.cluster(**_grouped(given))


@commands.command(cls=_Command)
@click.argument("model", type=options.INPUT)
@click.option("--out", type=options.OUTPUT, required=True, help="A .png, .svg or .pdf file.")
@options.names_option("--columns", "A density's features to draw, as a corner plot.")
@click.option("--title", help="Text above the picture.")
@click.option("--dpi", type=click.IntRange(10, 1200), default=150, show_default=True)
@options.device_option
@options.config_option
def plot(**given: Any) -> None:
    """Draw a MODEL of one or two features, or the corner plot of a density of more."""
    from torchdensity.cli import drawing

    drawing.draw(**given)


@commands.command(cls=_Command)
@click.argument("image", type=options.INPUT)
@click.option(
    "--out",
    type=options.OUTPUT,
    help="A picture to paint, or a .npy file of labels.  [default: IMAGE-segments.png]",
)
@click.option(
    "--color-bandwidth",
    type=_POSITIVE,
    help="How much colours may differ within a region.  [default: 14, where white is 255]",
)
@click.option(
    "--position-bandwidth", type=_POSITIVE, default=9.0, show_default=True, help="In pixels."
)
@click.option(
    "--min-size",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="Regions of fewer pixels join a neighbour.",
)
@options.device_option
@options.config_option
def segment(**given: Any) -> None:
    """Split IMAGE into connected regions of like colour, by mean shift."""
    from torchdensity.cli import segmenting

    segmenting.segment_image(**given)


@commands.command("compile", cls=_Command)
@options.names_option("--kernel", "Only these kernels, such as gaussian.  [default: all]")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64"], case_sensitive=False),
    help="Only this float type.  [default: both]",
)
def compile_loops(kernel: list[str], dtype: str | None) -> None:
    """Compile the CPU loops now, so that no later call waits for them.

    Run it once after installing, or while building a container.
    """
    from torchdensity.cli import compiling

    compiling.compile_loops(kernel, dtype)


@commands.command(cls=_Command)
@options.device_option
def doctor(device: str | None) -> None:
    """Show the versions and back end in use, and test them against float64.

    On a GPU it compiles and runs every kind of kernel, which takes about a minute.
    """
    from torchdensity.cli.doctor import examine
    from torchdensity.cli.models import choose_device

    if not examine(choose_device(device)):
        raise click.ClickException("some checks failed; include the lines above in a bug report")
