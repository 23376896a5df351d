"""What the command says, all of it on stderr."""

import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

_MOST_LISTED = 30


def note(text: str) -> None:
    from tqdm import tqdm

    tqdm.write(text, file=sys.stderr)


def folded(name: str) -> str:
    """The same for spellings that differ only in case, padding or encoding."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def quoted(text: str) -> str:
    """A file's text, made short and safe for a terminal."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(quoted, names[:_MOST_LISTED])) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def plain_reports() -> Iterator[None]:
    """Warnings and users' mistakes as one line each, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        try:
            yield
        except (OSError, TypeError, ValueError) as error:
            raise click.ClickException(str(error)) from error
        except (MemoryError, RuntimeError) as error:
            text = str(error).lower()
            if isinstance(error, RuntimeError) and not (
                "out of memory" in text or "allocate memory" in text
            ):
                raise
            raise click.ClickException(
                "out of memory; use fewer rows, --dtype float32, a smaller --batch-rows "
                "or another --device"
            ) from error
