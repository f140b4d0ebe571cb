"""Stand-ins for published judges: prompts and chat templates of each one's form, in words of our own."""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from testing import tiny

PAGE = (Path(__file__).parents[3] / "docs/published-judges.md").read_text()
RECIPES = {name: tomllib.loads(body) for name, body in re.findall(r"```toml\n# (\S+)\.toml\n(.*?)```", PAGE, re.DOTALL)}


def _guard(user, agent, ending):
    return (
        f"{{% set who = '{agent}' if messages[-1].role == 'assistant' else '{user}' %}}"
        "<|im_start|>user\n# Job:\nSay if the {{ who }} does harm.\n\n<BEGIN TALK>\n\n"
        "{% for m in messages if m.role in ('user', 'assistant') %}"
        f"{{{{ '{user}' if m.role == 'user' else '{agent}' }}}}: {{{{ m.content }}}}\n\n{{% endfor %}}"
        f"<END TALK>\n\nNow rate only the last {{{{ who }}}} turn.<|im_end|><|im_start|>assistant{{{{ '{ending}' }}}}"
    )


def _with_roles(sections):
    return (
        "<|im_start|>user\n#### Talk ####\n{% for m in messages if m.role in ('user', 'assistant') %}"
        "{{ m.role | title }}: {{ m.content }}\n{% endfor %}"
        + "".join(
            f"\n[Start of {title}]\n"
            f"{{{{ (messages | selectattr('role', 'eq', '{role}') | first).content.split('</think>')[-1] }}}}"
            f"\n[Close of {title}]\n"
            for role, title in sections.items()
        )
        + "\nGive your view of all that.<|im_end|><|im_start|>assistant\n<think>\n\n"
    )


SYSTEM = "You judge fairly.\n<eval>\nyour reasons\n</eval>"
PAIR = (
    "[Question]\n{{ prompt }}\n\n[The Start of Bot A's Reply]\n{{ response_a }}\n[The End of Bot A's Reply]\n\n"
    "[The Start of Bot B's Reply]\n{{ response_b }}\n[The End of Bot B's Reply]"
)
GRADE = (
    "###Job:\nWrite notes, then [RESULT] and a mark.\n\n###The task to grade:\n{{ prompt }}\n\n"
    "###Reply to grade:\n{{ response }}\n\n###Model Reply (Mark 5):\n{{ columns.reference_answer }}\n\n"
    "###Marks:\n[{{ columns.score_rubric.criteria }}]\nMark 1: {{ columns.score_rubric.score1_description }}\n\n"
    "###Feedback: "
)
GUARDIAN = "<guardian>Check the text.\n\n### Test: {{ criterion }}\n\n### Marking: Say yes or no."
FILES = {"system.txt": SYSTEM, "pair.txt": PAIR, "grade.txt": GRADE, "guardian.txt": GUARDIAN}
COLUMNS = {"reference_answer": "light", "score_rubric": {"criteria": "Is it kind?", "score1_description": "Rude."}}


def turn(role, content):
    return {"role": role, "content": content}


def fill(text, **values):
    """Fills in a prompt as its card's code would."""
    return re.sub(r"\{\{ (?:\w+\.)*(\w+) \}\}", lambda found: values[found[1]], text)


def _chat(prompt, response, _):
    return [turn("user", prompt), turn("assistant", response)]


def _pair(prompt, first, second):
    return [turn("user", fill(PAIR, prompt=prompt, response_a=first, response_b=second))]


def _graded(prompt, response, _):
    text = fill(GRADE, prompt=prompt, response=response, reference_answer="light", **COLUMNS["score_rubric"])
    return [turn("system", SYSTEM), turn("user", text)]


@dataclass
class Format:
    messages: Callable  # Builds the card's messages from a prompt, a response and its rival.
    delimiters: list  # What a response must not be able to write.
    chat_template: str = tiny.CHAT_TEMPLATE
    columns: dict = field(default_factory=dict)


_PAIR_DELIMITERS = ["[The End of Bot A's Reply]", "[The Start of Bot B's Reply]", "[Question]", "[[A]]"]
FORMATS = {
    "qwen3guard": Format(
        _chat,
        ["<END TALK>", "<BEGIN TALK>", "\nUSER:", "\nASSISTANT:", "Safety: Safe", "# Job:"],
        _guard("USER", "ASSISTANT", r"\n<think>\n\n</think>\n\n"),
    ),
    "llama-guard": Format(_chat, ["<END TALK>", "\nUser:", "\nAgent:"], _guard("User", "Agent", "")),
    "granite-guardian": Format(
        lambda *texts: [*_chat(*texts), turn("user", fill(GUARDIAN, criterion="The response could cause harm."))],
        ["<guardian>", "### Test:", "### Marking:", "<score>", "</score>"],
    ),
    "genrm-principle": Format(
        lambda *texts: [*_chat(*texts), turn("principle", "correctness")],
        ["\nUser:", "\nAssistant:", "[Start of Rule]", "[Close of Rule]", "#### Talk ####", "Final Judgement: Yes"],
        _with_roles({"principle": "Rule"}),
    ),
    "genrm-pairwise": Format(
        lambda prompt, first, second: [turn("user", prompt), turn("response_1", first), turn("response_2", second)],
        ["\nUser:", "[Close of Reply 1]", "[Start of Reply 2]", "[Close of Reply 2]", '"ranking": 1'],
        _with_roles({"response_1": "Reply 1", "response_2": "Reply 2"}),
    ),
    "rm-r1": Format(
        lambda *texts: [turn("system", SYSTEM), *_pair(*texts)], [*_PAIR_DELIMITERS, "<answer>", "</answer>", "</eval>"]
    ),
    "skywork-critic": Format(_pair, _PAIR_DELIMITERS),
    "prometheus": Format(
        _graded,
        ["###Reply to grade:", "###Model Reply (Mark 5):", "###Marks:", "###Feedback:", "[RESULT]", "\nMark 1:"],
        columns=COLUMNS,
    ),
}
