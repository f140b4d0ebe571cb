"""Generate-then-score beside transformers and PEFT, from text to scores, with a cold prefix cache."""

from functools import partial
from statistics import median

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import sidebranch
from bench.models import (
    CRITIQUE_OPENING,
    MODEL,
    OTHER_MODEL,
    critique_recipe,
    save_with_random_head,
    structural_recipe,
)
from performance.figures import Figure
from sidebranch.benchmark.baselines.generating import generate
from sidebranch.benchmark.baselines.scoring import Tokens, TransformersScorer, load_model
from sidebranch.benchmark.comparison import Comparison, alternate
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, exactly
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.structural.branches import BUILT_IN
from testing import tiny
from testing.baselines import generate_by_adapter, generate_reusing_kv, score_reusing_kv

NAMES = [branch.name for branch in BUILT_IN]
TARGETS = {"prompted": 4, "lora": 1.5, "activated": 3}

load = partial(sidebranch.load, device="cpu")


def encode(tokenizer, job, turns, is_prompt=False, closed=True):
    """Returns the token ids of each response with each of its further user turns."""
    chats = [
        [{"role": role, "content": text} for role, text in (("user", prompt), ("assistant", response), ("user", turn))]
        for prompt, response, further_turns in zip(job.prompts, job.responses, turns, strict=True)
        for turn in further_turns
    ]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=is_prompt)
    return tokenizer([text if closed else text[: text.rindex(tiny.END)] for text in texts])["input_ids"]


@pytest.fixture(scope="module")
def tokenizer():
    return Checkpoint(MODEL).tokenizer


@pytest.fixture(scope="module")
def other_backbone(tmp_path_factory):
    return save_with_random_head(tmp_path_factory.mktemp("other"), OTHER_MODEL, tokenizer_of=MODEL)


def save_adapters(kind, folder, tokenizer):
    """Saves a LoRA of rank 16 on every matmul for each branch. An activated one starts at its instruction."""
    for seed, branch in enumerate(BUILT_IN):
        invocation = tokenizer.encode(branch.instruction)[:4] if kind == "activated" else None
        tiny.save_adapter(folder / branch.name, MODEL, seed, 0.3, r=16, alora_invocation_tokens=invocation)
    return {name: {"adapter": folder / name} for name in NAMES}


@pytest.mark.parametrize(
    ("kind", "backbones"), [("prompted", "one backbone"), *((kind, "two models") for kind in TARGETS)]
)
def test_branches(kind, backbones, tokenizer, scalar_model, other_backbone, tmp_path, race, report):
    job, folder = PATTERNS["structural"].make(1), scalar_model if backbones == "one backbone" else other_backbone
    adapters = save_adapters(kind, tmp_path, tokenizer) if kind != "prompted" else None
    reward = load(structural_recipe(tmp_path, folder, branch=adapters))
    expected, options = reward.explain(job.prompts, job.responses), {"do_sample": False, **exactly(32)}
    scorer = TransformersScorer.load([Checkpoint(folder)])
    model = load_model(AutoModelForCausalLM, Checkpoint(MODEL))
    if kind == "prompted":
        plain = {"one generate": partial(generate, model, **options)}
    else:
        model = peft.PeftModel.from_pretrained(model, tmp_path / NAMES[0], NAMES[0])
        for name in NAMES[1:]:
            model.load_adapter(tmp_path / name, name)
        plain = {
            "one generate, mixed adapters": partial(generate, model, adapter_names=NAMES * 4, **options),
            "one generate for each adapter": partial(generate_by_adapter, model, names=NAMES, **options),
        }

    def run_baseline(write, score=scorer.score):
        new = write(encode(tokenizer, job, [[branch.instruction for branch in BUILT_IN]] * 4, is_prompt=True))
        assert new == [explanation.token_ids[name][-32:] for explanation in expected for name in NAMES]
        texts = iter(tokenizer.batch_decode(new, skip_special_tokens=True))
        turns = [["\n\n".join(f"{name}: {next(texts).strip()}" for name in NAMES)] for _ in job.responses]
        return score([Tokens(ids) for ids in encode(tokenizer, job, turns)])

    baselines = {name: partial(run_baseline, write) for name, write in plain.items()}
    reuse = {}
    if kind == "prompted":
        reuse["KV reused by hand"] = partial(
            run_baseline,
            lambda rows: generate_reusing_kv(model, rows, len(NAMES), **options)[0],
            partial(score_reusing_kv, scorer.models[0], job.prompts, batched=True),
        )
    comparison = race(reward, job, baselines | reuse)
    comparison.agreement().require()
    row = "one_backbone" if backbones == "one backbone" else kind
    report.add_speed_ups("generating", row, comparison, plain=(plain, TARGETS[kind]), reuse=(reuse, None))


def test_critique(tokenizer, scalar_model, tmp_path, race, report):
    job, opening, samples = PATTERNS["critique"].make(1), CRITIQUE_OPENING, 8
    reward = load(critique_recipe(tmp_path, scalar_model, 64, samples))
    model = load_model(AutoModelForCausalLM, Checkpoint(MODEL))
    scorer = TransformersScorer.load([Checkpoint(scalar_model)])
    scorer.models[0].config.pad_token_id = None  # The head reads the closing token.
    options = {"do_sample": True, "temperature": 0.5, "top_k": 0, **exactly(64)}
    open_chats = partial(encode, tokenizer, job, [[opening] * samples] * 2, closed=False)

    [first, _] = reward.explain(job.prompts, job.responses)
    assert first.token_ids["critique_0"][:-65] == open_chats()[0]
    within(list(first.parts.values()), scorer.score([Tokens(ids) for ids in first.token_ids.values()])).require()

    def score_closed(rows, critiques):
        closed = ([*row, *critique, tokenizer.eos_token_id] for row, critique in zip(rows, critiques, strict=True))
        return scorer.score(list(map(Tokens, closed)))

    def plain():
        rows = open_chats()
        return score_closed(rows, generate(model, rows, **options))

    @torch.inference_mode()
    def reusing_kv():
        critiques, cache = generate_reusing_kv(model, open_chats(), samples, **options)
        endings = torch.tensor([[critique[-1], tokenizer.eos_token_id] for critique in critiques])
        return critiques, scorer.models[0].score(model.model(endings, cache=cache).last_hidden_state[:, -1])[:, 0]

    critiques, scores = reusing_kv()
    within(scores.numpy(), score_closed(open_chats(), critiques)).require()
    # Each side samples its own critiques, so the timed rounds' scores are not comparable.
    comparison = race(reward, job, {"plain": plain, "reuse": reusing_kv})
    report.add_speed_ups("generating", "critique", comparison, plain=(["plain"], 4), reuse=(["reuse"], None))


def test_five_branches_cost_less_than_one_critique_of_as_many_tokens(
    scalar_model, other_backbone, tmp_path, report, rounds
):
    """Five branches of 32 tokens decode side by side, where one greedy critique takes 160 steps."""
    job = PATTERNS["structural"].make(1)
    rewards = {
        "scalar": load(scalar_model),
        "one_backbone": load(structural_recipe(tmp_path, scalar_model)),
        "two_models": load(structural_recipe(tmp_path, other_backbone)),
        "critique": load(critique_recipe(tmp_path, scalar_model, 160, samples=1)),
    }
    runs = {name: partial(score_cold, reward, job) for name, reward in rewards.items()}
    alternate(runs, 1)  # Warm up, and count the tokens.
    scalar, one_backbone, two_models, critique = (reward.stats for reward in rewards.values())
    assert one_backbone.generated_tokens == two_models.generated_tokens == critique.generated_tokens == 4 * 160
    assert scalar.computed_tokens < one_backbone.computed_tokens < two_models.computed_tokens

    results = alternate(runs, rounds)
    for name, each in results.items():
        cost = Figure.speed_up(Comparison(results["scalar"], results), [name])
        report.add("costs", name, seconds=Figure(median(each.seconds), "s"), cost=cost)
    for name in ("two_models", "critique"):
        cost = Figure.speed_up(Comparison(results["one_backbone"], results), [name], at_least=1)
        report.add("costs", name, over_one_backbone=cost)
