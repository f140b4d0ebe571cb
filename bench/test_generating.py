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
from sidebranch.benchmark.baselines.generating import generate
from sidebranch.benchmark.baselines.scoring import Tokens, TransformersScorer, load_model
from sidebranch.benchmark.timing import score_cold, speed_up, time_rounds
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
def test_branches(kind, backbones, tokenizer, scalar_model, other_backbone, tmp_path, race):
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

    def run_peer(write, score=scorer.score):
        new = write(encode(tokenizer, job, [[branch.instruction for branch in BUILT_IN]] * 4, is_prompt=True))
        assert new == [explanation.token_ids[name][-32:] for explanation in expected for name in NAMES]
        texts = iter(tokenizer.batch_decode(new, skip_special_tokens=True))
        turns = [["\n\n".join(f"{name}: {next(texts).strip()}" for name in NAMES)] for _ in job.responses]
        scores = score([Tokens(ids) for ids in encode(tokenizer, job, turns)])
        within(scores, [explanation.score for explanation in expected]).require()

    peers, groups = {name: partial(run_peer, write) for name, write in plain.items()}, [(plain, TARGETS[kind])]
    if kind == "prompted":
        peers["KV reused by hand"] = partial(
            run_peer,
            lambda rows: generate_reusing_kv(model, rows, len(NAMES), **options)[0],
            partial(score_reusing_kv, scorer.models[0], job.prompts, batched=True),
        )
        groups.append((["KV reused by hand"], None))
    race.run(reward, job, peers)
    race.report(f"five {kind} branches, {backbones}")
    race.judge(*groups)


def test_critique(tokenizer, scalar_model, tmp_path, race):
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
    def expert():
        critiques, cache = generate_reusing_kv(model, open_chats(), samples, **options)
        endings = torch.tensor([[critique[-1], tokenizer.eos_token_id] for critique in critiques])
        return critiques, scorer.models[0].score(model.model(endings, cache=cache).last_hidden_state[:, -1])[:, 0]

    critiques, scores = expert()
    within(scores.numpy(), score_closed(open_chats(), critiques)).require()
    race.run(reward, job, {"generate, then score": plain, "KV reused by hand": expert})
    race.report(f"critique, K = {samples}")
    race.judge((["generate, then score"], 4), (["KV reused by hand"], None))


def test_five_branches_cost_less_than_one_critique_of_as_many_tokens(
    scalar_model, other_backbone, tmp_path, report, pytestconfig
):
    """Five branches of 32 tokens decode side by side, where one greedy critique takes 160 steps."""
    job = PATTERNS["structural"].make(1)
    rewards = {
        "scalar": load(scalar_model),
        "structural, one backbone": load(structural_recipe(tmp_path, scalar_model)),
        "structural, two models": load(structural_recipe(tmp_path, other_backbone)),
        "critique": load(critique_recipe(tmp_path, scalar_model, 160, samples=1)),
    }
    runs = {name: partial(score_cold, reward, job) for name, reward in rewards.items()}
    time_rounds(runs, 1)  # This warms up, and fills the counts.
    scalar, one_backbone, two_models, critique = (reward.stats for reward in rewards.values())
    assert one_backbone.generated_tokens == two_models.generated_tokens == critique.generated_tokens == 4 * 160
    assert scalar.computed_tokens < one_backbone.computed_tokens < two_models.computed_tokens

    times = time_rounds(runs, pytestconfig.getoption("--rounds"))
    costs = (f"{name} {median(times[name]):.2f} s, {speed_up(times['scalar'], times[name])}" for name in times)
    report(f"cost: {'; '.join(costs)}")
    assert speed_up(times["structural, one backbone"], times["structural, two models"]).ratio > 1
    assert speed_up(times["structural, one backbone"], times["critique"]).ratio > 1
