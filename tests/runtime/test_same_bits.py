"""On the Numba kernels, a score has the same bits whatever its order, batch mates, steps, threads and cache."""

import random

import pytest
import torch

import sidebranch
from sidebranch.runtime import memory
from sidebranch_kernels import processor
from testing import process_models, tiny

pytestmark = [
    pytest.mark.skipif(not processor.suits(torch.device("cpu"), torch.float32), reason="they need the Numba kernels"),
    pytest.mark.filterwarnings("ignore:.*the judge"),
]
SAMPLED = {"max_new_tokens": 9, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3}
JUDGE = {"template": "{{ prompt }} {{ response }} {{ criterion }}", "criteria": {"a": "blue", "b": "seven"}}
WIDE = {"hidden_size": 150, "intermediate_size": 200}  # Its rows fill several vectors, and leave a tail.
FOR_AMX = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 32}  # It takes only multiples of 32.


@pytest.fixture
def recipes(checkpoint, tmp_path):
    def structural():
        model = checkpoint(tie_word_embeddings=True, **tiny.STOPS)
        adapter = tiny.save_adapter(tmp_path, model, target_modules=["v_proj", "up_proj", "down_proj"])
        branch = {"blue": {"instruction": "blue ?", "adapter": adapter}, "seven": {"instruction": "seven ?"}}
        keys = {"model": model, "generator": model, "trained": True, "branches": list(branch), "branch": branch}
        return {"kind": "structural", **keys, **SAMPLED}

    def critique(**sizes):
        model = checkpoint(tie_word_embeddings=True, **tiny.STOPS, **sizes)
        return {"kind": "critique", "model": model, "samples": 2, **SAMPLED}

    def embedder(family, pooling=None):
        return {"kind": "semantic", "model": tiny.save_embedder(tmp_path, family, pooling)}

    def many(part):
        """From eight numbers on, NumPy's order of adding them depends on the table's shape."""
        return {"kind": "sum", "part": {f"part{number}": part | {"weight": 1.3**number} for number in range(9)}}

    def classifier():
        return {
            "kind": "scalar",
            "model": tiny.save(tmp_path, tiny.make_encoder(head=True), tiny.make_pair_tokenizer()),
        }

    return {
        **{
            name: lambda name=name: {"kind": "scalar", "model": checkpoint(name, **WIDE)}
            for name in ("qwen3", "gemma2")
        },
        "AMX's widths": lambda: critique(**FOR_AMX),
        "dpo": lambda: {
            "kind": "implicit",
            "model": checkpoint(head=False),
            "reference": checkpoint(head=False, seed=1),
        },
        "judge": lambda: {"kind": "judge", "min_mass": 0, "model": checkpoint(head=False), **JUDGE},
        "process": lambda: {"kind": "process", "model": process_models.save_process_model(tmp_path, "trl")},
        "critique": critique,
        "structural": structural,
        "bert": lambda: embedder("bert"),
        "mpnet": lambda: embedder("mpnet"),
        "modernbert": lambda: embedder("modernbert"),
        "a decoder's embeddings": lambda: embedder("qwen3", {"pooling_mode": "lasttoken"}),
        "classifier": classifier,
        "sum": lambda: many(embedder("bert")),
    }


@pytest.fixture
def set_threads():
    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


def forking_rows(chance):
    """Returns (prompt, response) rows that leave one another at random places."""

    def words(most):
        return chance.choices([*tiny.WORDS[:19], "yes\n\nno"], k=chance.randint(1, most))

    rows = []
    for prompt in [" ".join(words(most)) for most in (3, 30, 45)]:
        response = words(30)
        for _ in range(4):
            response = response[: chance.randint(0, 20)] + words(20)
            rows.append((prompt, " ".join(response)))
    return rows


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "gemma2", "dpo", "judge", "process", "critique", "structural", "AMX's widths"),
        *("bert", "mpnet", "modernbert", "a decoder's embeddings", "classifier", "sum"),
    ],
)
def test_random_batchings_give_the_same_bits(name, dtype, recipes, set_threads, monkeypatch):
    chance, keys = random.Random(name), recipes[name]()
    rows = forking_rows(chance)

    def explain(reward, batch):
        prompts, responses = map(list, zip(*batch, strict=True))
        found = reward.explain(prompts, responses, columns={"explanation": prompts})
        return {
            row: (float(each.score).hex(), each.token_ids, each.parts) for row, each in zip(batch, found, strict=True)
        }

    reward = sidebranch.load(keys, device="cpu", dtype=dtype, overflow="truncate")
    expected = explain(reward, rows)
    assert len({score for score, *_ in expected.values()}) > len(rows) / 2
    for threads, step, size, is_cold in [(1, 1024, 1, True), (2, 37, 5, False), (3, 130, 12, True), (1, 8, 3, False)]:
        set_threads(threads)
        monkeypatch.setattr(memory, "_CPU_STEP", step)
        reward.release()
        found, order = {}, chance.sample(rows, len(rows))
        for first in range(0, len(rows), size):
            if is_cold:
                reward.clear_cache()
            found |= explain(reward, order[first : first + size])
        assert found == expected


@pytest.mark.parametrize("name", ["dpo", "judge", "process", "critique", "structural", "bert"])
def test_a_trainers_default_device_changes_no_score(name, recipes):
    reward, rows = sidebranch.load(recipes[name](), device="cpu"), (["blue", "blue"], ["seven", "blue seven"])
    expected = reward.score(*rows, columns={"explanation": rows[0]}).tolist()
    reward.clear_cache()
    with torch.device("meta"):  # It stands in for a GPU.
        assert reward.score(*rows, columns={"explanation": rows[0]}).tolist() == expected
