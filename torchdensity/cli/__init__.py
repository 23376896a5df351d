"""The ``torchdensity`` command. Only a running command imports torch, so that help is quick."""

import signal
import sys
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("click") and find_spec("pyarrow")):
        sys.exit("The torchdensity command needs the cli extra: pip install '.[cli]' in a clone")
    from torchdensity.cli.commands import commands

    # By default these end the process on the spot, which would leave the output's draft behind.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    commands(prog_name="torchdensity")
