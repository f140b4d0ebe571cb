"""The tags and special tokens with which model families delimit reasoning, tool calls, tool results and turns."""

import re

THINK = "think"
OPENING, CLOSING = f"<{THINK}>", f"</{THINK}>"
CALL_TAG, RESULT_TAG = "tool_call", "tool_response"
# Some chat templates split a message at these tags and drop part of its text, such as all before </think>.
SPLITTING_MARKERS = (OPENING, CLOSING, "<|channel>", "<channel|>", "<|channel|>")
_BAR, _SPACE = "\uff5c", "\u2581"  # DeepSeek spells its special tokens with these characters.
# The end-of-turn and padding tokens of common model families. All are listed because the policy that wrote a response
# may be of another family than the reward model.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<pad>", "[PAD]", "</s>", "<|END_OF_TURN_TOKEN|>"),
    f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>",
)
ANY_SPECIAL = re.compile(rf"<[|{_BAR}][^<>]{{1,40}}>\Z")
SPECIAL_ENDINGS = ("|>", f"{_BAR}>")


def may_have_markers(text: str) -> bool:
    """A fast substring check: False means that the text has no tool call tag, tool result tag or turn header."""
    if "tool" in text or "TOOL" in text or "function" in text or "assistant" in text or "\nmodel\n" in text:
        return True
    return "<" in text and ("<|" in text or _BAR in text or "_of_turn>" in text)


_ANALYSIS, _FINAL = (rf"<\|channel\|>{channel}<\|message\|>" for channel in ("analysis", "final"))
_HARMONY_TURN = r"<\|start\|>assistant"
# The (opening, closing) regexes of a reasoning block: <think>, then the formats of Magistral, Gemma-4 and gpt-oss.
_BLOCKS = [
    (OPENING, CLOSING),
    (r"\[THINK\]", r"\[/THINK\]"),
    (r"<\|channel>(?:thought\n?)?", r"<channel\|>"),
    (f"(?:{_HARMONY_TURN})?{_ANALYSIS}", rf"<\|end\|>(?!{_HARMONY_TURN}{_ANALYSIS})(?:{_HARMONY_TURN})?(?:{_FINAL})?"),
]
_TURN_BLOCKS = [
    *_BLOCKS,
    (f"(?:{_HARMONY_TURN})?(?={_FINAL})", _FINAL),
    ("analysis", r"assistantfinal|assistant(?=commentary|(?:analysis)? to=)"),
]
# The number of the regex group in OPENS_BLOCK that matches gpt-oss's reasoning when it was decoded without special
# tokens, as in "analysis...assistantfinal".
DECODED_HARMONY = len(_TURN_BLOCKS)
OPENS_BLOCK = re.compile(rf"\s*+(?:{'|'.join(f'({opening})' for opening, _ in _TURN_BLOCKS)})")
BLOCK_CLOSINGS = [re.compile(closing) for _, closing in _TURN_BLOCKS]
ENDS_IN_OPENING = re.compile(rf"(?:{'|'.join(opening for opening, _ in _BLOCKS)})\s*+\Z")
ANY_CLOSING = re.compile("|".join(closing for _, closing in _BLOCKS))
STARTS_SENTENCE = re.compile(r"[A-Z][a-z']*+[:,]? [\w\"']")

# The (opening, closing) regexes of a tool call, for each model family. Prose may mention <tool_call> or
# <function_calls>, so those two tags match only if something like a call follows.
_CALLS = [
    (rf"<{CALL_TAG}>(?=\s{{0,4}}(?:[{{\[<]|[\w.-]{{1,64}}\s?<(?:arg_|/{CALL_TAG})))", f"</{CALL_TAG}>"),
    (r"<function_calls>(?=\s{0,4}(?:<|[\w.]{1,64}\())", "</function_calls>"),
    (r"<\|tool_call>", r"<tool_call\|>"),
    (r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"),
    (
        rf"<{_BAR}(?:tool{_SPACE}calls{_SPACE}begin{_BAR}|DSML{_BAR} ?\w*calls)>",
        f"<{_BAR}tool{_SPACE}calls{_SPACE}end{_BAR}>",
    ),
    (r"\[TOOL_CALLS\]|<\|python_tag\|>| to=functions\.", r"<\|call\|>"),
]
OPENS_CALL = re.compile("|".join(opening for opening, _ in _CALLS))
CLOSES_CALL = re.compile("|".join(closing for _, closing in _CALLS))


def _header(roles: str) -> str:
    """Returns a regex for the special tokens that open a turn of one of these roles, such as <|im_start|>user."""
    return (
        rf"(?:<\|im_end\|>\n?)?<\|im_start\|>(?:{roles})(?:\n|<\|im_sep\|>)"
        rf"|(?:<\|eo[tm]_id\|>)?<\|start_header_id\|>(?:{roles})<\|end_header_id\|>"
        rf"|(?:<turn\|>\n|<end_of_turn>\n)?(?:<\|turn>|<start_of_turn>)(?:{roles})\n"
        rf"|(?:<\|end(?:_message)?\|>\n?)?<[|{_BAR}](?:message_)?(?i:{roles})[|{_BAR}]>"
    )


_RESULT_OPENING = (
    rf"<\|?tool_(?:response|result|output)(?:_start\|)?>|\[TOOL_RESULTS\]|<{_BAR}tool{_SPACE}output{_SPACE}begin{_BAR}>"
)
_RESULT_CLOSING = (
    r"</tool_(?:response|result|output)>|<\|?tool_response(?:_end)?\|>|\[/TOOL_RESULTS\]"
    rf"|<{_BAR}tool{_SPACE}outputs?{_SPACE}end{_BAR}>"
)
_ENVIRONMENT_HEADER = (
    _header("user|tool|ipython|environment|observation")
    + r"|<\|start\|>(?:user|tool)\b|(?:<\|start\|>)?functions\.[\w.-]{1,64} to=assistant"
)
_POLICY_HEADER = _header("assistant|model") + f"|{_HARMONY_TURN}"
# If a rollout is decoded without special tokens, only the role names remain of its turn headers. Prose may contain
# those words too, so the reader of a rollout accepts a line "user" only if a line "assistant" follows later.
_ENVIRONMENT_NAME = r"\n(?:user|tool|environment)\n(?!assistant\n)|(?<=[}\])])ipython\n\n"
_POLICY_NAME = r"\n(?:assistant|model)\n|(?<![ _-])assistant(?:\n\n|final|(?=analysis))"
_THEN_RESULT = rf"\s{{0,4}}(?:{_RESULT_OPENING})"


def _compiled(pattern: str, start: str) -> re.Pattern[str]:
    """Compiles a pattern whose every match begins with `start`, which is tested first to pass over other text quickly.

    A search holds the GIL throughout, so a slow one in a long response would stall a server's other requests.
    """
    return re.compile(f"(?={start})(?:{pattern})")


_TURN_START = r"[<\[\n]|functions\.|ipython|assistant"
# These two regexes find the tool's and user's text in a rollout that is one string. Such text lies either between two
# turn headers, or between tags such as <tool_response> and </tool_response>.
BETWEEN_TURNS = _compiled(
    rf"(?P<opening>(?:{_ENVIRONMENT_HEADER}|{_ENVIRONMENT_NAME})(?:{_THEN_RESULT})?)"
    rf"|(?:(?:{_RESULT_CLOSING})\s{{0,4}}?)?(?:{_POLICY_HEADER}|{_POLICY_NAME})",
    _TURN_START,
)
BETWEEN_TAGS = _compiled(
    rf"(?P<opening>{_RESULT_OPENING})|(?:{_RESULT_CLOSING})(?:\s{{0,4}}?(?:{_POLICY_HEADER}|{_POLICY_NAME}))?",
    r"[<\[]",
)
# Matches the start of a tool's or a user's text that needs no closing tag, as at the end of a truncated rollout.
OPENS_RESULT = _compiled(
    rf"{_ENVIRONMENT_HEADER}|(?:{_ENVIRONMENT_NAME}){_THEN_RESULT}|(?<=</{CALL_TAG}>){_THEN_RESULT}",
    f"{_TURN_START}|(?<=>)",
)
