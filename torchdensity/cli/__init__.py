"""The ``torchdensity`` command. Only a running command imports torch, so that help is quick."""

import atexit
import os
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec


def _leave(statuses: list[int]) -> None:
    """Arrow's threads may still hold Python objects, and abort a process that is being torn down."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(statuses[-1])


def main() -> None:
    if not (find_spec("click") and find_spec("pyarrow")):
        sys.exit("The torchdensity command needs the cli extra: pip install '.[cli]' in a clone")
    from torchdensity.cli.commands import commands

    # By default these end the process on the spot, which would leave the output's draft behind.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    statuses = [1]
    # Registered before torch is imported, so that it runs after the libraries' own handlers.
    atexit.register(_leave, statuses)
    try:
        commands(prog_name="torchdensity")
    except SystemExit as ending:
        statuses.append(ending.code if isinstance(ending.code, int) else bool(ending.code))
        raise
