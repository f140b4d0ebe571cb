"""Runs in verifiers' environment. Its own `DecisionJudge`, set up as the docs show, grades responses on our server.

Usage: python -m trainers.in_decision_judge RESULT_FILE URL
"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from trainers.documented import documented
from trainers.samples import PROMPTS, RESPONSES


async def grade(url: str) -> list[dict[str, Any]]:
    """Returns each score, with the request that verifiers sent for it."""
    names: dict[str, Any] = {}
    exec(documented("python", "DecisionJudge", url, "questions.md"), names)
    graded = []
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True):
        trace = mock.Mock()
        result = await names["judge"].evaluate(trace=trace, question=prompt, response=response)
        graded.append({"score": result.parsed, "request": trace.record_judge_call.call_args.kwargs["request"]})
    return graded


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asyncio.run(grade(sys.argv[2]))))
