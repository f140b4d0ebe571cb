"""Measures the SmolLM2 models as judges, on LLMBar Natural and a seeded sample of RM-Bench, and prints a table.

    python -m bench.demo LLMBAR_FILE RM_BENCH_FOLDER FOLDER [SIZE...]

A second run keeps the results that the first one left in FOLDER.
"""

import json
import random
import sys
from pathlib import Path

from bench.synthetic import run, write

EXAMPLES = Path(__file__).parents[1] / "docs/examples"
RECIPES = {"judge": "judge.toml", "compare": "compare.toml", "judge with side branches": "branches.toml"}
SIZES = ("135M", "360M", "1.7B")
RECORDS = 4  # of each of RM-Bench's files


def sample_rm_bench(source, path):
    records = [
        record | {"domain": file.name.removesuffix("_filtered.json")}
        for file in sorted(source.glob("*_filtered.json"))
        for record in random.Random(0).sample(json.loads(file.read_bytes()), RECORDS)
    ]
    return write(path, records)


def with_model(recipe, size, folder):
    lines = [line for line in recipe.read_text().splitlines() if not line.startswith("model =")]
    path = folder / f"{recipe.stem}-{size}.toml"
    path.write_text("\n".join([f'model = "HuggingFaceTB/SmolLM2-{size}-Instruct"', 'dtype = "bfloat16"', *lines]))
    return path


def measure(recipe, data, folder):
    """Only a comparison is scored by `eval`, which would also pay for each side branch's contribution."""
    scored, summary = (folder / f"{recipe.stem}-{data.stem}{suffix}" for suffix in (".jsonl", ".json"))
    if not summary.exists() and "compare" in recipe.name:
        run("eval", data, "--model", recipe, "--output", scored, "--json", summary, "--force")
    elif not summary.exists():
        run("score", data, "--model", recipe, "--output", scored, "--resume")
        run("eval", scored, "--scored", "--json", summary, "--force")
    figures = json.loads(summary.read_text())
    key = "total_avg_acc" if "total_avg_acc" in figures else "accuracy"
    return "{:.0%} [{:.0%}, {:.0%}]".format(figures[key], *figures["intervals"][key]).replace("%", "")


def main(llmbar, rm_bench, folder, *sizes):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    files = Path(llmbar), sample_rm_bench(Path(rm_bench), folder / "sample.jsonl")
    for size in sizes or SIZES:
        recipes = {name: with_model(EXAMPLES / file, size, folder) for name, file in RECIPES.items()}
        for name, recipe in (recipes | ({"DPO pair": EXAMPLES / "demo.toml"} if size == "135M" else {})).items():
            print(f"| {size} | {name} |", *(f"{measure(recipe, file, folder)} |" for file in files), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
