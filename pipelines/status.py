"""Exit statuses."""

DONE = 0
FAILED = 1
BAD_INPUT = 2
MISSED = 3
BUSY = 75  # EX_TEMPFAIL of sysexits.h: the same command may work later.
INTERRUPTED = 130
TERMINATED = 143
