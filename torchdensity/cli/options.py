"""Options that commands share, the values they take, and reading them from a TOML file."""

import csv
import difflib
import json
import re
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

from torchdensity.cli.messages import listed

Decorator = Callable[[Any], Any]

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
TABLE = click.Path(exists=True, path_type=Path)
PART_NAME = re.compile(r"\.(parquet|pq|npy|(csv|tsv)(\.(gz|bz2|zst))?)$", re.IGNORECASE)
OUTPUT = click.Path(dir_okay=False, path_type=Path)
MAX_CONFIG_BYTES = 2**20

ESTIMATORS = {
    "kde": "KernelDensity",
    "spherical": "SphericalKernelDensity",
    "histogram": "HistogramDensity",
    "knn-density": "KNeighborsDensity",
    "knn-classifier": "KNeighborsClassifier",
    "kde-classifier": "KernelDensityClassifier",
    "mean-shift": "MeanShift",
    "outliers": "OutlierDetector",
    "regressor": "KernelRegressor",
    "conditional": "ConditionalKernelDensity",
}

# Only help text: the constructors decide what each estimator accepts, and --set reaches the rest.
ARGUMENT_HELP = {
    "bandwidth": "A number, one per column, a matrix, or a rule: auto, scott, loo, ...",
    "kernel": "gaussian, epanechnikov, ...",
    "bandwidth_type": "scalar, diagonal, full or local.",
    "adaptive": "true gives each point its own scale.",
    "warp": "true reshapes each skewed column before smoothing.",
    "bounds": "Space per column, as [[0,null],[0,1]].",
    "period": "Period per column, as none,360.",
    "degrees": "Places: true reads the columns as latitude, longitude.",
    "spherical": "Mean shift: true reads the rows as directions, such as unit embeddings.",
    "rtol": "Allowed error in log density.",
    "random_state": "Seed.",
    "bins": "Histogram: a count, one per column, edges, or a rule.",
    "range": "Histogram: limits per column, as [[0,1],[0,5]].",
    "n_neighbors": "Neighbours: how many.",
    "metric": "Neighbours: euclidean, cosine, manhattan, chebyshev or minkowski.",
    "p": "Neighbours: the power in the minkowski metric.",
    "weights": "Neighbour votes: uniform or distance.",
    "priors": "Classifiers: a probability per class, in sorted order.",
    "alpha": "Outliers: the share of typical rows that may be flagged.",
    "degree": "Regressor: 0 is local constant, 1 local linear.",
    "assign": "Mean shift: basin or nearest.",
    "bin_seeding": "Mean shift: true starts from a grid of seeds.",
    "min_bin_freq": "Mean shift: points that a seed's bin must hold.",
    "min_cluster_size": "Mean shift: the fewest rows that make a cluster.",
    "cluster_all": "Mean shift: false labels points far from every mode -1.",
    "max_iter": "Mean shift: most steps.",
}


class Role(NamedTuple):
    """A column that is passed to ``fit`` beside the features."""

    argument: str
    holds_labels: bool
    help: str


ROLES = {
    "label": Role("y", True, "The column of classes, for a classifier."),
    "target": Role("y", False, "The columns to predict, for a regressor or a conditional density."),
    "weight": Role("sample_weight", False, "A column of row weights."),
    "counts": Role("counts", False, "A column that says how many times each row was seen."),
    "groups": Role("groups", True, "A column whose equal values mark rows that belong together."),
}


class Names(NamedTuple):
    """The columns that the options name."""

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    categorical: Sequence[str] = ()
    keep: Sequence[str] = ()
    target: Sequence[str] = ()
    label: Sequence[str] = ()
    weight: Sequence[str] = ()
    counts: Sequence[str] = ()
    groups: Sequence[str] = ()

    def of(self, option: str) -> Sequence[str]:
        return getattr(self, option)

    def every(self) -> list[str]:
        return [name for names in self for name in names]


def read_value(value: Any) -> Any:
    """A constructor's argument, from a flag's text or from TOML, which has no null."""
    if isinstance(value, list):
        return [read_value(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text == "none":
        return None
    for parse in (json.loads, float):
        with suppress(ValueError):
            return parse(text)
    if text.startswith(("[", "{", "(")):
        raise click.BadParameter(f"{value!r} is not JSON; write a list as [[0,null],[0,1]]")
    return [read_value(item) for item in text.split(",")] if "," in text else text


def _read_names(context: click.Context, option: click.Parameter, value: Any) -> list[str]:
    if value is None:
        return []
    names = next(csv.reader([value], skipinitialspace=True)) if isinstance(value, str) else value
    if not isinstance(names, list) or not all(str(name).strip() for name in names):
        raise click.BadParameter("expected column names, separated by commas")
    return [str(name) for name in names]


def read_shares(context: click.Context, option: click.Parameter, value: Any) -> list[float]:
    shares = [] if value is None else read_value(value)
    shares = shares if isinstance(shares, list) else [shares]
    if not all(isinstance(share, float) and 0 < share < 1 for share in shares):
        raise click.BadParameter("expected numbers between 0 and 1, separated by commas")
    return list(dict.fromkeys(shares))


def _read_settings(context: click.Context, option: click.Parameter, pairs: Any) -> dict[str, Any]:
    # The file's settings come first, so that a flag replaces only the one it names.
    settings = {}
    for pair in (*context.meta.get("settings", ()), *pairs):
        name, equals, value = str(pair).partition("=")
        if not equals:
            raise click.BadParameter(f"expected NAME=VALUE, got {pair!r}")
        settings[name.strip().replace("-", "_")] = read_value(value)
    return settings


def _read_config(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise click.BadParameter(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path} is not TOML in UTF-8: {error}") from None
    known = {p.opts[0].removeprefix("--"): p for p in context.command.params if p is not option}
    defaults: dict[str, Any] = {}
    for key, value in config.items():
        parameter = known.get(key.lower().replace("_", "-"))
        if parameter is None:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {listed(known)}"
            raise click.BadParameter(f"{path} has the unknown key {key!r}; {hint}")
        if parameter.name in defaults:
            raise click.BadParameter(f"{path} sets {key!r} twice")
        if parameter.multiple:
            context.meta["settings"] = value if isinstance(value, list) else [value]
        elif parameter.nargs == -1:
            defaults[str(parameter.name)] = list(
                map(str, value if type(value) is list else [value])
            )
        elif parameter.type is click.UNPROCESSED:
            defaults[str(parameter.name)] = value
        elif isinstance(value, list | dict):
            raise click.BadParameter(f"{key!r} in {path} takes a single value, got {value!r}")
        else:
            # As text, it is checked as a flag would be: 2.5 is refused, not cut to 2.
            defaults[str(parameter.name)] = str(value)
    context.default_map = defaults
    return path


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def names_option(flag: str, help: str) -> Decorator:
    return click.option(
        flag, type=click.UNPROCESSED, metavar="A,B,...", callback=_read_names, help=help
    )


def _role_option(role: str) -> Decorator:
    if role == "target":
        return names_option("--target", ROLES[role].help)
    return click.option(
        f"--{role}",
        metavar="COLUMN",
        callback=lambda context, option, name: [name] if name else [],
        help=ROLES[role].help,
    )


def role_options(*roles: str) -> Decorator:
    return together(*map(_role_option, roles))


def argument_options(*names: str) -> Decorator:
    options = [
        click.option(
            "--" + name.replace("_", "-"),
            type=click.UNPROCESSED,
            metavar="VALUE",
            help=ARGUMENT_HELP[name],
        )
        for name in names
    ]
    others = click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_read_settings,
        help="Any other argument of the estimator's constructor; may be repeated.",
    )
    return together(*options, others)


config_option = click.option(
    "--config",
    type=INPUT,
    is_eager=True,
    callback=_read_config,
    help="A TOML file of these options. Flags win over it.",
)

device_option = click.option(
    "--device", help="cpu, cuda, cuda:1, ...  [default: cuda if there is one]"
)

table_argument = click.argument("table", type=TABLE, nargs=-1, required=True)

table_options = together(
    names_option("--exclude", "Columns that are not features."),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "float64"], case_sensitive=False),
        help="Precision to read in.  [default: float32 if the file holds that, else float64]",
    ),
    click.option("--separator", help="Text files: a character, or tab.  [default: detected]"),
    click.option(
        "--decimal",
        type=click.Choice(["point", "comma"], case_sensitive=False),
        help="Text files: the decimal mark.  [default: detected]",
    ),
    click.option(
        "--skip-rows",
        type=click.IntRange(min=0),
        help="Text files: lines above the table.  [default: detected]",
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Text files: whether the first row names the columns.  [default: detected]",
    ),
    click.option("--encoding", default="utf-8", show_default=True, help="Text files: encoding."),
    click.option(
        "--drop-empty-rows", is_flag=True, help="Text files: skip rows whose cells are all empty."
    ),
    click.option(
        "--trust-quotes",
        is_flag=True,
        help="Text files: read a quoted cell whole even if its lines look like rows.",
    ),
    click.option("--missing", help="One more cell value that means missing, such as -999."),
)

result_options = together(
    click.option("--out", type=OUTPUT, required=True, help="A .csv, .tsv, .parquet or .npy file."),
    names_option("--keep", "Input columns to copy to the output."),
)
