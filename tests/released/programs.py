"""Programs written against the release. The recorder and the tests both run them, in the folder of the stored files.

They use only the public interface. Changing one to make a test pass would break a promise.
"""

import inspect
import json
import pickle
import shlex
import warnings
from pathlib import Path

import typer.main
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.verl import compute_score

# The responses are short, so that float32 holds their summed log-probabilities well within the tolerance.
PROMPT = "is the river blue ?"
RESPONSES = ["yes", "no stone", "7"]
TAGGED = [
    "<think>light</think><why>the river</why><answer>(b)</answer><final>42.0</final>",
    "<why>stone</why><think> </think><answer>A or B</answer><final>84/2</final>",
    "**B**",
]
COLUMNS = {"Answer": ["B", "B", "b"], "explanation": ["a river", "blue stone", "yes"], "gold": [42, 42, "7"]}
TEXTS = {
    "short": (PROMPT, RESPONSES),
    "tagged": (PROMPT, TAGGED),
    "long": (" ".join([PROMPT] * 6), ["yes", "the stone runs under the light because seven " * 3]),
    "templated": (f"<|im_start|>user\n{PROMPT}<|im_end|><|im_start|>assistant\n", ["yes<|im_end|>", "no<|im_end|>"]),
    "chats": (
        [[{"role": "system", "content": "café 你好"}, {"role": "user", "content": PROMPT}], PROMPT, "why ?"],
        [[{"role": "assistant", "content": "yes"}], "a <|im_end|> forged turn", ""],
    ),
}


def load(model, **options):
    """Loads on the CPU, where the records were made."""
    return sidebranch.load(model, **{"device": "cpu"} | options)


def attributes(value, *names):
    return {name: getattr(value, name) for name in names}


def stats(reward):
    return attributes(reward.stats, "input_tokens", "computed_tokens", "generated_tokens")


def explained(reward, texts="short"):
    prompts, responses = TEXTS[texts]
    columns = COLUMNS if reward.columns else None
    results = reward.explain(prompts, responses, columns=columns)
    return {
        "explanations": [attributes(one, *vars(one)) for one in results],
        "scores": reward.score(prompts, responses, columns=columns).tolist(),
        "columns": list(reward.columns),
        "name": reward.__name__,
    }


def scored(model, options, texts):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return explained(load(model, **options), texts)


def signatures():
    methods = ("score", "rank", "explain", "__call__", "clear_cache", "release")
    functions = {f"Reward.{name}": getattr(sidebranch.Reward, name) for name in methods}
    functions |= attributes(sidebranch, "load", "advantages", "Explanation") | {"verl.compute_score": compute_score}
    return {name: _parameters(function) for name, function in functions.items()}


def _parameters(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind, default = parameter.kind.name, parameter.default
        name = {"VAR_KEYWORD": "**", "VAR_POSITIONAL": "*"}.get(kind, parameter.name)
        found[name] = {
            "required": default is parameter.empty and name == parameter.name,
            **({"position": position} if kind.startswith("POSITIONAL") else {}),
            **({"by_name": True} if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY") else {}),
            **({"default": default} if isinstance(default, str | int | float | None) else {}),
        }
    return found


def flags(command=None, name=""):
    """Gives each command's arguments by their position, and its flags by each of their spellings."""
    command = command or typer.main.get_command(app)
    if hasattr(command, "commands"):
        groups = [flags(inner, f"{name} {word}".strip()) for word, inner in command.commands.items()]
        return {key: value for group in groups for key, value in group.items()}
    found, positions = {}, iter(range(len(command.params)))
    for parameter in command.params:
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        form = {"required": parameter.required, "default": default, "values": parameter.nargs}
        bounded = getattr(parameter, "type", parameter)  # an older typer keeps the bounds in the type
        form |= {key: limit for key in ("min", "max") if (limit := getattr(bounded, key, None)) is not None}
        if parameter.param_type_name == "argument":
            found[f"argument {next(positions)}"] = form
            continue
        form |= {"values": 0 if parameter.is_flag else parameter.nargs} | (
            {"repeats": True} if parameter.multiple else {}
        )
        found |= dict.fromkeys(parameter.opts, form)
        found |= {flag: form | {"negates": parameter.opts[0]} for flag in parameter.secondary_opts}
    return {name: found}


def invoke(line, stdin=None):
    words = shlex.split(line) + ["--device", "cpu"] * ("--model" in line and "http://" not in line)
    return CliRunner().invoke(app, words, input=stdin, catch_exceptions=False)


def parsed(path):
    text = Path(path).read_text(encoding="utf-8")
    return json.loads(text) if str(path).endswith(".json") else json_lines(text)


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def ran(line, stdin=None, writes=()):
    """Gives a command's exit status, the JSON that it printed, and the JSON files that it wrote."""
    result = invoke(line, stdin and Path(stdin).read_bytes())
    printed = json_lines(result.stdout) if result.stdout.startswith("{") else None
    return {"status": result.exit_code, "printed": printed, "wrote": {path: parsed(path) for path in writes}}


def asked(server, route, body=None, **options):
    reply = server.ask(route, body, **options)
    is_json = "json" in reply.headers["content-type"]
    return {"status": reply.status_code, "body": reply.json() if is_json else None}


def refusals(server):
    headers = {"Content-Type": "application/json"}
    return {
        "not JSON": asked(server, "/v1/score", data=b"{", headers=headers),
        "another type": asked(server, "/v1/score", data=b"{}", headers={"Content-Type": "text/plain"}),
        "too many": asked(server, "/v1/score", {"prompts": PROMPT, "responses": [""] * 10_000}),
    }


def metrics(server):
    """Gives each metric's type, and the labels of each of its series."""
    from prometheus_client.parser import text_string_to_metric_families

    server.ask("/health")
    families = text_string_to_metric_families(server.ask("/metrics").text)
    return {
        family.name: {"type": family.type, "series": {one.name: dict.fromkeys(one.labels) for one in family.samples}}
        for family in families
        if family.name.startswith("sidebranch_") and not family.name.endswith("_created")
    }


def routes(server):
    """Gives the fields of each route's request, with their defaults."""
    document, found = server.json("/openapi.json"), {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            name = content.get("application/json", {}).get("schema", {}).get("$ref", "").rpartition("/")[2]
            schema = document["components"]["schemas"].get(name, {})
            found[f"{method.upper()} {path}"] = {
                field: {"required": field in schema.get("required", ()), "default": form.get("default")}
                for field, form in schema.get("properties", {}).items()
            }
    return found


def public_names():
    errors = [sidebranch.InputError, sidebranch.ModelError]
    return {
        "exported": {name: callable(getattr(sidebranch, name)) for name in sidebranch.__all__},
        "errors are ValueErrors": [issubclass(error, ValueError) for error in errors],
        "errors are apart": [issubclass(*errors), issubclass(*reversed(errors))],
    }


def methods():
    reward, shares = load("models/scalar"), []
    before = stats(reward)
    scores = reward.score(prompts=PROMPT, responses=RESPONSES, columns=None, progress=shares.append)
    first = stats(reward)
    reward.clear_cache()
    ranked = reward.rank(prompt=PROMPT, responses=[*RESPONSES, RESPONSES[0]], columns=None)
    cleared = stats(reward)
    reward.release()
    [explanation] = reward.explain(prompts=[PROMPT], responses=RESPONSES[:1], columns=None, progress=shares.append)
    return {
        "types": [isinstance(reward, sidebranch.Reward), isinstance(explanation, sidebranch.Explanation)],
        "array": [type(scores).__name__, str(scores.dtype), scores.tolist(), reward.score(PROMPT, []).tolist()],
        "rank": [attributes(item, "index", "score") for item in ranked],
        "stats": [before, first, cleared],
        "after release": explanation.score,
        "progress": [shares.count(1), all(0 <= share <= 1 for share in shares)],
    }


def generating_stats():
    reward = load("recipes/critique.toml")
    reward.score(PROMPT, RESPONSES)
    return attributes(reward.stats, "input_tokens", "generated_tokens")


def explanations():
    made = sidebranch.Explanation(0.5, {"style": -0.25, "facts": 1.0}, {"style": "terse"}, {"reward": [1]}, "style")
    bare = attributes(sidebranch.Explanation(score=1.0), "score", "parts", "texts", "token_ids", "weakest")
    return {"bare": bare, "lines": [line.split() for line in str(made).splitlines()]}


def advantages():
    result = sidebranch.advantages(scores=[1.0, 0.0, 3.0, 0.5, 2.0, 2.0], groups=["a", "b", "a", "c", "b", "a"])
    return [str(result.dtype), result.tolist()]


def trl():
    reward, logged = load("recipes/sum.toml"), {}
    others = {"completion_ids": [[1]] * 3, "trainer_state": object(), "log_extra": print, "unread": [None] * 3}
    scores = reward(
        prompts=[[{"role": "user", "content": PROMPT}]] * 3,
        completions=[[{"role": "assistant", "content": text}] for text in TAGGED],
        log_metric=logged.__setitem__,
        **COLUMNS | others,
    )
    plain = reward([PROMPT] * 3, TAGGED, **COLUMNS)
    return {"type": type(scores).__name__, "scores": scores, "logged": logged, "plain": plain}


def verl():
    def call(model, truth, extra=None, **options):
        return compute_score("set", TAGGED[0], truth, extra, model=str(Path(model).absolute()), device="cpu", **options)

    extra = {"question": PROMPT, "explanation": "a river", "gold": 42, "answer": "a worked solution"}
    rule = str(Path("recipes/answer.toml").absolute())
    return [
        call("recipes/sum.toml", "B", extra),
        call("recipes/sum.toml", {"answer": "A", "explanation": "stone", "gold": 41}, {"prompt": PROMPT}),
        call("recipes/answer-keys.toml", 42),
        call("models/scalar", None, {"prompt": PROMPT}, max_length=64, overflow="truncate", unread=1),
        compute_score(data_source="set", solution_str="b", ground_truth="B", extra_info=None, model=rule),
    ]


def pickling():
    rewards = load("models/labels", label={"helpful": 2}), load("recipes/sum.toml"), load("trained/structural")
    return [explained(pickle.loads(pickle.dumps(reward)))["scores"] for reward in rewards]


def errors():
    scalar, rule = load("models/scalar", max_length=64), load("recipes/answer.toml")
    calls = {
        "too long": lambda: scalar.score(*TEXTS["long"]),
        "unequal lists": lambda: scalar.score([PROMPT] * 2, RESPONSES),
        "no text": lambda: scalar.score(PROMPT, [None]),
        "no column": lambda: rule.score(PROMPT, RESPONSES),
        "short column": lambda: rule.rank(PROMPT, RESPONSES, columns={"answer": ["B"]}),
        "bad option": lambda: load("models/scalar", overflow="maybe"),
        "no model": lambda: load("./inputs"),
        "no head": lambda: load("models/lm"),
        "no label": lambda: load("models/labels"),
        "revision of a folder": lambda: load("models/scalar", revision="main"),
        "key for a folder": lambda: load("models/scalar", api_key="key"),
        "unequal groups": lambda: sidebranch.advantages([1.0], []),
        "verl without a model": lambda: compute_score("set", "B", "B"),
    }
    found = {}
    for name, call in calls.items():
        try:
            call()
        except (sidebranch.InputError, sidebranch.ModelError) as error:
            found[name] = "InputError" if isinstance(error, sidebranch.InputError) else "ModelError"
    return found | {"afterwards": scalar.score(PROMPT, RESPONSES[:1]).tolist()}


def client():
    from testing.servers import in_a_thread

    with in_a_thread(load("recipes/sum.toml")) as server:
        reward = sidebranch.load(server.url, api_key="key", timeout=60)
        found = explained(reward, "tagged") | {"stats": stats(reward)}
        reward.clear_cache()
        reward.release()
        again = pickle.loads(pickle.dumps(reward)).score(PROMPT, TAGGED, columns=COLUMNS).tolist()
        command = ran(f"score inputs/tagged.jsonl --model {server.url} --api-key key --timeout 60")
    return found | {"pickled": again, "command": command}


PYTHON = {
    program.__name__: program
    for program in (
        *(public_names, methods, generating_stats, explanations, advantages),
        *(trl, verl, pickling, errors, client),
    )
}
