"""What `sidebranch bench` measures: each workload alone and beside its peer, gathered in the bench JSON."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

from sidebranch.api.records import as_one_call
from sidebranch.benchmark.beside_peer import measure_beside_peer
from sidebranch.benchmark.ceilings import Work, measure_ceilings
from sidebranch.benchmark.figures import FORMAT_VERSION
from sidebranch.benchmark.machine import describe_machine
from sidebranch.benchmark.measuring import make_trace, measure_alone
from sidebranch.benchmark.shapes import SHAPES, save_shape, template_texts
from sidebranch.benchmark.subject import Subject, default_workloads, detect_kind, open_subject
from sidebranch.benchmark.workloads import PATTERNS, Workload
from sidebranch.data.fields import check_mappings
from sidebranch.data.files import Reader
from sidebranch.data.tasks import Task
from sidebranch.errors import InputError, ResponseError
from sidebranch.runtime.placement import choose_placement
from sidebranch.text.chats import well_formed

_FILE = "file"  # the name of the workload that holds the user's records


@dataclass(frozen=True)
class BenchRun:
    """One run of `sidebranch bench`. The fields are its flags."""

    workloads: Sequence[str]  # keys of PATTERNS
    file: str | None
    reader: Reader
    tasks: Sequence[Task]  # the file's records
    prompts: int | None
    rounds: int
    peer: bool
    save_trace: Callable[[bytes], object] | None

    def measure(self, options: dict[str, Any], say: Callable[[str], object]) -> dict[str, Any]:
        """Returns the bench JSON of the reward that `load(**options)` gives. `say` is told of the progress."""
        results: dict[str, Any] = {}
        ceilings = None
        with ExitStack() as folders:
            opened = cache(lambda has_head: folders.enter_context(_opened(options, self.tasks, has_head)))
            names = [*self.workloads, *[_FILE] * bool(self.tasks)] or default_workloads(detect_kind(opened(True)[0]))
            for name in names:
                say(f"Measuring {name}")
                arguments, title = opened(name not in ("judge", "compare"))  # A judge has no reward head.
                subject = open_subject(arguments, PATTERNS.get(name))
                check_mappings(self.reader, subject.reward.columns)
                placement, settings = subject.setup.placement, _settings(subject)
                ceilings = ceilings or measure_ceilings(placement)
                results[name] = self._measure_workload(name, subject, ceilings, is_first=not results)
                if self.peer and "peer" not in results[name]:
                    say("sidebranch: note: transformers has no plain equal of this reward to compare with")
                del subject  # The next workload loads the weights again.
                gc.collect()
        assert ceilings is not None
        return {
            "format_version": FORMAT_VERSION,
            "model": title,
            **describe_machine(placement),
            "settings": settings,
            "ceilings": {"operations_per_second": ceilings.operations, "bytes_per_second": ceilings.bytes},
            "workloads": results,
        }

    def _measure_workload(self, name: str, subject: Subject, ceilings: Work, is_first: bool) -> dict[str, Any]:
        try:
            job = self._make_job(name, subject)
            figures = measure_alone(subject, job, self.rounds, ceilings)
        except ResponseError as error:
            places = [f"{task.record.place}, {label}" for task in self.tasks for label in task.labels]
            place = places[error.index] if name == _FILE else f"the workload {name}"
            raise InputError(f"{place}: {error.cause}") from None
        if is_first and self.save_trace:
            self.save_trace(make_trace(subject, job))
        if self.peer and (peer_figures := measure_beside_peer(subject, job, self.rounds)):
            figures["peer"] = peer_figures
        return figures

    def _make_job(self, name: str, subject: Subject) -> Workload:
        columns = subject.reward.columns
        if name == _FILE:
            description = f"{len(self.tasks):,} records of {Path(str(self.file)).name}"
            return Workload(description, *as_one_call(self.tasks, columns))
        prompts = self.prompts or PATTERNS[name].default_prompts(subject.setup.placement.device.type)
        return PATTERNS[name].make(prompts, columns, subject.max_words)


def _settings(subject: Subject) -> dict[str, Any]:
    placement = subject.setup.placement
    return {
        "device": str(placement.device),
        "dtype": str(placement.dtype).removeprefix("torch."),
        "backend": placement.backend,
        "kernels": placement.ops.__name__.rpartition(".")[2],  # type: ignore[attr-defined]
        **{key: getattr(subject.setup.options, key) for key in ("streams", "graphs", "memory_limit")},
    }


@contextmanager
def _opened(options: dict[str, Any], tasks: Sequence[Task], has_head: bool) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the arguments of `load` and the model's title. A shape's folder lasts as long as the block."""
    disable_progress_bar()
    shape = next((name for name in SHAPES if name.lower() == options["model"].lower()), None)
    if shape is None or os.path.exists(options["model"]):
        yield options, options["model"]
        return
    texts = template_texts()
    turns = (turn for task in tasks for chat in (task.prompt, *task.responses) for turn in chat)
    texts += [well_formed(turn.get("content") or "") for turn in turns]
    device = choose_placement(*(options[key] or "auto" for key in ("device", "dtype", "backend"))).device
    with tempfile.TemporaryDirectory(prefix="sidebranch-") as folder:
        save_shape(shape, Path(folder), texts, device, has_head)
        yield options | {"model": folder}, f"{shape}, with random weights"
