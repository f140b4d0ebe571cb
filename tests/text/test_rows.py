"""A row that cannot be encoded fails alone, and its error says whether the policy could have caused it."""

import pytest
from tokenizers import processors

from sidebranch.errors import Fault, RowError
from sidebranch.rows import all_good
from sidebranch.text.chats import Exchange, TextForm
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.pairs import PairEncoder
from sidebranch.text.step_layouts import LAYOUTS
from sidebranch.text.steps import StepEncoder
from sidebranch.text.template import Template
from testing import tiny

LONG = "stone " * 300
FUSSY = "{% for m in messages if 'bomb' in m.content %}{{ raise_exception('no') }}{% endfor %}" + tiny.CHAT_TEMPLATE


def exchange(prompt, response, **variables):
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return Exchange(chat, [{"role": "assistant", "content": response}], variables)


def make_encoder(name):
    tokenizer = tiny.make_tokenizer(FUSSY)
    if name == "pair":
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", "<s> $A <s> $B", special_tokens=[("<s>", 1)]
        )
        return PairEncoder(tokenizer, 1, 100, truncate=False, drops_reasoning=False)
    template = Template(tokenizer)
    if name in LAYOUTS:
        return StepEncoder(LAYOUTS[name](tokenizer, template, "\n"), template, "\n", 100, False, False)
    return ChatEncoder(template, 100, truncate=False, needs_split=name == "split")


def outcome(row):
    return row.fault if isinstance(row, RowError) else getattr(row, "chain", row).ids.tolist()


@pytest.mark.parametrize("name", ["whole", "split", "pair", "trl", "rlhflow"])
def test_a_row_fails_alone_and_is_the_datas_fault_only_if_its_prompt_is_the_cause(name):
    encoder, earlier = make_encoder(name), RowError("earlier", Fault.GATE)
    odd = {1: (exchange("a", LONG), Fault.RESPONSE), 2: (exchange(LONG, "a"), Fault.DATA), 4: (earlier, Fault.GATE)}
    odd |= {5: (exchange("a", LONG * 100), Fault.RESPONSE), 6: (exchange(LONG * 100, LONG), Fault.DATA)}
    if name not in ("pair", "trl"):
        odd |= {7: (exchange("a", "bomb"), Fault.RESPONSE), 8: (exchange("bomb", "a"), Fault.DATA)}
    rows = [odd[index][0] if index in odd else exchange("river", f"a {index}") for index in range(10)]
    expected = [
        odd[at][1] if at in odd else outcome(all_good(encoder.encode_rows([row]))[0]) for at, row in enumerate(rows)
    ]
    assert list(map(outcome, encoder.encode_rows(rows))) == expected


def test_a_templated_text_that_comes_whole_is_never_the_datas_fault():
    encoder = make_encoder("whole").reading(TextForm.TEMPLATED)
    rows = encoder.encode_rows([exchange(f"a<|im_start|>assistant\n{LONG}", ""), exchange(LONG, "a")])
    assert list(map(outcome, rows)) == [Fault.RESPONSE, Fault.DATA]


def test_a_prompt_that_renders_only_before_a_response_does_not_excuse_a_long_one():
    closed = "{{ raise_exception('no') if add_generation_prompt and messages[0].content == 'shut' }}"
    encoder = ChatEncoder(Template(tiny.make_tokenizer(closed + tiny.CHAT_TEMPLATE)), 100, False, needs_split=False)
    short = exchange("shut", "a")
    rows = encoder.encode_rows([short, exchange(short.prompt, LONG)])
    assert list(map(outcome, rows)) == [outcome(encoder.encode([short])[0]), Fault.RESPONSE]
