"""What `record.py` gives the release. The tests read their cases from the records, and not from here."""

from tests.released.programs import COLUMNS, PROMPT, RESPONSES, TAGGED, TEXTS

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
_PLACEMENT = """device = "cpu"
dtype = "float32"
backend = "torch"
memory_limit = 400_000_000
streams = false
graphs = false
trust_remote_code = false
"""
_SAMPLING = """max_new_tokens = 5
min_new_tokens = 2
temperature = 0.7
top_p = 0.9
repetition_penalty = 1.2
seed = 3
"""
RECIPES = {
    "scalar": 'kind = "scalar"\nmodel = "../models/scalar"\n',
    "scalar-keys": f"""Kind = "Scalar"
model = "../models/labels"
{_PLACEMENT}Max-Length = 64
overflow = "truncate"
chat_template = "{TEMPLATE}"
label = {{ helpful = 1, verbose = -0.5 }}
""",
    "templated": 'kind = "scalar"\nmodel = "../models/scalar"\ntemplated = true\n',
    "implicit": 'kind = "implicit"\nmodel = "../models/lm"\nreference = "../models/other-lm"\n',
    "implicit-alone": 'kind = "implicit"\nmodel = "../models/lm"\nreference = "none"\n',
    "structural": """kind = "structural"
model = "../models/scalar"
generator = "../models/lm"
knowledge = "facts.jsonl"
max_new_tokens = 4
""",
    "structural-defaults": """kind = "structural"
model = "../models/scalar"
generator = "../models/scalar"
branches = ["style"]
""",
    "structural-keys": f"""kind = "structural"
model = "../models/scalar"
generator = "../models/lm"
knowledge = "facts.jsonl"
branches = ["tone", "factcheck", "style"]
trained = true
{_SAMPLING}
[layout]
after_name = " = "
between_texts = " ; "
before_passages = "Known:"

[branch.tone]
instruction = "the tone ?"
retrieve = true
adapter = "../models/adapter"

[branch.factcheck]
retrieve = false

[branch.style]
instruction = "the style ?"
""",
    "critique": 'kind = "critique"\nmodel = "../models/scalar"\nmax_new_tokens = 5\nsamples = 2\n',
    "critique-keys": f'kind = "critique"\nmodel = "../models/scalar"\nsamples = 3\ninstruction = "why ? "\n{_SAMPLING}',
    "semantic": 'kind = "semantic"\nmodel = "../models/embedder"\n',
    "semantic-keys": """kind = "semantic"
model = "../models/embedder"
column = "gold"
baseline = "baseline.txt"
tag = "why"
scale = 2
prompt = "query: "
""",
    "semantic-clipped": """kind = "semantic"
model = "../models/embedder"
baseline = "baseline.txt"
clip = true
prompt_name = "question"
""",
    "answer": 'kind = "answer"\n',
    "answer-keys": 'kind = "answer"\ncolumn = "gold"\ntag = "final"\n',
    "structure": 'kind = "structure"\ntags = ["think", "why", "answer"]\n',
    "reasoning": 'kind = "reasoning"\n',
    "reasoning-keys": 'kind = "reasoning"\ntag = "why"\n',
    "sum": f"""kind = "sum"
{_PLACEMENT}max_length = 100
overflow = "truncate"
templated = false

[part.judge]
kind = "scalar"
model = "../models/labels"
label = [1, 0, -0.5]
weight = 0.5

[part.meaning]
kind = "semantic"
model = "../models/embedder"

[part.rules]
kind = "sum"
weight = 0.25
part.correct = {{ kind = "answer" }}
part.final = {{ kind = "answer", column = "gold", tag = "final", weight = -1 }}
part.format = {{ kind = "structure", tags = ["think", "answer"] }}
part.thinks = {{ kind = "reasoning", weight = 2 }}
""",
    "sum-paths": f"""kind = "sum"
chat_template = "{TEMPLATE}"
part.dpo = {{ kind = "implicit", model = "../models/lm", reference = "none" }}
part.meaning = {{ kind = "semantic", model = "../models/embedder", baseline = "baseline.txt" }}
part.critic = {{ kind = "critique", model = "../models/scalar", max_new_tokens = 3, instruction = "why ?" }}
""",
    "over-structural": """kind = "structural"
model = "../trained/structural"
branches = ["factcheck"]
max_new_tokens = 3
""",
    "over-critique": 'kind = "critique"\nmodel = "../trained/critique"\nsamples = 2\n',
    "to-train": """kind = "structural"
model = "../models/scalar"
generator = "../models/lm"
knowledge = "facts.jsonl"
branches = ["factcheck", "tone"]
max_new_tokens = 4
branch.tone.instruction = "the tone ?"
""",
    "hub": """kind = "sum"
part.tagged = { kind = "scalar", model = "tiny/scalar", revision = "first" }
part.adapter = { kind = "scalar", model = "../trained/hub-adapter" }

[part.branches]
kind = "structural"
model = "../models/scalar"
generator = "tiny/scalar"
generator_revision = "first"
branches = ["style"]
max_new_tokens = 3
""",
}

_PAIRS = [
    {
        "prompt": f"{word} {PROMPT}",
        "chosen": f"{word} yes",
        "rejected": "no" + " stone" * (index % 3),
        "subset": "ab"[index % 2],
        "chosen_feedback": "blue",
        "rejected_feedback": "no",
    }
    for index, word in enumerate(["the", "light", "seven", "blue", "why", "maybe", "under", "over"])
]
_PROMPTS = [PROMPT, "why stone ?", "café ?"]
INPUTS = {
    "inputs/pairs.jsonl": _PAIRS,
    "inputs/candidates.jsonl": [
        {"id": index, "prompt": prompt, "responses": RESPONSES[:2], "labels": [index % 2, 0.5]}
        for index, prompt in enumerate(_PROMPTS)
    ],
    "inputs/renamed.jsonl": [{"question": prompt, "replies": RESPONSES[1:]} for prompt in _PROMPTS],
    "inputs/long.jsonl": [
        {"prompt": f"{TEXTS['long'][0]} {prompt}", "responses": TEXTS["long"][1]} for prompt in _PROMPTS
    ],
    "inputs/tagged.jsonl": [
        {"prompt": PROMPT, "response": text, **{name: values[index] for name, values in COLUMNS.items()}}
        for index, text in enumerate(TAGGED)
    ],
    "inputs/bad.jsonl": [{"prompt": PROMPT}, *({"prompt": prompt, "response": "no"} for prompt in _PROMPTS)],
    "inputs/styles.jsonl": [
        {
            "id": index,
            "domain": domain,
            "prompt": f"{domain} ?",
            "chosen": ["yes", "yes , blue", "yes , the blue river"],
            "rejected": ["no", "no stone", "no , a stone under light"],
        }
        for index, domain in enumerate(["chat", "math", "code", "safety-refuse", "safety-response", "chat"])
    ],
    "recipes/facts.jsonl": [
        {"title": "River", "text": "The river is blue."},
        {"text": "A stone lies under the river."},
        {"title": "Light", "text": "It runs quickly."},
    ],
}
TEXT_FILES = {
    "recipes/baseline.txt": "the river runs\nseven stone\nno\n",
    "inputs/table.txt": "prompt;response\nwhy ?;yes\nwhy ?;no\nblue ?;7\n",
}

_TUNING = "--epochs 1 --batch-size 4 --learning-rate 0.01 --lora-rank 2 --held-out 0.25"
TRAINING = {
    name: f"train {kind} inputs/pairs.jsonl {_TUNING} {flags}"
    for name, (kind, flags) in {
        "head": ("scalar", "--model models/lm --tune head --seed 1 --standalone"),
        "adapter": ("scalar", "--model models/lm --no-standalone --accumulate 2 --no-gradient-checkpointing"),
        "hub-adapter": ("scalar", "--model tiny/lm"),
        "full": ("scalar", "--model models/scalar --tune all --gradient-checkpointing --save-steps 50 --format jsonl"),
        "branches": (
            "branches",
            "--model recipes/to-train.toml --samples 2 --temperature 0.9 --threshold -100 --activated "
            "--judge models/scalar --teacher models/other-lm",
        ),
        "structural": ("structural", "--model trained/branches --drop 0.2 --max-new-tokens 4"),
        "critique": ("critique", "--model models/lm --max-new-tokens 5 --lm-weight 1 --off-policy"),
    }.items()
}


def _score(model, texts="short", **options):
    return {"model": model, "options": options, "texts": texts}


_TEXTS_OF = {"scalar": "chats", "scalar-keys": "long", "templated": "templated"}
_TEXTS_OF |= {name: "tagged" for name in RECIPES if name.startswith(("sem", "answer", "structure", "reason", "sum"))}
_WHERE = {"dtype": "float32", "backend": "torch", "memory_limit": 200_000_000, "streams": False, "graphs": False}
SCORES = {
    **{
        f"recipe {name}": _score(f"recipes/{name}.toml", _TEXTS_OF.get(name, "short"))
        for name in RECIPES
        if name not in ("hub", "to-train")
    },
    **{f"trained {name}": _score(f"trained/{name}") for name in TRAINING if name != "hub-adapter"},
    "option placement": _score("models/scalar", **_WHERE, trust_remote_code=True),
    "option transformers": _score("models/scalar", backend="transformers"),
    "option reference": _score("models/lm", reference="models/other-lm"),
    "option no reference": _score("models/lm", reference="none"),
    "option truncate": _score("models/scalar", "long", max_length=60, overflow="truncate"),
    "option chat_template": _score("models/scalar", chat_template=TEMPLATE),
    "option templated": _score("models/scalar", "templated", templated=True),
    "option label name": _score("models/labels", label="verbose"),
    "option label number": _score("models/labels", label=1),
    "option label weights": _score("models/labels", label=[1, 0, -0.5]),
    "option over a recipe": _score("recipes/scalar-keys.toml", "long", max_length=56, label="helpful"),
    "option of None": _score("recipes/scalar-keys.toml", "long", max_length=None, overflow=None, label=None),
}

STORING = [
    "eval inputs/styles.jsonl --model models/scalar --output results/styles.json --json results/styles-summary.json",
    "eval inputs/pairs.jsonl --model trained/structural --output results/pairs.jsonl --json results/pairs-summary.json",
    "bench --model models/scalar --workload pairs --workload grpo --prompts 1 --rounds 2 --json results/bench.json",
    "bench --model models/scalar --workload pairs --prompts 2 --rounds 1 --no-peer --json results/bench-alone.json",
]


def _job(line, flags=(), files=()):
    """With any of `flags` added, or any of `files` changed, the job must not be resumed."""
    return {"line": line, "other_flags": list(flags), "other_files": list(files)}


_CANDIDATES = "score inputs/candidates.jsonl --model"
JOBS = {
    "scalar": _job(
        f"{_CANDIDATES} models/scalar",
        ["--max-length 500", "--templated", "--explain", "--dtype bfloat16", "--model trained/full"],
        ["models/scalar/config.json", "inputs/candidates.jsonl"],
    ),
    "scalar-options": _job(
        "score inputs/long.jsonl --model models/labels --max-length 64 --overflow truncate "
        f"--label helpful=1,verbose=-0.5 --chat-template '{TEMPLATE}'",
        ["--max-length 65", "--label helpful", f"--chat-template '{TEMPLATE} '"],
    ),
    "label-name": _job(f"{_CANDIDATES} models/labels --label verbose --trust-remote-code", ["--label helpful"]),
    "scalar-recipe": _job("rerank inputs/long.jsonl --model recipes/scalar-keys.toml"),
    "table": _job("score inputs/table.txt --format csv --model models/scalar --templated"),
    "skipped": _job("score inputs/bad.jsonl --model models/scalar --skip-bad"),
    "large-file": _job(f"{_CANDIDATES} large"),
    "rerank": _job(
        "rerank inputs/renamed.jsonl --model models/scalar --explain --field prompt=question --field responses=replies"
    ),
    "dpo": _job(
        f"{_CANDIDATES} models/lm --reference models/other-lm", ["--reference none"], ["models/other-lm/config.json"]
    ),
    "dpo-recipe": _job(f"{_CANDIDATES} recipes/implicit.toml"),
    "dpo-alone": _job(f"{_CANDIDATES} models/lm --reference none"),
    "structural": _job(f"{_CANDIDATES} recipes/structural-keys.toml", files=["recipes/facts.jsonl"]),
    "critique": _job(f"{_CANDIDATES} recipes/critique-keys.toml", ["--model recipes/critique.toml"]),
    "semantic": _job("score inputs/tagged.jsonl --model recipes/semantic-keys.toml", files=["recipes/baseline.txt"]),
    "rule": _job("score inputs/tagged.jsonl --model recipes/answer-keys.toml", ["--model recipes/answer.toml"]),
    "sum": _job("score inputs/tagged.jsonl --model recipes/sum.toml --explain", files=["models/labels/config.json"]),
    "sum-paths": _job("score inputs/tagged.jsonl --model recipes/sum-paths.toml"),
    "trained-head": _job(f"{_CANDIDATES} trained/head"),
    "trained-adapter": _job(f"{_CANDIDATES} trained/adapter", files=["models/lm/config.json"]),
    "trained-critique": _job(f"{_CANDIDATES} trained/critique"),
    "trained-structural": _job(
        "rerank inputs/candidates.jsonl --model trained/structural --explain",
        files=["trained/structural/adapters/tone/adapter_config.json"],
    ),
    "over-trained": _job(f"{_CANDIDATES} recipes/over-structural.toml"),
    "hub": _job(f"{_CANDIDATES} recipes/hub.toml --explain"),
}
