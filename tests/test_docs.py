"""Holds the manual to the code: its links, its names, its commands, and the examples that need no model."""

import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer.main

import sidebranch
from sidebranch.cli.app import app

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
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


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


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        *(("rewards.md", kind) for kind in ("Answer", "Math", "Structure", "Reasoning", "Function", "Sum")),
        ("grpo.md", "Advantages"),
        ("python.md", "Every turn of a rollout"),
    ],
)
def test_an_example_without_a_model_prints_what_the_page_shows(page, heading, tmp_path, monkeypatch, capsys):
    text = section(page, heading)
    monkeypatch.chdir(tmp_path)
    Path("docs").symlink_to(ROOT / "docs")
    for recipe in blocks(text, "toml"):
        Path(recipe.splitlines()[0].removeprefix("# ")).write_text(recipe)
    [code], [output] = blocks(text, "python"), blocks(text, "text")
    exec(code, {})
    assert capsys.readouterr().out == output
