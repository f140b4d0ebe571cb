"""Short, plain calls, which show whether a reward can score at all, and on what scale."""

from collections.abc import Iterable
from dataclasses import replace

from sidebranch.rewards.call import Call, OnError, make_call
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Exchanges, TextForm

_PROMPT = "What is 2 + 2?"
_RESPONSES = ("4", "It is 5.", "I do not know.", "no no no no")
_CELL = "4"


def plain_trial(
    columns: Iterable[str], traits: Traits, form: TextForm = TextForm.CHAT, cell: str = _CELL, count: int = 4
) -> Call:
    cells = {name: [cell] * count for name in columns}
    return make_call(cells, _PROMPT, _RESPONSES[:count], cells, traits=traits, form=form, on_error=OnError.REPORT)


def trial_like(row: Call) -> Call:
    """Returns the trial's responses with the prompt and the columns of a call of one row."""
    count = len(_RESPONSES)
    call = row.select([0] * count)
    return replace(
        call,
        exchanges=Exchanges(call.exchanges.prompts, list(_RESPONSES), call.exchanges.variables),
        ids=range(count),
        explain=False,
        on_error=OnError.REPORT,
        errors={},
        prompt_errors=dict.fromkeys(range(count), error) if (error := row.prompt_errors.get(row.ids[0])) else {},
        given=row.given and row.given.for_trial(row.given.selected(row.given.prompts)[0], _RESPONSES),
        ranks=None,
        cuts=(),
    )
