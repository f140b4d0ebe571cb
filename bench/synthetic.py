"""Two synthetic tasks, each trained and evaluated through the commands. Their labels are right by construction.

    python -m bench.synthetic knowledge FOLDER
    python -m bench.synthetic errors FOLDER

Each fails if the reward under test is not well ahead of a plain head. A second run keeps the rewards that the first one
finished, and resumes the rest.
"""

import json
import random
import subprocess
import sys
from itertools import product
from pathlib import Path

from bench.models import MODEL

TOWNS = ["Paris", "Rome", "Berlin", "Madrid", "London", "Tokyo", "Cairo", "Sydney", "Boston", "Dublin"]
JOBS = ["baker", "doctor", "farmer", "pilot", "teacher", "lawyer", "nurse", "painter", "sailor", "judge"]
SYLLABLES = ["ba", "do", "ki", "lu", "me", "no", "ra", "si", "tu", "ve"]
LEAST_GAIN = 0.15  # in accuracy, over a plain head
LEAST_BLAMED = 0.8  # of the wrong responses, whose weakest branch must be one that reads the knowledge
TUNING = ["--held-out", 0, "--batch-size", 4, "--learning-rate", 3e-4]
BRANCHES = f"""
kind = "structural"
model = "{MODEL}"
knowledge = "facts.jsonl"
max_new_tokens = 8
branch.semantic.instruction = "Which topic?"
branch.entity.instruction = "Which town?"
branch.factcheck.instruction = "Which job?"
branch.style.instruction = "Which tone?"
branch.quality.instruction = "Any padding?"
"""
CRITIQUE = f'kind = "critique"\nmodel = "{MODEL}"\ninstruction = "Check:"\nmax_new_tokens = 24\n'


def run(*arguments):
    subprocess.run([sys.executable, "-m", "sidebranch", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def train(kind, file, model, output, *flags):
    if not output.exists():
        run("train", kind, file, "--model", model, "--output", output, *TUNING, *flags)
    return output


def evaluate(test, reward, against=None):
    """Prints the summary of `eval`, and fails if the reward does not gain enough over `against`."""
    scored, summary = reward.with_suffix(".jsonl"), reward.with_suffix(".json")
    if not summary.exists():
        comparison = ["--against", against.with_suffix(".jsonl")] if against else []
        run("eval", test, "--model", reward, "--output", scored, "--json", summary, "--force", *comparison)
    print(reward.name, summary.read_text(), flush=True)
    if against and not (gain := json.loads(summary.read_text())["against"]["difference"]["accuracy"]) >= LEAST_GAIN:
        sys.exit(f"{reward.name} gains {gain:.0%} over {against.name}, and the target is {LEAST_GAIN:.0%}")


def knowledge(folder, generator):
    """Asks for invented people's towns and jobs, which only the knowledge file tells. No test person is trained on."""
    names = ["".join(name).capitalize() for name in generator.sample(list(product(SYLLABLES, repeat=3)), 340)]
    facts, pairs = [], []
    for number, name in enumerate(names):
        (town, other_town), (job, other_job) = generator.sample(TOWNS, 2), generator.sample(JOBS, 2)
        facts.append({"title": name, "text": f"{name} is a {job} from {town}."})
        asked = (f"Where does {name} live?", town, other_town), (f"What does {name} do?", job, other_job)
        prompt, chosen, rejected = asked[number % 2]
        texts = {"semantic": "a person", "entity": town, "factcheck": job, "style": "plain", "quality": "none"}
        given = {f"{side}_{branch}": text for side in ("chosen", "rejected") for branch, text in texts.items()}
        pairs.append({"prompt": prompt, "chosen": f"{name}: {chosen}", "rejected": f"{name}: {rejected}", **given})
    write(folder / "facts.jsonl", facts)
    (recipe := folder / "recipe.toml").write_text(BRANCHES)
    few, many = write(folder / "few.jsonl", pairs[:48]), write(folder / "train.jsonl", pairs[:240])
    test = write(folder / "test.jsonl", pairs[240:])

    branches = train("branches", few, recipe, folder / "branches", "--learning-rate", 1e-3)
    structural, scalar = train("structural", many, branches, folder / "structural"), folder / "scalar"
    evaluate(test, train("scalar", many, MODEL, scalar))
    evaluate(test, structural, against=scalar)
    summary = json.loads(structural.with_suffix(".json").read_text())
    blamed = sum(summary["weakest"][name]["rejected"] for name in ("entity", "factcheck")) / summary["records"]
    print(f"weakest names a knowledge branch for {blamed:.0%} of the wrong responses")
    if blamed < LEAST_BLAMED:
        sys.exit(f"the target is {LEAST_BLAMED:.0%}")


def errors(folder, generator):
    """Asks for two-digit sums. A rejected response is out by 1, 2 or 10, and a teacher's critique redoes the sum."""
    pairs = []
    for a, b in generator.sample(list(product(range(11, 50), repeat=2)), 350):
        wrong = a + b + generator.choice([-10, -2, -1, 1, 2, 10])
        pairs.append(
            {
                "prompt": f"What is {a} + {b}?",
                **{"chosen": f"{a + b}", "chosen_feedback": f"{a} + {b} = {a + b}, so {a + b} is right."},
                **{"rejected": f"{wrong}", "rejected_feedback": f"{a} + {b} = {a + b}, so {wrong} is wrong."},
            }
        )
    (recipe := folder / "recipe.toml").write_text(CRITIQUE)
    file, test = write(folder / "train.jsonl", pairs[:200]), write(folder / "test.jsonl", pairs[200:])
    evaluate(test, classic := train("scalar", file, MODEL, folder / "classic"))
    evaluate(test, train("critique", file, recipe, folder / "off-policy", "--off-policy"), against=classic)
    evaluate(test, train("critique", file, recipe, folder / "on-policy"), against=classic)


if __name__ == "__main__":
    task, folder = {"knowledge": knowledge, "errors": errors}[sys.argv[1]], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    task(folder, random.Random(0))
