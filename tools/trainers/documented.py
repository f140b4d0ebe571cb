"""Reads the docs' own settings and code, so that the checks run what a user would copy."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def documented(language: str, holding: str, url: str = "", page: str = "grpo.md") -> str:
    """Returns the one code block of the page that is in that language and holds that text."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    [block] = [block for block in blocks if holding in block]
    return str(block.replace("http://HOST:8000", url))
