"""What everything else stands on: inputs, threads, compiled code and upstream interfaces."""
