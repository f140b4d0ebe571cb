"""Where compiled kernels, and the record of their checks, are kept. It is safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sidebranch")
