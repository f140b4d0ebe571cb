"""The base class of the runners, which execute one model's plans and own its streams, CUDA graphs and memory."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sidebranch.errors import InputError, ModelError, Retry, RowError, one_line
from sidebranch.models.model import Model, not_finite
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import (
    AnyReadout,
    Generation,
    Ints,
    Readout,
    Request,
    Stopping,
    TopLogProbs,
    split_keys,
)
from sidebranch.planning.scheduler import Plan, Scheduler, UnsharedScheduler
from sidebranch.planning.step import Outputs, Phase, StepPlan
from sidebranch.runtime.graphs import Capture, CaptureError, Forward, Graphed, check_graphs_are_safe, return_free_memory
from sidebranch.runtime.memory import Allowance, halve, keep_freed_activations
from sidebranch.runtime.offloading import Weights
from sidebranch.runtime.placement import gains_from_bfloat16
from sidebranch.runtime.staging import Inputs, download, upload
from sidebranch.runtime.streams import Launch, Streams, conflict
from sidebranch.tracing import named

_Result = TypeVar("_Result")

_STEPS_IN_FLIGHT = 2  # on each stream


@dataclass(frozen=True)
class Resources:
    """What a runner may use of its device."""

    device: torch.device
    dtype: torch.dtype
    streams: Streams
    allowance: Allowance
    new_capture: Callable[[], Capture] | None = None  # None disables CUDA graphs.


@dataclass
class Counts:
    """A model's work so far, from which a benchmark derives its FLOPs and memory traffic."""

    steps: int = 0
    computed_tokens: int = 0
    earlier_keys: int = 0  # the number of keys before each computed token, summed over the tokens
    read_rows: int = 0
    logit_rows: int = 0

    def add(self, plan: Plan) -> None:
        read_rows = logit_rows = len(plan.tokens)
        if isinstance(plan, StepPlan):
            read_rows = len(plan.tokens if Readout.MEAN in plan.reads else plan.read_rows)
            logit_rows = sum(len(reads.rows) for readout, reads in plan.reads.items() if readout.uses_logits)
        self.steps += 1
        self.computed_tokens += len(plan.tokens)
        self.earlier_keys += int(plan.positions.sum())
        self.read_rows += read_rows
        self.logit_rows += logit_rows


@dataclass(frozen=True)
class Step:
    """A plan that has been launched."""

    plan: Plan
    number: int
    inputs: Launch  # The upload. Holding it keeps the copy stream from reusing the inputs' memory before the step runs.
    launch: Launch

    @property
    def urgency(self) -> tuple[bool, int]:
        """Sorts the steps for the host to wait on: decode steps first, since they are short, and then the oldest."""
        return self.plan.phase is not Phase.DECODE, self.number


class ModelRunner(ABC):
    """Runs one model. A subclass chooses the budget, the arrays that go to the device, and the forward pass."""

    scheduler_type: type[Scheduler] = Scheduler
    stopping: Stopping | None = None  # set only for a model that generates
    path = Model.path
    ranks = 1  # The number of devices that the model is split over. If several, child processes hold its weights.

    def __init__(self, name: str, vocabulary: int, parts: tuple[str, ...], resources: Resources, model: object) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self.lm_head_size = vocabulary  # Some models predict fewer tokens than they can read.
        self.resources = resources
        self.parts = parts  # the names of the reward head's extra outputs, which follow the score
        self.counts = Counts()
        self.budget: Budget | None = None  # None while the runner's memory is released
        self._longest_allowed = 0
        self._in_flight: dict[Phase, deque[Step]] = {phase: deque() for phase in Phase}
        self._weights = Weights(model)
        self._longest = 0  # the sequence length that the budget was chosen for
        self._halvings = 0  # how often the budget was halved after running out of memory
        # A step may still run after its call returns, so wait for it before the runner's tensors are freed.
        weakref.finalize(self, resources.streams.drain).atexit = False

    @property
    def gains_from_bfloat16(self) -> bool:
        return self.path == Model.path and gains_from_bfloat16(self.resources.device, self.resources.dtype)

    @property
    def fault(self) -> str | None:
        """Why the runner can never run another step, or None if it can."""
        return None

    def share_weights(self, owner: "ModelRunner") -> None:
        """Notes that this model's layers are those of `owner`, so that they leave and rejoin the device together."""
        owner._weights.models += self._weights.models
        self._weights = owner._weights

    def add_memory(self, size: int) -> None:
        """Raises the model's share of `memory_limit` by that of another reward, which uses this runner too."""
        allowance = self.resources.allowance
        assert allowance.limit is not None
        larger = replace(allowance, limit=allowance.limit + size * allowance.models)
        self.resources = replace(self.resources, allowance=larger)

    @abstractmethod
    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        """Sizes the steps and the cache for a sequence of `longest` tokens, or raises an `InputError`."""

    def prepare(self, plan: Plan) -> Inputs:
        """Returns the arrays that a step needs on the device, as nested tuples. By default it needs none."""
        return ()

    @abstractmethod
    def forward(self, plan: Plan, inputs: Any) -> dict[AnyReadout, Tensor]:
        """Runs a step without a host sync. `inputs` is what `prepare` returned, with its arrays on the device."""

    def allocate(self, budget: Budget) -> None:
        self.budget = budget
        if self.resources.device.type == "cpu":
            keep_freed_activations()

    def make_room(self, plan: Plan) -> None:
        """Allocates memory for the slots that the scheduler has handed out, if the model has a pool."""
        return

    def check(self, request: Request | Generation) -> int:
        """Refuses a request that could never run, and returns the slots that it needs. Any thread may call it."""
        check_vocabulary(self.name, self.vocabulary, request.tokens)
        slots = len(request.tokens)
        if isinstance(request, Generation):
            if self.stopping is None:
                raise ValueError(f"{self.name} was not loaded to generate")
            slots = self.stopping.slots_for(slots)
        elif request.targets is not None and len(request.targets):
            check_vocabulary(self.name, self.vocabulary, request.targets)
            self._check_lm_head(request.readout, request.targets)
        if slots > self._longest_allowed:
            self.choose_budget(slots, free_bytes=None)
            self._longest_allowed = slots
        return slots

    def _check_lm_head(self, readout: AnyReadout, targets: Ints) -> None:
        size = self.lm_head_size
        if (token := targets.max()) >= size:
            raise InputError(f"has token id {token}, but {self.name} predicts only {size} tokens")
        if isinstance(readout, TopLogProbs) and readout.k > size:
            raise InputError(f"top_k is {readout.k}, but {self.name} predicts only {size} tokens")

    @property
    def shares_prefixes(self) -> bool:
        return self.scheduler_type is not UnsharedScheduler

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a request can continue any cached prefix. Recurrent layers continue only from a saved state."""
        return self.scheduler_type is Scheduler

    def current_budget(self) -> Budget:
        """Returns the budget, or a cautious guess at it while the runner's memory is released."""
        return self.budget or self.choose_budget(1, free_bytes=None)

    def must_grow(self, slots: int) -> bool:
        return self.budget is not None and self.budget.cache_tokens < slots

    def start(self, longest: int) -> Scheduler:
        """Returns a scheduler with an empty cache. Restores any weights and memory that were released."""
        if self.budget is None:
            self._longest = longest
            with self._recovering():
                self._run_now(self._weights.bring_back)
                self._run_now(partial(self.allocate, self._fit_budget(longest)))
        assert self.budget is not None
        return self.scheduler_type(self.budget, self.stopping)

    def extend(self, scheduler: Scheduler, longest: int) -> bool:
        """Enlarges the cache for a longer sequence. Returns False if the runner must restart with a new budget."""
        old = scheduler.budget
        new = self._fit_budget(longest)
        shrinks = new.step_tokens < old.step_tokens or new.decode_rows < old.decode_rows or new.states < old.states
        if shrinks or not self.shares_prefixes:
            return False
        budget = replace(old, cache_tokens=new.cache_tokens)
        self.enlarge(budget)
        self._longest = longest
        scheduler.extend(budget)
        return True

    def enlarge(self, budget: Budget) -> None:
        """Takes a budget that differs from the current one only in its larger cache."""
        self.resources.streams.drop_graphs()  # The graphs' input buffers are sized by the budget.
        self.budget = budget

    @property
    def free_phases(self) -> list[Phase]:
        return [phase for phase, steps in self._in_flight.items() if len(steps) < _STEPS_IN_FLIGHT]

    @property
    def oldest_steps(self) -> list[Step]:
        return [steps[0] for steps in self._in_flight.values() if steps]

    def launch(self, plan: Plan) -> None:
        """Starts a step. On a GPU the call returns at once, so that the next step is planned while this one runs."""
        self.counts.add(plan)
        with self._recovering():
            self.make_room(plan)
            step = self.submit(plan)
        self._in_flight[plan.phase].append(step)

    def submit(self, plan: Plan) -> Step:
        """Queues a step's inputs and its forward pass on the streams. The pools must have room for it."""
        streams = self.resources.streams

        def run() -> dict[AnyReadout, Tensor]:
            return {readout: download(values) for readout, values in self.forward(plan, inputs.result).items()}

        if self.resources.new_capture:
            check_graphs_are_safe()
        inputs = streams.copy.submit(partial(upload, self.prepare(plan), self.resources.device))
        with named(f"{plan.phase.name.lower()} step"):
            launch = streams.compute[plan.phase].submit(run, [inputs, *self._conflicts(plan)])
        return Step(plan, self.counts.steps, inputs, launch)

    def collect(self) -> Iterator[tuple[Plan, Outputs]]:
        """Yields the steps that have ended, each with its values."""
        for steps in self._in_flight.values():
            while steps and steps[0].launch.ready():
                step = steps.popleft()
                yield step.plan, {readout: values.numpy() for readout, values in step.launch.result.items()}

    def not_finite(self) -> RowError:
        """Returns the result of a request on which the model gives NaN or infinity."""
        return not_finite(self.name, self.resources.dtype)

    def drain(self) -> None:
        """Waits for the steps in flight, and throws their values away."""
        self.resources.streams.drain()
        for steps in self._in_flight.values():
            steps.clear()

    def release(self) -> None:
        """Frees the memory at once, even if a traceback still refers to it. The runner must be drained."""
        self.budget = None
        self.resources.streams.drop_graphs()
        self._return_free_memory()

    def finish_release(self, moves_weights: bool) -> None:
        """Completes a `release` that the user asked for, and optionally moves the weights to the host.

        Earlier out-of-memory errors are forgotten, since more memory may be free when the next budget is chosen.
        """
        self._halvings = 0
        if moves_weights:
            self._run_now(self._weights.move_to_host)
            self._return_free_memory()

    def close(self) -> None:
        """Ends any processes that the runner started, without waiting for the garbage collector."""
        return

    def free_bytes(self) -> int | None:
        """Returns the free memory of the runner's GPU, or None on a CPU."""
        device = self.resources.device
        self._return_free_memory()  # After a trainer's step, torch has cached most of the GPU's memory.
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None

    def _return_free_memory(self) -> None:
        if self.resources.device.type == "cuda":
            return_free_memory()  # Other libraries, and our next budget, go by the driver's count of free memory.

    def _fit_budget(self, longest: int) -> Budget:
        budget = self.choose_budget(longest, self.free_bytes())
        for _ in range(self._halvings):
            budget = halve(budget, longest, self.shares_prefixes)
        return budget

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Turns a failed graph capture or an out-of-memory error into a `Retry`, with eager or smaller steps."""
        try:
            yield
        except CaptureError as error:
            self.drain()  # The step's inputs must outlive the kernels that it has launched.
            self.resources = replace(self.resources, new_capture=None)
            slower = "runs without CUDA graphs from now on, which is slower for small steps"
            warnings.warn(f"{self.name}: {slower}, since a capture failed: {error}", stacklevel=1)
            raise Retry from None
        except torch.OutOfMemoryError as error:
            self.drain()
            if self.budget is None or halve(self.budget, self._longest, self.shares_prefixes) == self.budget:
                self._halvings = 0
                remedy = "free some of its memory, or lower max_length"
                cause = f"is out of memory, even in the smallest steps for {self._longest} tokens; {remedy}"
                raise ModelError(f"{self.name}: {self.resources.device} {cause}. {one_line(error)[:200]}") from None
            if not self._halvings:
                warnings.warn(f"{self.name}: ran out of memory, and goes on in smaller steps", stacklevel=1)
            self._halvings += 1
            raise Retry from None

    def _graphed(self, phase: Phase, forward: Forward, rows: int, buffers: Callable[[], Inputs]) -> Forward:
        """Wraps `forward` in CUDA graphs, if enabled. A graph is captured inside a step, on that step's stream."""
        if self.resources.new_capture is None:
            return forward
        graphs = self.resources.streams.graphs
        if (key := (id(self), phase)) not in graphs:
            graphs[key] = Graphed(forward, rows, buffers(), self.resources.new_capture())
        return graphs[key]

    def _conflicts(self, plan: Plan) -> list[Launch]:
        """Returns the steps on other streams that `plan` must wait for, since one writes a slot that the other uses."""
        others = (step for phase, steps in self._in_flight.items() if phase is not plan.phase for step in steps)
        return [step.launch for step in others if conflict(step.plan, plan)]

    def _run_now(self, work: Callable[[], _Result]) -> _Result:
        launch = self.resources.streams.compute[Phase.SCORE].submit(work)
        launch.wait()
        return cast(_Result, launch.result)


def join_top_log_probs(values: Tensor, top_values: Tensor, top_ids: Tensor, rows: Tensor) -> Tensor:
    """Returns the result of `TopLogProbs`, from `values`, [len(rows)], and each distinct row's top k, [reads, k]."""
    return torch.cat([values[:, None], top_values[rows], top_ids[rows].float()], 1)


def check_vocabulary(name: str, size: int, tokens: Ints) -> None:
    """Refuses an id past the embedding table, which on a GPU would cause a fatal device-side assert."""
    if tokens.max() >= size and (token := split_keys(tokens)[1].max()) >= size:
        raise InputError(f"has token id {token}, but {name} has only {size} embeddings")
