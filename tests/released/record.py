"""Writes `v1` with the release, commit 71c64dd. The records are a promise, so later code must never write them anew.

To add a case, copy this folder into a checkout of the release, and that checkout's `tests/tiny.py` into its `testing`.
Then run `tools/run python -m tests.released.record` there, and bring back only what is new.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import sidebranch
from testing import tiny
from tests.released import cases, programs
from tests.released.records import ROOT, V1, add_derived, differences, hub_environment, loosened, rehash

# This is a digest of the release's `rewards` package, which no later code has.
RELEASE = "d80bdae828eb2955cad60adbed5e781bbec9500baeaf455af8eabfe2a86ee903"
# The values under these keys are free to change.
FREE = {"computed_tokens", "seconds", "sidebranch_error", "notes"}
SIZES = {
    "vocab_size": 340,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NOISE = 1e-5  # about a hundred roundings of float32


def main():
    sources = sorted(Path(sidebranch.__file__).parent.glob("rewards/*.py"))
    if hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest() != RELEASE:
        sys.exit("Only the release may write its records.")
    if len(sys.argv) == 1:  # the hub's client reads its environment at import
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder).resolve()
            command = [sys.executable, "-m", "tests.released.record", root]
            sys.exit(subprocess.run(command, env=hub_environment(root)).returncode)
    with chdir(root := Path(sys.argv[1])):
        make_files(root)
        records = {
            "scores": {name: {"case": case, "gave": programs.scored(**case)} for name, case in cases.SCORES.items()},
            "jobs": {name: record_job(name, job, root) for name, job in cases.JOBS.items()},
            "comparison": programs.invoke("bench --compare results/bench.json results/bench-alone.json").stdout,
        }
        store(root, records)
        refuse_near_ties(root)


def run(line):
    result = programs.invoke(line)
    assert result.exit_code == 0, f"{line}: {result.stderr}"
    return result


def make_files(root):
    for folder in ("inputs", "recipes", "trained", "results", "jobs", "out"):
        (root / folder).mkdir()
    texts = {f"recipes/{name}.toml": text for name, text in cases.RECIPES.items()} | cases.TEXT_FILES
    texts |= {name: "".join(json.dumps(one) + "\n" for one in records) for name, records in cases.INPUTS.items()}
    for name, text in texts.items():
        (root / name).write_text(text, encoding="utf-8")
    make_models(root / "models")
    add_derived(root)
    for name, line in cases.TRAINING.items():
        run(f"{line} --output trained/{name}")
    for line in cases.STORING:
        run(line)


def make_models(folder):
    sizes = SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": True, "max_position_embeddings": 2048}
    sizes |= {"eos_token_id": [3, *range(100, 115)]}
    labels = {"num_labels": 3, "id2label": dict(enumerate(["helpful", "correct", "verbose"]))}
    tiny.save(folder / "scalar", tiny.make_model(seed=1, **sizes))
    tiny.save(folder / "labels", tiny.make_model("qwen3", seed=2, head_dim=8, **sizes | labels))
    tiny.save(folder / "lm", tiny.make_model(head=False, seed=3, **sizes | {"tie_word_embeddings": False}))
    tiny.save(folder / "other-lm", tiny.make_model(head=False, seed=4, **sizes))
    tiny.save_adapter(folder / "adapter", folder / "lm", r=2, scale=3)
    (folder / "adapter/README.md").unlink()
    config = folder / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": None}, indent=2))
    pooling = {"pooling_mode_mean_tokens": True, "word_embedding_dimension": 16}
    tiny.save_embedder(folder / "embedder", pooling=pooling, general={"prompts": {"question": "question: "}}, **SIZES)


def record_job(name, job, root):
    """Runs a job to its end, and then cuts its output in the middle of the second line."""
    output, journal, digests = Path(f"jobs/{name}.jsonl"), Path(f"jobs/.{name}.jsonl.resume"), []
    sha256 = hashlib.sha256

    def noting(first=b""):
        digests.append((pieces := [first], digest := sha256(first)))
        return mock.Mock(update=lambda piece: (pieces.append(piece), digest.update(piece)), hexdigest=digest.hexdigest)

    with mock.patch("sidebranch.rewards.fingerprint.hashlib", mock.Mock(sha256=noting)):
        run(f"{job['line']} --output {output}")
    gave, lines = loosened(programs.parsed(output), FREE), output.read_bytes().splitlines(keepends=True)
    output.write_bytes(lines[0] + lines[1][:25])

    fingerprint = json.loads(journal.read_text())["reward"]
    hashed = describe(fingerprint, {digest.hexdigest(): pieces for pieces, digest in digests}, root)
    assert rehash(hashed, root) == fingerprint
    text = json.dumps(hashed)
    if ROOT not in text and "trained/adapter/" not in text:
        return job | {"gave": gave}
    journal.write_text(journal.read_text().replace(fingerprint, "<fingerprint>"))
    return job | {"hashed": hashed, "gave": gave}


def describe(fingerprint, pieces, root):
    """Says what went into a fingerprint, without the folder's path."""
    stored = [file for folder in ("trained", "recipes", "models") for file in sorted(Path(folder).rglob("*"))]
    files = {file.read_bytes(): str(file) for file in stored if file.is_file()}
    first, *rest = pieces[fingerprint]
    text, parts = first.decode().replace(str(root), ROOT), []
    for index, part in enumerate(re.findall("[0-9a-f]{64}", text)):
        text = text.replace(part, f"<part {index}>")
        parts.append(describe(part, pieces, root))
    then = [{"file": files[one]} if one in files else {"text": one.decode().replace(str(root), ROOT)} for one in rest]
    return {"text": text, "parts": parts, "then": then}


def store(root, records):
    shutil.rmtree(V1, ignore_errors=True)
    shutil.copytree(root, V1 / "files", ignore=lambda at, _: ["hub", "large", "out"] if Path(at) == root else [])
    for file in V1.glob("files/trained/*/adapter_config.json"):
        file.write_bytes(file.read_bytes().replace(bytes(root), ROOT.encode()))
    for name, record in records.items():
        (V1 / f"{name}.json").write_text(compact(record) + "\n", encoding="utf-8")
    for file in filter(Path.is_file, V1.rglob("*")):
        assert bytes(root) not in file.read_bytes(), f"{file} holds this machine's path"
        assert file.suffix not in (".bin", ".pt", ".pkl"), f"{file} is a pickle"


def compact(value, indent=""):
    """Gives JSON in which short values and lists of numbers take one line."""
    line, inner = json.dumps(value), indent + " "
    if len(line) > 100 and isinstance(value, dict):
        items = (f"{inner}{json.dumps(key)}: {compact(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if len(line) > 100 and isinstance(value, list) and isinstance(value[0], dict | list):
        return "[\n" + ",\n".join(inner + compact(item, inner) for item in value) + f"\n{indent}]"
    return line


def refuse_near_ties(root):
    """No text, ranking or weakest branch may change when every weight moves, either way, by far more than rounding."""

    def choices():
        jobs = [programs.json_lines(run(f"{job['line']} --explain").stdout) for job in cases.JOBS.values()]
        scores = [programs.scored(**case) for case in cases.SCORES.values()]
        pairs = programs.json_lines(run("score inputs/pairs.jsonl --model trained/structural --explain").stdout)
        critiques = programs.json_lines(run("score inputs/pairs.jsonl --model recipes/critique.toml --explain").stdout)
        return json.loads(json.dumps([jobs, scores, pairs, critiques]), parse_float=lambda _: None)

    expected = loosened(choices(), FREE)
    weights = {file: {key: one.clone() for key, one in load_file(file).items()} for file in root.rglob("*.safetensors")}
    for seed, sign in ((0, 1), (0, -1)):
        for file, tensors in weights.items():
            moved = {}
            for name, tensor in tensors.items():
                noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
                moved[name] = tensor * (1 + sign * NOISE * noise)
            file.unlink()
            save_file(moved, file, {"format": "pt"})
        changed = list(differences(expected, choices()))
        assert not changed, f"a case has a near tie; choose other seeds: {changed[:5]}"


if __name__ == "__main__":
    main()
