from importlib.util import find_spec
from pathlib import Path

import pytest

from testing import tiny


@pytest.fixture(scope="session")
def qwen_like(tmp_path_factory):
    """A tiny model with Qwen3's template, which writes tools and reasoning, and ends a turn with a newline after EOS.

    It also prints the variables `tone` and `instruction`, if they are given.
    """
    template = (Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer = tiny.make_tokenizer("{{ tone }}{{ instruction }}" + template)
    return tiny.save(tmp_path_factory.mktemp("qwen-like"), tiny.make_model(), tokenizer)
