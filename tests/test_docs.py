"""Checks the manual against the code: its links, names and defaults, and its examples, which are run."""

import glob
import gzip
import inspect
import io
import json
import os
import re
import runpy
import shlex
import shutil
import tomllib
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer.main
from typer.testing import CliRunner

import sidebranch
from sidebranch.api.several import load_rewards
from sidebranch.cli.app import app
from testing import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
PROGRAM = typer.main.get_command(app)
COMMANDS = {name: command for name, command in PROGRAM.commands.items() if name != "train"} | {
    f"train {name}": command for name, command in PROGRAM.commands["train"].commands.items()
}
# These pages also describe the flags of pytest and of the scripts in tools/.
PAGES_WITH_OTHER_FLAGS = {"bench.md", "development.md", "gpu.md"}


def blocks(text, language):
    return [body for found, body in FENCE.findall(text) if found == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def section(page, heading):
    """Returns the text under a page's second-level heading, or with no heading, the text before the first one."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1]
    return text.split("\n## ")[0]


def rows(text, header):
    """Returns the cells of each row in the tables that start with `header`."""
    tables = re.findall(rf"(?m)^\| {header} \|.*\n.*\n((?:\|.*\n)+)", text)
    return [row.strip("| ").split(" | ") for table in tables for row in table.splitlines()]


def first_column(text, header):
    """Returns the names in backticks in the first column of the table that starts with `header`."""
    table = re.search(rf"(?m)^\| {header} \|.*\n((?:\|.*\n)+)", text)
    return [name for row in table[1].splitlines() for name in re.findall(r"`(.+?)`", row.split("|")[1])]


def shell_commands():
    """Yields the words of each command that a page shows in a bash block."""
    for page in PAGES:
        for block in blocks(page.read_text(), "bash"):
            for command in re.split(r"\n| \|", block.replace("\\\n", "")):
                yield shlex.split(command, comments=True)


def flags_of(command):
    return {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}


def refusal(tmp_path, text):
    path = tmp_path / "wrong.toml"
    path.write_text(text)
    with pytest.raises(sidebranch.InputError) as caught:
        sidebranch.load(path)
    return str(caught.value)


@pytest.fixture
def kinds(tmp_path):
    """The kinds of reward, as the message for an unknown one lists them."""
    return re.search(r"kind must be one of (.*), not", refusal(tmp_path, 'kind = "zzz"'))[1].split(", ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in re.findall(r"\]\(([^)#]+)", prose(PAGES[0]))}
    assert set(PAGES[1:]) - linked == set()


def test_the_readmes_speed_ups_are_those_of_the_performance_page():
    def ratios(text):
        table = rows(text, "speed-up over vLLM")
        return [[cell.partition("×")[0] for cell in cells] for _, *cells in table]  # noqa: RUF001

    measured = ratios(section("performance.md", "Beside vLLM"))
    assert measured
    assert ratios(PAGES[0].read_text()) == measured


def test_the_source_files_that_the_design_page_names_exist():
    names = set(re.findall(r"`(\w+/[\w/]+\.py)`", prose(ROOT / "docs/design.md")))
    folders = ROOT, ROOT / "engine/sidebranch", ROOT / "kernels/sidebranch_kernels"
    assert {name for name in names if not any((folder / name).exists() for folder in folders)} == set()


def test_the_table_of_options_has_exactly_the_options_of_load():
    documented = first_column(section("python.md", "Options of `load`"), "option")
    assert sorted(["model", *documented]) == sorted(inspect.signature(sidebranch.load).parameters)


def test_every_kind_has_a_row_and_a_section_with_a_recipe_and_an_example(kinds):
    assert sorted(first_column((ROOT / "docs/rewards.md").read_text(), "`kind`")) == sorted(kinds)
    for kind in kinds:
        text = section("rewards.md", kind.capitalize())
        assert [tomllib.loads(recipe)["kind"] for recipe in blocks(text, "toml")] == [kind]
        assert len(blocks(text, "python")) == len(blocks(text, "text")) == 1


def test_each_kinds_section_has_exactly_its_keys(kinds, tmp_path):
    # The reference is an option of load, but only an implicit recipe takes it. Four keys go in a part of a sum.
    common = {"kind", *inspect.signature(sidebranch.load).parameters} - {"reference"}
    sampling = first_column(section("generating.md", "Sampling"), "key")
    for kind in kinds:
        accepted = refusal(tmp_path, f'kind = "{kind}"\nzzz = 1').split("the keys here are ")[1].split(", ")
        text = section("rewards.md", kind.capitalize())
        names = first_column(text, "key") if "\n| key |" in text else []
        documented = {name.strip("[]").removesuffix(".NAME") for name in names} - {
            "weight",
            "bounds",
            "only_if",
            "above",
        }
        documented |= set(sampling if "generating.md#sampling" in text else ())
        assert documented - common == set(accepted) - common, kind


def test_every_flag_that_the_prose_names_exists():
    known = {"--help", "--nproc-per-node"}  # The second is torchrun's.
    known |= {"--custom-rm-path", "--group-rm", "--apply-chat-template", "--rollout-skip-special-tokens"}  # slime's
    known = known.union(*map(flags_of, [PROGRAM, *COMMANDS.values()]))
    named = {
        flag
        for page in PAGES
        if page.name not in PAGES_WITH_OTHER_FLAGS
        for code in re.findall(r"`([^`]+)`", prose(page))
        for flag in re.findall(r"(?<!\S)--[a-z-]+(?![\w.-])", code)
    }
    assert "--skip-bad" in named
    assert named - known == set()


def test_every_sidebranch_command_parses_and_every_command_is_shown():
    shown = set()
    for words in shell_commands():
        if words[:2] == ["tools/run", "sidebranch"]:
            length = 2 if words[2] == "train" else 1
            name, arguments = " ".join(words[2 : 2 + length]), words[2 + length :]
            COMMANDS[name].make_context(name, arguments)
            shown.add(words[2])
    assert shown == set(PROGRAM.commands)


def test_the_files_that_commands_name_exist():
    paths = {word for words in shell_commands() for word in words if word.startswith(("docs/", "bench/", "tools/"))}
    assert "docs/examples/sample.py" in paths
    assert {path for path in paths if not (ROOT / path).exists()} == set()


@pytest.mark.parametrize(
    ("page", "example"), [("recipes.md", "demo.toml"), ("walkthroughs/grpo.md", "grpo.toml")], ids=["demo", "grpo"]
)
def test_a_quoted_recipe_equals_its_file(page, example):
    [quoted] = blocks((ROOT / "docs" / page).read_text(), "toml")
    assert tomllib.loads(quoted) == tomllib.loads((ROOT / "docs/examples" / example).read_text())


def test_every_flag_of_every_command_is_documented():
    manual = " ".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    documented = set(re.findall(r"--[a-z-]+", manual))
    documented |= {f"--{option.replace('_', '-')}" for option in inspect.signature(sidebranch.load).parameters}
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    spellings = [{*one.opts, *one.secondary_opts} for one in parameters if one.param_type_name == "option"]
    assert [flags for flags in spellings if not flags & documented] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_of_load_is_a_flag(name):
    options = set(inspect.signature(sidebranch.load).parameters)
    if name not in ("score", "rerank", "eval", "audit"):
        options -= {"api_key", "timeout"}  # Only those commands take a server's URL.
    flags = {f"--{option.replace('_', '-')}" for option in options}
    flags |= {"--no-streams", "--no-graphs", "--no-templated", "--no-trust-remote-code"}
    assert flags - flags_of(COMMANDS[name]) == set()


@pytest.mark.parametrize(
    ("page", "heading", "name"),
    [
        ("serving.md", None, "serve"),
        *(("training.md", "Flags of every command", name) for name in COMMANDS if name.startswith("train")),
        ("training.md", "Side branches", "train branches"),
    ],
)
def test_a_command_has_the_flags_and_numeric_defaults_of_its_table(page, heading, name):
    command = COMMANDS[name]
    defaults = {flag: parameter.default for parameter in command.params for flag in parameter.opts}
    table = rows(section(page, heading), "flag")
    assert table
    for names, default, *_ in table:
        flags = re.findall("`(.+?)`", names)
        assert set(flags) <= flags_of(command)
        if re.fullmatch(r"[\d,]+(\.\d+)?", default):
            assert defaults[flags[0]] == float(default.replace(",", "")), flags


def test_a_rewards_methods_have_their_documented_parameters():
    def spelled(parameter):
        return parameter.name if parameter.default is parameter.empty else f"{parameter.name}={parameter.default}"

    documented = dict(re.findall(r"(?m)^\| `(?:await )?(\w+)\((.*?)\)`", section("python.md", "A reward")))
    del documented["reward"]  # TRL's call
    assert len(documented) == 9
    for name, parameters in documented.items():
        _, *actual = inspect.signature(getattr(sidebranch.Reward, name)).parameters.values()
        assert parameters.replace("*, ", "") == ", ".join(map(spelled, actual))


def test_the_public_names_keep_their_documented_forms():
    assert set(sidebranch.__all__) <= set(re.findall(r"`(\w+)`", section("python.md", None)))
    assert all(callable(getattr(sidebranch, name)) for name in sidebranch.__all__)
    errors = sidebranch.InputError, sidebranch.ModelError
    assert all(issubclass(error, ValueError) for error in errors)
    assert not issubclass(*errors)
    assert not issubclass(*reversed(errors))
    assert sidebranch.advantages(scores=[1.0], groups=["a"]).dtype == "float32"

    fields = first_column(section("python.md", "Explanations"), "field")
    assert fields == list(inspect.signature(sidebranch.Explanation).parameters)
    bare = sidebranch.Explanation(score=1.0)
    assert [getattr(bare, field) for field in fields] == [1.0, {}, {}, {}, None, {}]


def test_the_server_has_its_documented_routes_and_metrics(scalar, serve):
    from prometheus_client.parser import text_string_to_metric_families

    server = serve(scalar)
    paths = server.json("/openapi.json")["paths"]
    for names, *_ in rows(section("serving.md", "Routes"), "route"):
        for path in re.findall(r"/[\w/.]+", names):
            assert server.ask(path).status_code == (200 if "GET" in names else 405), path
    assert {"/v1/score", "/get_reward", "/classify", "/pooling", "/v1/rerank"} <= set(paths)

    families = {family.name: family for family in text_string_to_metric_families(server.ask("/metrics").text)}
    table = rows(section("serving.md", "Metrics"), "metric")
    assert table
    for names, kind, _ in table:
        for name, labels in re.findall(r"`(\w+)(?:\{(.*?)\})?`", names):
            family = families[name.removesuffix("_total")]
            assert family.type == kind
            assert set(family.samples[0].labels) - {"le"} == set(re.findall(r"\w+", labels))


def test_replies_have_the_fields_that_vllms_clients_read(scalar, serve):
    server = serve(scalar)
    text = "<|im_start|>user\nwhy ?<|im_end|><|im_start|>assistant\nyes<|im_end|>"
    for route, body, key, fields in [
        ("/classify", {"input": text}, "data", {"index", "label", "probs", "num_classes"}),
        ("/pooling", {"input": text}, "data", {"index", "object", "data"}),
        ("/v1/rerank", {"query": "why ?", "documents": ["yes"]}, "results", {"index", "relevance_score", "document"}),
    ]:
        reply = server.json(route, body)
        assert set(reply) >= {"id", "object", "created", "model"}
        assert set(reply["usage"]) >= {"prompt_tokens", "total_tokens", "completion_tokens"}
        assert set(reply[key][0]) >= fields
    assert set(server.json("/v1/models")["data"][0]) >= {"id", "object", "created", "owned_by", "max_body", "max_queue"}
    assert server.json("/health") == {"status": "ok"}


# Examples that hold one of these words are not run here.
RUN_ELSEWHERE = re.compile(
    r"GRPOTrainer|grpo\.py|rubric\.py|verifiers|nemo_gym|HOST:|SIDEBRANCH_API_KEY"  # a trainer: tools/check-trainers
    r"|--workers|--replicas"  # Ray: tests/cluster
    r"|tensor.parallel"  # ranks: tests/parallel
    r"|rm-bench|_filtered\.json"  # RM-Bench's files: tests/evaluation
    r"|sidebranch bench|pytest|-m bench|pip install"
)
NUMBER = re.compile(r"[-+]?\d+\.\d{3,}")


@contextmanager
def standard_input(text):
    """Puts a line of text on file descriptor 0, which the commands read directly."""
    Path("standard-input").write_text(f"{text}\n")
    original = os.dup(0)
    try:
        with open("standard-input") as file:
            os.dup2(file.fileno(), 0)
            yield
    finally:
        os.dup2(original, 0)
        os.close(original)


class Reader:
    """Follows a page's examples in the working folder, from top to bottom, as a reader would."""

    def __init__(self, serve):
        self.serve = serve
        self.server = None
        self.variables = {"sidebranch": sidebranch}

    def follow(self, text):
        """Runs the examples, and returns (language, output shown, output printed) for each that shows its output."""
        outputs = []
        last = None
        for language, body in FENCE.findall(text):
            if language == "text" and last:
                outputs.append((last[0], body, last[1]))
            last = None
            if language == "toml":
                self.save_recipe(body)
            elif language in ("python", "bash") and not RUN_ELSEWHERE.search(body):
                with redirect_stdout(io.StringIO()) as printed:
                    self.run(language, body)
                last = language, printed.getvalue()
            elif language == "json" and "prompts" in json.loads(body):
                self.server.json("/v1/score", json.loads(body))
        return outputs

    def save_recipe(self, body):
        if named := re.match(r"# (\S+\.toml)\n", body):
            Path(named[1]).write_text(body)

    def run(self, language, body):
        if language == "python":
            exec(body, self.variables)
            return
        for line in re.sub(r"\\\n|(?<=\|)\n", "", body).splitlines():
            self.run_command(shlex.split(line, comments=True))

    def run_command(self, words):
        match words:
            case ["echo", text, "|", *command, "|", "cat"]:
                with standard_input(text):
                    self.run_command(command)
            case [*command, ">", path]:
                with open(path, "w") as file, redirect_stdout(file):
                    self.run_command(command)
            case ["tools/run", "sidebranch", "serve", "--model", model]:
                self.server = self.serve(sidebranch.load(model))
            case ["tools/run", "sidebranch", "serve", "--model", model, "--reference", reference]:
                self.server = self.serve(sidebranch.load(model, reference=reference))
            case ["tools/run", "sidebranch", "serve", *arguments]:  # The real command would never return.
                assert set(arguments[::2]) == {"--model"}
                models = dict(argument.split("=") for argument in arguments[1::2])
                listed = self.serve(load_rewards(models, {})).json("/v1/models")["data"]
                assert [each["id"] for each in listed] == list(models)
            case ["tools/run", "sidebranch", *arguments]:
                arguments = [name for word in arguments for name in sorted(glob.glob(word)) or [word]]
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, f"{shlex.join(words)}: {result.stderr}"
                print(result.stdout)
            case ["tools/run", "python", script, *arguments]:
                with mock.patch("sys.argv", [script, *arguments]):
                    runpy.run_path(script, run_name="__main__")
            case ["curl", url, "--json", body]:
                print(json.dumps(self.server.json(url.removeprefix("http://127.0.0.1:8000"), json.loads(body))))
            case _:
                pytest.fail(f"This test cannot run the command {shlex.join(words)}")


@pytest.fixture
def reader(tmp_path, monkeypatch, serve):
    """A reader in an empty folder that has a copy of docs/examples."""
    shutil.copytree(ROOT / "docs/examples", tmp_path / "docs/examples")
    monkeypatch.chdir(tmp_path)
    return Reader(serve)


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory, checkpoint, embedder):
    """A tiny model for each model that the examples name."""
    options = {"max_position_embeddings": 8192, "tie_word_embeddings": True, **tiny.STOPS}
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["Yes", "No", "yes", "no"])

    def language_model(name, seed):
        model = tiny.make_model(head=False, seed=seed, **options)
        model.model.norm.weight.data *= 0.05  # With nearly flat logits, a judge's choices have enough probability.
        return tiny.save(tmp_path_factory.mktemp(name), model, tokenizer)

    chat_model = language_model("chat", seed=0)
    reward_model = checkpoint(**options)
    return {
        "HuggingFaceTB/SmolLM2-135M": language_model("base", seed=1),
        "HuggingFaceTB/SmolLM2-135M-Instruct": chat_model,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": chat_model,
        "Qwen/Qwen3-Reranker-0.6B": language_model("Qwen3-Reranker", seed=2),
        "Skywork/Skywork-Reward-V2-Qwen3-0.6B": reward_model,
        "cross-encoder/ms-marco-MiniLM-L6-v2": reward_model,
        "sentence-transformers/all-MiniLM-L6-v2": embedder,
        "M": reward_model,
        "GUARD": reward_model,
        "MODEL": chat_model,
        "BIGGER_MODEL": chat_model,
    }


@pytest.fixture
def stand_ins(reader, tiny_models):
    """Puts a tiny model at each hub id, since a folder of that name is read first, and adds the reader's own files."""
    for name, model in tiny_models.items():
        for folder in (Path(name), Path("docs/examples", name)):
            folder.parent.mkdir(exist_ok=True)
            folder.symlink_to(model)
    Path("answers.csv").write_text("question,reply\nWhat is 2 + 2?,4\n")
    Path("rows.jsonl").write_text('{"id": 1, "prompt": "What is 2 + 2?", "response": "4"}\n' * 2)
    for folder in ("rollouts", "data"):
        Path(folder).mkdir()
    for number in range(3):
        row = {"id": number, "prompt": f"What is 2 + {number}?", "response": "4"}
        Path(f"rollouts/part-{number}.jsonl").write_text(json.dumps(row))
    pq.write_table(pa.Table.from_pylist([row]), "data/test-0.parquet")
    Path("extra.jsonl.gz").write_bytes(gzip.compress(json.dumps(row | {"response": "5"}).encode()))
    [nested] = [block for block in blocks(section("files.md", "Records"), "json") if '"samples"' in block]
    Path("nested.jsonl").write_text(nested)
    Path("solutions.jsonl").write_text('{"prompt": "What is 2 + 2?", "responses": ["4", "The answer is 5."]}\n')
    Path("pairs.jsonl").write_text('{"prompt": "What is 2 + 2?", "chosen": "4", "rejected": "5"}\n')
    tiny.write_recipe(
        Path("structural.toml"), kind="structural", model="M", generator="MODEL", branches=["style"], max_new_tokens=4
    )


# These pages show benchmarks, the project's own tools and its internals.
PAGES_FOR_DEVELOPERS = {*PAGES_WITH_OTHER_FLAGS, "performance.md", "design.md"}
PAGES_WITH_EXAMPLES = [
    page for page in PAGES if page.name not in PAGES_FOR_DEVELOPERS and re.search("```(python|bash)", page.read_text())
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_examples_run_on_tiny_models(reader, page):
    reader.follow(page.read_text())


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        *(("rewards.md", kind) for kind in ("Answer", "Math", "Structure", "Reasoning", "Function", "Sum")),
        ("grpo.md", "Advantages"),
        ("grpo.md", "Rows that cannot be scored"),
        ("python.md", "Every turn of a rollout"),
        ("rollouts.md", None),
        ("walkthroughs/agents.md", "2. Describe the reward"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_example_without_a_model_prints_what_the_page_shows(reader, page, heading):
    [(_, shown, printed)] = reader.follow(section(page, heading))
    assert printed == shown


@pytest.mark.hub
@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("../README.md", None),
        ("python.md", None),
        ("questions.md", None),
        ("serving.md", None),
        ("teacher.md", None),
        ("best.md", None),
        *(("rewards.md", kind) for kind in ("Scalar", "Judge", "Compare", "Process", "Semantic")),
    ],
)
def test_an_example_with_a_real_model_prints_the_scores_that_the_page_shows(reader, page, heading):
    outputs = reader.follow(section(page, heading))
    assert outputs
    for language, shown, printed in outputs:
        expected, actual = ([float(number) for number in NUMBER.findall(text)] for text in (shown, printed))
        if language == "python":
            assert NUMBER.sub("", printed).split() == NUMBER.sub("", shown).split()
            assert actual == pytest.approx(expected, abs=1e-3)
        else:  # A page shows a terminal's table, or a shortened reply.
            assert expected
            assert all(pytest.approx(number, abs=1e-3) in actual for number in expected)
