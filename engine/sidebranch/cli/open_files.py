"""The process's limit on open files, which a server and a load test both outgrow."""

import resource
from contextlib import suppress

_OPEN_FILES = 1 << 16


def allow_more_connections() -> None:
    """Raises the limit on open files. Each pending request holds a socket, so a trainer soon needs over 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # The system may allow less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
