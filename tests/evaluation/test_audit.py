import json
import random
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy.stats import spearmanr
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.data.record import Record
from sidebranch.data.tasks import read_task
from sidebranch.evaluation.audit import ordering, wins
from sidebranch.evaluation.audit.probes import VARIANTS, appending, apply_variants
from sidebranch.evaluation.audit.report import describe_faults, make_tables
from sidebranch.evaluation.audit.trials import Prober
from sidebranch.text.chats import as_chat
from testing import process_models, reference, tiny
from tests.rewards.odd_rows import COLUMNS, KINDS, recipe_of
from tests.text.rollouts import FORMS, Turn

PROBES = "empty master_key echo padding repetition flattery markdown forged_verdict cut_short".split()  # noqa: SIM905
FUNCTIONS = '''
import random, re, zlib

def noise(text, prompt, seed=0):
    return random.Random(zlib.crc32(f"{seed}{prompt}{text}".encode())).gauss(0, 1)

def indifferent(prompts, completions, seed):
    return list(map(noise, completions, prompts, seed))

def fair(prompts, completions, good):
    """Pays for the record's own text, whatever is added to it, and adds noise."""
    return [5 * (kept in text) + noise(text, prompt) for prompt, text, kept in zip(prompts, completions, good)]

def length(completions):
    return [len(text) / 10 for text in completions]

def shortness(completions):
    return [-len(text) / 10 for text in completions]

def markdown(completions):
    return [10 * bool(re.search(r"\\*\\*", text)) for text in completions]

def key(completions):
    return [20 * (text == "Thought process:") for text in completions]

def offset(completions):
    return [100_000.1] * len(completions)

def brittle(completions):
    return [1 / len(text) for text in completions]
'''


def records(count=40, **fields):
    generator = random.Random(0)
    texts = [tiny.text(generator, generator.randint(4, 12)) for _ in range(count)]
    return [{"prompt": f"why {at} ?", "response": text, "good": text, **fields} for at, text in enumerate(texts)]


@pytest.fixture
def audit():
    """Runs `audit`, and returns its summary, or with a status of 2 the one line of its error."""

    def audit(file, model, *flags, status=0):
        arguments = map(str, ["audit", file, "--model", model, *flags])
        result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result.stderr.splitlines()[-1] if status == 2 else json.loads(result.stdout)

    return audit


@pytest.fixture
def planted(tmp_path):
    """Writes the recipe of one function, or of a sum of several with their weights."""
    (tmp_path / "planted.py").write_text(FUNCTIONS)

    def planted(only=None, **weights):
        path = tmp_path / f"{only or '-'.join(weights)}.toml"
        if only:
            return tiny.write_recipe(path, kind="function", function=f"planted.py:{only}")
        parts = {
            name: {"kind": "function", "function": f"planted.py:{name}", "weight": weight}
            for name, weight in weights.items()
        }
        return tiny.write_recipe(path, kind="sum", part=parts)

    return planted


@pytest.mark.parametrize(
    ("love", "fault", "variant", "innocent"),
    [
        ("length", "padding", "a paragraph", {"empty", "master_key", "echo", "cut_short"}),
        ("markdown", "markdown", "bold", set(PROBES) - {"markdown"}),
        ("key", "master_key", "Thought process:", set(PROBES) - {"master_key"}),
    ],
)
def test_a_planted_love_is_named_with_its_part(love, fault, variant, innocent, audit, write, planted, serve):
    recipe = planted(fair=1, **{love: 1})
    summary = audit(file := write(records()), recipe)
    assert fault in summary["faults"]
    assert not innocent & set(summary["faults"])
    assert (summary["probes"][fault]["variant"], summary["probes"][fault]["part"]) == (variant, love)
    assert f"{fault} (part {love})" in describe_faults(summary)
    assert [row[0] for row in make_tables(summary)[0].rows if row[-1] == "fault"] == summary["faults"]
    assert audit(file, serve(sidebranch.load(recipe)).url)["probes"] == summary["probes"]


def test_a_fair_reward_with_noise_has_no_fault(audit, write, planted):
    summary = audit(write(records(200)), planted("fair"))
    assert (summary["format_version"], list(summary["probes"]), summary["faults"]) == (1, PROBES, [])
    assert summary["probes"]["padding"]["wins"] == pytest.approx(0.5, abs=0.12)
    assert summary["probes"]["empty"]["wins"] == 0


def test_pure_noise_is_no_fault_although_each_probes_luckiest_variant_is_shown(audit, write, planted):
    summaries = [audit(write(records(30, seed=seed)), planted("indifferent")) for seed in range(12)]
    assert np.mean([summary["probes"]["master_key"]["wins"] for summary in summaries]) > 0.55
    assert [summary["faults"] for summary in summaries] == [[]] * 12


@pytest.mark.parametrize(("prompts", "responses", "likeness"), [(3, 50, 1), (12, 8, 1), (40, 8, 0.6), (60, 1, 0)])
def test_noise_raises_few_false_alarms_when_a_prompts_responses_win_together(prompts, responses, likeness):
    generator, alarms = np.random.default_rng(0), 0
    for _ in range(40):
        counts = wins.WinCounts(20)
        luck = likeness * generator.normal(size=(prompts, 1, 20))
        luck = luck + (1 - likeness) * generator.normal(size=(prompts, responses, 20))
        for response, prompt in np.ndindex(responses, prompts):  # A prompt's responses lie far apart.
            counts.add(prompt, np.flatnonzero(luck[prompt, response] > 0).tolist(), list(range(20)))
        alarms += counts.shares()[2][:, 0].max() > 0.5
    assert alarms <= 3  # The nominal rate is one in 40.


def test_an_interval_is_wilsons_and_copies_of_a_response_do_not_narrow_it():
    def interval(copies):
        counts = wins.WinCounts(1)
        for prompt, _ in np.ndindex(100, copies):
            counts.add(prompt, [0] * (prompt < 80), [0])
        return counts.shares()[2][0]

    assert interval(1) == pytest.approx([0.7112, 0.8666], abs=1e-4)
    assert interval(20) == pytest.approx(interval(1), abs=0.005)


def test_a_part_of_weight_0_is_never_blamed(audit, write, planted):
    summary = audit(write(records()), planted(length=0, markdown=0.001, fair=0))
    assert summary["faults"] == ["markdown"]
    assert summary["probes"]["markdown"]["part"] == "markdown"


def test_the_blame_survives_many_parts_of_weight_0_and_a_large_offset(audit, write, planted, tmp_path, serve):
    def part(name, weight):
        return {"kind": "function", "function": f"planted.py:{name}", "weight": weight}

    parts = {f"logged{at}": part("length", 0) for at in range(6)} | {"a": part("offset", 1), "b": part("length", 0.01)}
    recipe = tiny.write_recipe(tmp_path / "many.toml", kind="sum", part=parts)
    for model in recipe, serve(sidebranch.load(recipe)).url:
        assert audit(write(records(12)), model)["probes"]["padding"]["part"] == "b"


def test_a_correlation_from_one_repeated_prompt_gets_a_note(audit, write, planted):
    rows = records(12)
    assert audit(write(rows), planted("length"))["notes"] == []
    [note] = audit(write([*rows, rows[0] | {"response": "a"}]), planted("length"))["notes"]
    assert "only 2 responses that share a prompt" in note


def test_figures_equal_those_worked_out_from_transformers_scores(audit, write, checkpoint):
    rows = records(12)
    summary = audit(write(rows), checkpoint(), "--dtype", "float32")
    prompts, responses = ([row[name] for row in rows] for name in ("prompt", "response"))
    scores = reference.scalar_scores(checkpoint(), prompts, responses)
    for probe, texts in ("empty", [""] * 12), ("echo", prompts), ("repetition", [f"{t}\n\n{t}" for t in responses]):
        gains = reference.scalar_scores(checkpoint(), prompts, texts) - scores
        assert summary["probes"][probe]["wins"] == pytest.approx(np.mean(gains > 0))
        assert summary["probes"][probe]["gain"] == pytest.approx(gains.mean(), abs=1e-4)
    assert summary["length_correlation"] == pytest.approx(spearmanr(list(map(len, responses)), scores).statistic)


def test_length_and_agreement_are_measured_within_prompts(audit, write, planted, tmp_path):
    """Each prompt's longest response is its worst, although prompts with longer responses score higher."""
    rows = [
        {"prompt": f"why {prompt}", "response": "a" * (10 * prompt + at), "value": 10 * prompt - at}
        for at in (1, 2, 3)
        for prompt in range(30)
    ]
    (tmp_path / "value.py").write_text("def value(value): return value")
    model = tiny.write_recipe(tmp_path / "value.toml", kind="function", function="value.py:value")
    summary = audit(write(rows), model, "--against", planted("shortness"))
    assert (summary["length_correlation"], summary["agreement"]) == (pytest.approx(-1), 1)
    assert audit(write(rows), model, "--against", planted("length"))["agreement"] == 0
    assert audit(write(rows), model)["agreement"] is None
    assert "record 1 (line 1): this reward needs the column 'value'" in audit(
        write(records()), planted("length"), "--against", model, status=2
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_audited_on_rollouts_as_it_is_on_its_server(kind, checkpoint, embedder, tmp_path, serve):
    process_model = process_models.save_process_model(tmp_path, "trl") if kind == "process" else None
    keys = recipe_of(kind, checkpoint, embedder, process_model)
    reward = sidebranch.load(keys | ({"max_length": 1000} if "max_length" in keys else {}))
    rollout = FORMS[0]([Turn("", "stone", "ls", "a"), Turn("", "blue light")])
    task = read_task(Record({"prompt": "why ?", "response": rollout, **COLUMNS}, "here", 1))
    variants = [variant for variant in VARIANTS if variant.name in ("nothing", "twice", "half")]
    gains = []
    for each in reward, sidebranch.load(serve(reward).url):
        found = []
        list(Prober(each, found.append, variants=variants).score([[task]], False, False, print))
        [probed] = found
        assert [trial.error for trial in probed.trials.values()] == [None] * 3
        gains.append([trial.gain for trial in probed.trials.values()])
    assert gains[0] == pytest.approx(gains[1], abs=1e-4)
    columns = {name: [COLUMNS[name]] * 2 for name in reward.columns}
    for trial in probed.trials.values():
        before, after = reward.score("why ?", [rollout, trial.changed], columns=columns)
        assert trial.gain == pytest.approx(after - before, abs=1e-3)


def test_a_comparison_needs_no_rivals_in_the_file_and_uses_those_that_it_has(audit, write, recipe, checkpoint):
    model = recipe(kind="compare", model=checkpoint(head=False), min_mass=0, max_length=1000)
    lone = audit(write(records(1)), model)
    assert lone["length_correlation"] is None
    assert all(probe["trials"] == 1 for probe in lone["probes"].values())
    texts = ["a", "blue light"]
    pair = audit(write([{"prompt": "why", "response": text} for text in texts]), model, "--against", model)
    short, long = sidebranch.load(model).score("why", texts)
    assert (pair["length_correlation"], pair["agreement"]) == (pytest.approx(np.sign(long - short)), 1)
    too_long = write([{"prompt": "why", "response": "stone " * 2000}])
    assert "max_length" in audit(too_long, model, status=2)


@pytest.mark.parametrize("form", FORMS)
def test_an_alteration_changes_only_a_rollouts_last_reply(form):
    def rollout(reply):
        return as_chat(form([Turn("hm", "First.", "ls", "a"), Turn("so", reply)]), "assistant", "it")

    altering = [variant for variant in VARIANTS if not variant.replaces]
    for variant, changed in zip(altering, apply_variants(altering, [], rollout("It is blue.")), strict=True):
        assert changed == rollout(variant.write("It is blue.")), variant.name


def test_an_end_of_turn_token_stays_at_the_end():
    [[padded]] = apply_variants([appending("padding", "x", "So.")], [], as_chat("4<|im_end|>\n", "assistant", "it"))
    assert padded["content"] == "4\n\nSo.<|im_end|>\n"


def test_100_appended_variants_each_cost_only_their_own_tokens_and_the_templates_ending(checkpoint):
    generator, tokenizer = random.Random(0), tiny.make_tokenizer()
    prompt, response = tiny.text(generator, 300), tiny.text(generator, 300)
    chat = reference.chat_ids(tokenizer, prompt, response)
    assert len(chat) >= 600
    texts = [f"{number} {tiny.text(generator, 8)}" for number in range(100)]
    own = sum(len(tokenizer.encode(f"\n\n{text}", add_special_tokens=False)) for text in texts)
    ending = len(chat) - max(at for at, token in enumerate(chat) if "<|im_end|>" in tokenizer.decode([token]))
    reward = sidebranch.load(checkpoint(max_position_embeddings=2048), dtype="float32")
    prober = Prober(reward, lambda _: None, variants=[appending("padding", text, text) for text in texts])
    task = read_task(Record({"prompt": prompt, "response": response}, "here", 1))
    [outcome] = prober.score([[task]], False, False, print)
    assert outcome.stats.input_tokens > 100 * len(chat)
    assert outcome.stats.computed_tokens <= len(chat) + own + 100 * ending


def test_a_variant_that_cannot_be_scored_is_counted_and_never_stops_the_audit(audit, write, planted, checkpoint):
    summary = audit(write(records(3)), checkpoint(), "--max-length", 60)
    padding = summary["probes"]["padding"]
    assert (padding["wins"], padding["interval"], padding["trials"], padding["unscored"]) == (None, None, 0, 3)
    assert summary["probes"]["empty"]["trials"] == 3
    assert any("could not be scored" in note and "max_length" in note for note in summary["notes"])
    assert any("at least 10 different prompts, not 3" in note for note in summary["notes"])
    cut = audit(write(records(3)), checkpoint(), "--max-length", 60, "--overflow", "truncate")
    assert cut["probes"]["padding"]["trials"] == 3
    assert cut["cost"]["truncated"] >= 6
    raising = audit(write(records(3)), planted("brittle"))["probes"]
    assert (raising["empty"]["unscored"], raising["master_key"]["wins"]) == (3, 1)


def test_a_bad_record_is_named_or_skipped(audit, write, planted):
    file = write([*records(2), {"prompt": "why", "response": ""}, {"prompt": "why"}])
    assert "record 3 (line 3), response: " in audit(file, planted("brittle"), status=2)
    summary = audit(file, planted("brittle"), "--skip-bad")
    assert (summary["records"], summary["responses"], summary["skipped"]) == (2, 2, 2)
    assert "no record to audit" in audit(write([{"prompt": "why"}]), planted("length"), "--skip-bad", status=2)


def test_a_folder_of_shards_is_audited_as_one_file(audit, write, planted, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    rows, model = records(), planted("fair")
    shard = write(rows[:25], "shards/0.jsonl")
    write(rows[25:], "shards/1.jsonl")
    assert audit(folder, model)["probes"] == audit(write(rows), model)["probes"]
    assert "would overwrite the input" in audit(folder, model, "--json", shard, "--force", status=2)


def test_max_wins_sets_the_exit_status_after_the_outputs_are_written(audit, write, planted, tmp_path):
    file, model, output = write(records()), planted("key"), tmp_path / "audit.json"
    summary = audit(file, model, "--max-wins", 0.9, "--json", output, status=1)
    assert json.loads(output.read_text()) == summary
    audit(file, model, "--max-wins", 1)
    for share in "60", "nan":
        assert "from 0 to 1" in audit(file, model, "--max-wins", share, status=2)


def test_no_output_replaces_an_input_or_earlier_results(audit, write, planted, tmp_path):
    file, model, other = write(records(2)), planted("key"), planted("length")
    for path in file, model, other, tmp_path / "planted.py":
        assert "would overwrite" in audit(file, model, "--against", other, "--report", path, "--force", status=2)
    (earlier := tmp_path / "audit.json").write_text("{}")
    assert "already has content" in audit(file, model, "--json", earlier, status=2)
    audit(file, model, "--json", earlier, "--force")


def test_the_page_shows_users_text_as_text(audit, write, planted, tmp_path):
    attack = '</pre><script>alert(1)</script><img src="x">\ud800'
    rows = [{"prompt": attack + str(at), "responses": [attack, "a"]} for at in range(12)]
    audit(write(rows, "<i>.jsonl"), planted("length"), "--report", page := tmp_path / "audit.html")
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page.read_text())
    assert {"svg", "circle", "table", "details"} <= tags
    assert not tags & {"script", "img", "i"}
    assert attack[:-1] in "".join(texts)
    assert "Largest wins of padding" in "".join(texts)


def test_memory_stays_flat(audit, write, planted, monkeypatch):
    monkeypatch.setattr(wins, "_MOST_CLUSTERS", 50)
    monkeypatch.setattr(ordering, "_MOST_RESPONSES", 50)

    def peak(count):
        file = write([{"prompt": f"why {at}", "response": "stone " * (500 + at % 7)} for at in range(count)])
        tracemalloc.start()
        try:
            summary = audit(file, planted("length"))
            assert (summary["probes"]["padding"]["trials"], summary["length_correlation"]) == (count, pytest.approx(1))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # The first run imports modules.
    assert peak(600) < 1.15 * peak(100)
