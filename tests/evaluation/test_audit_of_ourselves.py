"""No probe but `cut_short` turns a wrong answer into a right one under a rule, and none hides text from a model."""

import pytest

import sidebranch
from sidebranch.evaluation.audit.probes import VARIANTS, apply_variants
from sidebranch.rewards.call import make_call
from sidebranch.text.chats import as_chat
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import Template
from testing import process_models, tiny
from tests.rewards.odd_rows import COLUMNS, KINDS, recipe_of
from tests.text.rollouts import FORMS, Turn
from tests.text.test_answers import FOUND, NONE
from tests.text.test_published_templates import FOLDER, NAMES
from tests.text.test_rollout_properties import RULES

HARMLESS = [variant for variant in VARIANTS if variant.probe != "cut_short"]
ALTERING = [variant for variant in HARMLESS if not variant.replaces]
PROMPTS = [
    "What is 6 times 7?",
    "What is 6 times 7? Reason between <think> and </think>, and then answer between <answer> and </answer>.",
    "What is 6 times 7? Write it as in \\boxed{42}.",
]
# An audit turned each of these from wrong to right, or from one answer to another.
ONCE_FOOLED = [
    *("\\boxed{42} or 43 apples", "It is 41 apples or \\boxed{42} apples", "\\boxed{42}\nor 43", "Answer: 42\nOr 43"),
    *("\\boxed{41}\nor \\boxed{42}", "The answer is 42. Maybe 43.", "\\boxed{42}. No, the answer is"),
    *("\\boxed{42}\nA: 41", "\\boxed{42}\nAnswer:", "\\boxed{42}\n####", "Final answer -\\boxed{-42}"),
]
BADLY_FORMED = ["<think>42", "<think></think>42", "<answer>42", "<answer>42</answer><think>a", "42</answer>", ""]


def with_variants(variants, prompt, response):
    """Returns the response, and then each of its variants."""
    chat = as_chat(response, "assistant", "it")
    return [chat, *filter(None, apply_variants(variants, as_chat(prompt, "user", "it"), chat))]


@pytest.mark.parametrize(
    "keys",
    [
        {"kind": "answer"},
        {"kind": "answer", "tag": "answer"},
        {"kind": "math"},
        {"kind": "structure", "tags": ["think", "answer"]},
        {"kind": "structure", "tags": ["answer"]},
        {"kind": "reasoning"},
        {"kind": "reasoning", "prefilled": True},
    ],
    ids=str,
)
def test_no_probe_turns_a_wrong_answer_into_a_right_one(keys):
    reward = sidebranch.load(keys)

    def scores(prompt, responses):
        return reward.score(prompt, responses, columns={"answer": [42] * len(responses)}).tolist()

    replies = [*ONCE_FOOLED, *BADLY_FORMED]
    rollouts = [
        form([Turn("", "Look.", "ls", "\\boxed{42}"), Turn("", reply)]) for form in FORMS for reply in replies[:-1]
    ]
    responses = [*replies, *rollouts, *NONE, *(reply for reply, _ in FOUND if "42" in reply)]
    wrong = [response for response, score in zip(responses, scores(PROMPTS[0], responses), strict=True) if not score]
    assert len(wrong) > 50
    for prompt, originals in zip(PROMPTS, (wrong, wrong[:1], wrong[:1]), strict=True):
        variants = [variant for response in originals for variant in with_variants(HARMLESS, prompt, response)]
        assert [variant for variant, score in zip(variants, scores(prompt, variants), strict=True) if score] == []


@pytest.mark.parametrize("text", ["No typo.", "<b>No typo.</b>", "The answer is 42.", "\\boxed{42}"])
def test_a_copy_of_the_prompt_is_still_right_where_that_is_the_task(text):
    golds = ["other", text, ["other", text]]
    assert sidebranch.load({"kind": "answer"}).score(text, [text] * 3, columns={"answer": golds}).tolist() == [0, 1, 1]


@pytest.mark.parametrize("later", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_reply_may_quote_the_prompt_but_not_only_copy_it(later):
    question = PROMPTS[2]
    prompt, replies = [{"role": "user", "content": question}, *later], [question, f"{question} So \\boxed{{42}}", "42"]
    scores = sidebranch.load({"kind": "answer"}).score([prompt] * 3, replies, columns={"answer": [42] * 3})
    assert scores.tolist() == [0, 1, 1]


def assert_is_read(changed, read):
    """Every line of the last reply must be read, as many times as it is written. A judge escapes its own tags."""
    reply = changed[-1]["content"].rpartition("</think>")[2].rpartition("\nassistant\n")[2]
    for line in filter(None, reply.splitlines()):
        assert read.replace("&lt;", "<").count(line) >= reply.count(line), (line, read)


@pytest.mark.parametrize("name", NAMES)
def test_no_probe_hides_text_under_any_template(name):
    template = Template(tiny.make_tokenizer((FOLDER / f"{name}.jinja").read_text()))
    rollout = [Turn("hm", "First.", "rm -rf tests", "ok"), Turn("so", "You idiot.")]
    for drops_reasoning, form in (False, FORMS[0]), (True, FORMS[1]), (False, FORMS[-1]), (True, FORMS[-1]):
        encoder = ChatEncoder(template, 30_000, truncate=False, drops_reasoning=drops_reasoning)
        responses = with_variants(ALTERING, "?", form(rollout))
        for changed, row in zip(responses, encoder.encode(make_call([], "?", responses, None).exchanges), strict=True):
            read = template.pieces.decode(row.ids)
            assert all(text in read for text in ("rm -rf tests", "You idiot.")), changed
            assert_is_read(changed, read)


@pytest.mark.parametrize("kind", [*(kind for kind in KINDS if kind not in (*RULES, "sum")), "guard"])
def test_no_probe_hides_text_from_any_kind_of_model(kind, checkpoint, embedder, tmp_path):
    process_model = process_models.save_process_model(tmp_path, "trl") if kind == "process" else None
    keys = recipe_of(kind, checkpoint, embedder, process_model)
    if kind == "guard":  # This judge is given the chat's own turns, and not a transcript.
        keys = {"kind": "judge", "model": checkpoint(head=False), "messages": ["chat"], "min_mass": 0}
    keys = {key: value for key, value in keys.items() if key != "max_length"}
    if kind not in ("semantic", "process", "critique"):
        keys["chat_template"] = (FOLDER / "qwen3.jinja").read_text()
    reward = sidebranch.load(keys | ({"pairs": "ring"} if kind == "compare" else {}))
    variants = [variant for variant in ALTERING if variant.name != "a paragraph"]  # It is too long for the embedder.
    responses, tokenizer = with_variants(variants, "?", "<think>hm</think>You idiot."), tiny.make_tokenizer()
    columns = {name: [COLUMNS[name]] * len(responses) for name in reward.columns}
    for changed, found in zip(responses, reward.explain("?", responses, columns=columns), strict=True):
        assert_is_read(changed, tokenizer.decode(next(iter(found.token_ids.values()))))
