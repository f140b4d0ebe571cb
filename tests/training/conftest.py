import json
import random

import pytest
from typer.testing import CliRunner

from sidebranch.cli.app import app
from testing import tiny


@pytest.fixture
def records():
    """The chosen response ends in "yes" and the rejected one in "no". Either may be the longer."""
    generator = random.Random(0)
    return [
        {
            "prompt": tiny.text(generator, 12),
            "chosen": tiny.text(generator, generator.randint(1, 5)) + " yes",
            "rejected": tiny.text(generator, generator.randint(1, 5)) + " no",
            "chosen_feedback": "blue river",
            "rejected_feedback": "no stone",
        }
        for _ in range(40)
    ]


@pytest.fixture
def lm(checkpoint):
    return checkpoint(head=False, num_hidden_layers=2)


@pytest.fixture
def train(tmp_path, records, lm):
    """Runs `train` on `records`, which a test may change first. The result also has the report and the folder."""

    def run(kind, *flags, model=lm, output="out", status=0):
        file = tmp_path / "pairs.jsonl"
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
        usual = ["--model", model, "--output", tmp_path / output, "--dtype", "float32", "--device", "cpu"]
        short = ["--max-new-tokens", 8] * (kind != "scalar")
        result = CliRunner().invoke(
            app, list(map(str, ["train", kind, file, *usual, *short, *flags])), catch_exceptions=False
        )
        assert result.exit_code == status, result.stderr
        result.folder, result.report = tmp_path / output, None if status else json.loads(result.stdout)
        return result

    return run


@pytest.fixture
def texts(records):
    """Returns the prompts and responses of the first three records."""
    prompts = [record["prompt"] for record in records[:3] for _ in range(2)]
    return prompts, [record[side] for record in records[:3] for side in ("chosen", "rejected")]
