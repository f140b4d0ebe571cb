"""Runs in verl's environment. Each score that a trainer receives is compared with transformers' or OpenRLHF's.

Usage: python -m trainers.check OPENRLHF_PYTHON VERIFIERS_PYTHON
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sidebranch
import sidebranch.verl
from testing import reference, servers, tiny
from testing.decisions import option_masses
from trainers import agents, in_verl, in_verl_agents
from trainers.agent_models import right_scores, save_model
from trainers.documented import documented
from trainers.in_trl import check_trl
from trainers.report import Report
from trainers.samples import IS_RIGHT, PROMPTS, RESPONSES

# Like Qwen's, this template writes a newline after EOS, which a rollout does not include.
_TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|im_end|>{{ '\\n' }}")
_FUNCTION = "reward.custom_reward_function"
_KEY = "check-key"


@dataclass(frozen=True)
class Subject:
    folder: Path
    model: Path  # the reward model, whose tokenizer the policy also uses
    scores: NDArray[np.float64]
    scalar_url: str
    sum_url: str  # a server of the model's score plus the answer rule, which needs the API key


def check_verl(subject: Subject, report: Report) -> None:
    def run(*overrides: str, yaml: str = "{}", **options: Any) -> list[Any]:
        return in_verl.score(in_verl.configure(subject.model, overrides, yaml), subject.folder, **options)

    url, scores, flags = subject.scalar_url, subject.scores, documented("text", _FUNCTION, subject.scalar_url).split()
    report.compare("verl, with the docs' YAML", run(yaml=documented("yaml", "custom_reward_function", url)), scores)
    report.compare("verl, with the docs' command line", run(*flags), scores)
    report.compare("verl's DAPO manager", run(*flags, "reward.reward_manager.name=dapo"), scores)

    by_file = (f"{_FUNCTION}.path={sidebranch.verl.__file__}", f"{_FUNCTION}.name=compute_score")
    in_process = f"+{_FUNCTION}.reward_kwargs={{model: {subject.model}, device: cpu, overflow: truncate}}"
    report.compare("verl, with compute_score and the model in its process", run(*by_file, in_process), scores)
    rule = f"+{_FUNCTION}.reward_kwargs={{model: {{kind: answer, tag: answer}}}}"
    report.compare("verl, with a rule's keys in its config", run(*flags[:2], rule), IS_RIGHT)
    keyed = (*flags[:2], f"+{_FUNCTION}.reward_kwargs={{model: '{subject.sum_url}', api_key: {_KEY}}}")
    report.compare("verl, with a served sum", run(*keyed), scores + IS_RIGHT)
    report.compare("verl's log of that sum's part", run(*keyed, key="reward/correct"), IS_RIGHT)

    settings = ("enable=true", f"model_path={subject.model}", "rollout.name=vllm")
    classified = run(*(f"reward.reward_model.{each}" for each in settings), server=url.removeprefix("http://"))
    report.compare("verl's client of vLLM's /classify", classified, scores)


def check_openrlhf(python: str, subject: Subject, report: Report) -> None:
    def run(job: str, *arguments: object) -> Any:
        return _run_apart(python, "in_openrlhf", subject.folder / f"{job}.json", job, *arguments)

    trained = run("train", subject.model, subject.folder)
    for name in ("intermediate", "final"):
        reward = sidebranch.load(subject.folder / name, device="cpu", dtype="float32")
        report.compare(f"OpenRLHF's {name} checkpoint", reward.score(PROMPTS, RESPONSES), trained)

    with servers.in_a_thread(reward) as server:
        urls = (subject.scalar_url, subject.sum_url.replace("//", f"//user:{_KEY}@"), server.url)
        whole, cut, summed, summed_cut, from_trained, _ = run(
            "roll_out", subject.model, *(f"{url}/get_reward" for url in urls)
        )
    report.compare("OpenRLHF's rewards", whole["reward"], subject.scores)
    report.compare("OpenRLHF's scores", whole["scores"], subject.scores)
    report.compare("OpenRLHF, with the model that it trained", from_trained["reward"], trained)
    report.compare("OpenRLHF, with a sum, labels and a key", summed["reward"], subject.scores + IS_RIGHT)
    logged = [logs.get("correct") for logs in summed["extra_logs"]]
    report.compare("OpenRLHF's log of that sum's part", logged, IS_RIGHT)
    # The server puts back the BOS that was cut off, and the newline that follows EOS.
    bos, newline = map(tiny.make_tokenizer().encode, (tiny.BOS, "\n"))
    cut_scores = reference.head_values(subject.model, [bos + ids + newline for ids in cut["observation_tokens"]])
    report.compare("OpenRLHF, with prompts cut on the left", cut["reward"], cut_scores)
    report.compare("OpenRLHF, with a sum on those", summed_cut["reward"], cut_scores + IS_RIGHT)


def check_verl_agents(model: Path, policy: Path, url: str, folder: Path, report: Report) -> None:
    """`url` serves the model's score plus the answer rule."""
    flags = [*in_verl_agents.SETTINGS, *documented("text", _FUNCTION, url).split()]

    def run(*overrides: str) -> dict[str, Any]:
        return in_verl_agents.roll_out(in_verl.configure(policy, [*flags, *overrides]), folder)

    report.compare("verl's tool agent, with a rule on its flat rollouts", run()["reward/correct"], agents.IS_RIGHT)
    with_messages = documented("text", "agent_loop_config_path").split()
    output, rollouts = run(*with_messages), agents.rollouts()
    scores = right_scores(model, rollouts, output["tools"][0])  # verl orders a schema's keys in its own way.
    report.compare("verl's tool agent, with its real messages", output["rm_scores"], scores + agents.IS_RIGHT)

    # verl keeps no message for the turn that reaches the limit. In one script, that turn is still a call.
    output = run(*with_messages, "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2")
    report.compare("verl's tool agent, with a limit on turns", output["reward/correct"], [1, 0, 0, 0, 1])


def check_agents(verifiers_python: str, folder: Path, report: Report) -> None:
    model, policy = save_model(folder / "agent_model", head=True), save_model(folder / "policy", head=False)
    check_trl(model, policy, folder, report)
    parts = {"model": {"kind": "scalar", "model": model}, "correct": {"kind": "answer", "tag": "answer"}}
    with servers.in_a_thread(sidebranch.load({"kind": "sum", "part": parts}, device="cpu")) as server:
        check_verl_agents(model, policy, server.url, folder, report)
        rewards = _run_apart(verifiers_python, "in_verifiers", folder / "verifiers.json", server.url)
    report.compare("verifiers, with the docs' task", rewards, right_scores(model, agents.rollouts()) + agents.IS_RIGHT)


def check_decision_judge(verifiers_python: str, folder: Path, report: Report) -> None:
    model = tiny.save(folder / "judge", tiny.make_model(head=False), tiny.make_tokenizer())
    with servers.in_a_thread(sidebranch.load({"kind": "judge", "model": model, "min_mass": 0}, device="cpu")) as server:
        graded = _run_apart(verifiers_python, "in_decision_judge", folder / "decisions.json", server.url)
    masses = [option_masses(model, each["request"])["grade"] for each in graded]
    expected = [np.average(np.linspace(0, 1, len(levels)), weights=levels) for levels in masses]
    report.compare("verifiers' DecisionJudge, with the docs' settings", [each["score"] for each in graded], expected)


def _run_apart(python: str, module: str, result: Path, *arguments: object) -> Any:
    """Runs one of these modules in another environment, and returns the JSON that it writes."""
    subprocess.run(list(map(str, [python, "-m", f"trainers.{module}", result, *arguments])), check=True, timeout=900)
    return json.loads(result.read_text())


def main(openrlhf_python: str, verifiers_python: str) -> int:
    print(", ".join(f"{name} {version(name)}" for name in ("verl", "trl", "sidebranch", "transformers", "torch")))
    report = Report()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny.save(folder / "model", tiny.make_model(num_hidden_layers=2), tiny.make_tokenizer(_TEMPLATE))
        parts = {"model": {"kind": "scalar", "model": model}, "correct": {"kind": "answer", "tag": "answer"}}
        summed = sidebranch.load(tiny.write_recipe(folder / "sum.toml", part=parts, kind="sum"), device="cpu")
        with (
            servers.as_a_command(model, "--device", "cpu", "--overflow", "truncate") as scalar_server,
            servers.in_a_thread(summed, api_key=_KEY) as sum_server,
        ):
            scores = reference.scalar_scores(model, PROMPTS, RESPONSES)
            subject = Subject(folder, model, scores, scalar_server.url, sum_server.url)
            check_verl(subject, report)
            check_openrlhf(openrlhf_python, subject, report)
        check_agents(verifiers_python, folder, report)
        check_decision_judge(verifiers_python, folder, report)
    print(f"{report.passed} passed, {report.failed} failed")
    return int(report.failed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
