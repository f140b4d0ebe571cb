"""Where a verdict is read, and the trial by which a judge that gives none is refused."""

from functools import lru_cache

from sidebranch.errors import ModelError
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.judging.choices import Choices, NoVerdictError
from sidebranch.rewards.trial import plain_trial
from sidebranch.runtime.job import Job
from sidebranch.text.markers import CLOSING, OPENING
from sidebranch.text.template import Template

_CELL = "The response is correct."  # This does as a rubric, as a reference, and as a template's column.


def is_open(text: str) -> bool:
    return text.rfind(OPENING) > text.rfind(CLOSING)


@lru_cache(maxsize=64)
def closing_of(template: Template) -> str:
    """Returns what closes the block of reasoning that the template opens for a reply, if it opens one.

    Reasoning may well start with Yes or A, so the choices' probability would not show a verdict that is read there.
    """
    if not is_open(cue := template.after_prompt()):
        return ""
    return f"\n{CLOSING}\n\n" if cue.endswith("\n") else CLOSING


def check_answers(judge: Evaluator, choices: Choices) -> None:
    """Refuses a judge that has no verdict on a plain question. It leaves no trace in the counts or the cache."""
    if not choices.min_mass:
        return
    with Job(judge.engine, is_counted=False) as job:
        results = judge.evaluate(plain_trial(judge.columns, judge.traits, cell=_CELL, count=2), job)
    judge.engine.reset(free_memory=True)
    errors = [result.error for result in results.values()]
    if all(isinstance(error, NoVerdictError) for error in errors):
        raise ModelError(f"{judge.source}: on a plain trial question, {errors[0]}")
