"""Runs a job on many pairs, in helper processes: side by side, or one pair at a time."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from _torch_peer.drivers.interface.masking import Changes
from _torch_peer.drivers.interface.vendor import Vendor
from _torch_peer.errors import (
    DeadlineError,
    ErrorKind,
    HiddenGpuError,
    NoHelperError,
    PeerError,
    StalledError,
    kind_of,
)
from _torch_peer.helper import process, worker
from _torch_peer.helper.steps import Pace, Step, StepError, engine_trial, patience, preparation
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Deadline

Result = TypeVar("Result")

_TICK = 0.1


@dataclass
class Participant:
    """A GPU, and the helper that acts for it."""

    slot: int
    key: str
    #: The step that gives it a context and a buffer in some helper.
    preparation: Step
    environment: Changes = field(default_factory=dict)
    helper: process.Helper | None = None
    #: Why each engine that does not work even within this GPU does not.
    broken_engines: dict[str, str] = field(default_factory=dict)
    own_transfer_seconds: float = 0.0
    buffer_bytes: int = 0


class Needs(NamedTuple):
    """What a job asks of each GPU."""

    #: Its buffer gets the first of these that there is room for.
    buffer_sizes: Sequence[int]
    #: Each is first tried within the GPU.
    engines: Sequence[str]
    #: Whether one helper acts for all GPUs, and so for one pair at a time. Otherwise each has one.
    one_helper: bool = False
    #: Whether a context may take a GPU that is in an exclusive compute mode.
    may_take_exclusive: bool = False


class Batch(NamedTuple):
    """Steps for one GPU's helper to run in order."""

    gpu: Participant
    steps: Sequence[Step]


#: Given the accessor and the owner, it yields batches, each of which gives its steps' results.
#: It yields its own result once, may tidy up after that, and returns whether its helpers are sound.
Procedure = Callable[[Participant, Participant], Generator[Batch | Result, Any, bool]]
_Task = Generator[Batch, Any, None]


@dataclass
class _Running:
    task: _Task
    batch: Batch
    since: float
    results: list[Any] = field(default_factory=list)

    @property
    def step(self) -> Step:
        return self.batch.steps[len(self.results)]


class Scheduler(Generic[Result]):
    """GPUs are named by their position in `keys`. A pair in progress occupies both helpers."""

    def __init__(
        self,
        vendor: Vendor,
        keys: Sequence[str],
        environments: Sequence[Changes],
        deadline: Deadline,
        job: Procedure[Result],
        needs: Needs,
    ) -> None:
        self._vendor = vendor
        self._job = job
        self._needs = needs
        self._deadline = deadline
        self._gpus = []
        for slot, key in enumerate(keys):
            step = preparation(slot, vendor, key, needs.buffer_sizes, needs.may_take_exclusive)
            self._gpus.append(Participant(slot, key, step, environments[slot]))
        self._pending: dict[Pair, None] = {}
        self._suspect: set[Pair] = set()
        self._results: dict[Pair, Result | StepError] = {}
        self._idle: set[int] = set()
        self._running: dict[process.Helper, _Running] = {}
        self._retired: list[process.Helper] = []
        self._helpers_start = False
        # Seconds for which helpers have been watched. A pause of this process is not their fault.
        self._watched = self._last_start = 0.0
        self._last_look = time.monotonic()
        self._may_schedule = True

    def run(self, pairs: Sequence[Pair]) -> Generator[dict[Pair, Result | StepError], None, None]:
        """Yields what is new, several times a second. Pairs that the deadline cuts off get nothing.

        A pair gets a StepError if one of its GPUs could not be prepared.
        """
        self._pending = dict.fromkeys(pairs)
        last_wait = self._deadline.with_reserve(0.3)
        next_report = 0.0
        try:
            while last_wait.left() and (self._pending or self._running):
                while self._may_schedule:
                    self._may_schedule = False
                    self._schedule()
                self._wait(min(last_wait.left(), _TICK))
                if time.monotonic() >= next_report:
                    yield self._take_results()
                    next_report = time.monotonic() + _TICK
            self._interrupt()
        finally:
            helpers = [gpu.helper for gpu in self._gpus if gpu.helper]
            process.stop([*helpers, *self._retired], self._deadline.at_most(2.0))
        yield self._take_results()

    def _take_results(self) -> dict[Pair, Result | StepError]:
        results, self._results = self._results, {}
        return results

    def _schedule(self) -> None:
        one_helper = self._needs.one_helper
        for gpu in self._gpus:
            # One at first: if sys.executable is no Python, it should not run once for each GPU.
            may_start = (self._helpers_start and not one_helper) or not self._running
            if not gpu.helper and may_start and any(gpu.slot in pair for pair in self._pending):
                self._advance(self._prepare(gpu))
        if one_helper and self._running:
            return
        ready = [(a, b) for a in self._idle for b in self._idle if (a, b) in self._pending]
        for pair in sorted(ready, key=lambda pair: (pair in self._suspect, pair)):
            if self._idle.issuperset(pair) and not (one_helper and self._running):
                del self._pending[pair]
                self._idle.difference_update(pair)
                self._advance(self._run_job(pair))

    def _prepare(self, gpu: Participant) -> _Task:
        try:
            yield from self._start_helper(gpu)
            (gpu.buffer_bytes,) = yield Batch(gpu, [gpu.preparation])
            for engine in self._needs.engines:
                if engine not in gpu.broken_engines and not (yield from self._try(gpu, engine)):
                    self._retire(gpu)  # its context may be spoilt
                    return
            self._idle.add(gpu.slot)
        except StepError as failure:
            self._retire(gpu)
            if (
                isinstance(failure.error, HiddenGpuError)
                and gpu.environment != self._vendor.masking.unmask()
            ):
                gpu.environment = (
                    self._vendor.masking.unmask()
                )  # the narrower mask was only a good guess
                return
            concerns_all = isinstance(failure.error, NoHelperError) and not self._helpers_start
            for pair in [pair for pair in self._pending if concerns_all or gpu.slot in pair]:
                del self._pending[pair]
                self._results[pair] = failure

    def _start_helper(self, gpu: Participant) -> _Task:
        step = Step("starting a helper process", (worker.ping, ()), Pace.START, gpu=gpu.key)
        try:
            shared = (other.helper for other in self._gpus if self._needs.one_helper)
            gpu.helper = next(filter(None, shared), None) or process.Helper(gpu.environment)
            yield Batch(gpu, [step])
        except NoHelperError as error:
            raise StepError(step, error) from None
        except StepError as failure:
            if isinstance(failure.error, DeadlineError):
                raise
            raise StepError(step, NoHelperError(str(failure.error))) from None
        self._helpers_start = self._may_schedule = True

    def _try(self, gpu: Participant, engine: str) -> Generator[Batch, Any, bool]:
        """Whether an engine works within the GPU. It raises if the GPU is of no use at all."""
        # The copy checks must keep enough time if the kernel's compiler sticks.
        pace = Pace.OPTIONAL if engine == "kernel" else Pace.SLOW
        try:
            (seconds,) = yield Batch(gpu, [engine_trial(gpu.slot, gpu.key, engine, pace)])
        except StepError as failure:
            error = failure.error
            gpu.broken_engines[engine] = str(failure)
            # A loss under our own kernel may be that kernel's doing. If not, it will show again.
            is_lost = engine != "kernel" and kind_of(error) == ErrorKind.LOST
            none_left = len(gpu.broken_engines) == len(self._needs.engines)
            if is_lost or none_left or isinstance(error, DeadlineError):
                raise
            return False
        gpu.own_transfer_seconds = max(gpu.own_transfer_seconds, seconds)
        return True

    def _run_job(self, pair: Pair) -> _Task:
        accessor, owner = (self._gpus[slot] for slot in pair)
        job = self._job(accessor, owner)
        try:
            item = next(job)
            while True:
                if not isinstance(item, Batch):
                    self._results[pair] = item
                    item = next(job)
                    continue
                try:
                    results = yield item
                except StepError as failure:
                    item = job.throw(failure)
                else:
                    item = job.send(results)
        except StopIteration as end:
            helpers_are_sound = end.value
        if helpers_are_sound:
            self._idle.update(pair)
            return
        # The owner goes too: a stuck accessor could still write into its buffer.
        self._retire(accessor, owner)
        # The way back will probably hang as well, so it should not hold up the rest.
        self._suspect.add((owner.slot, accessor.slot))

    def _retire(self, *gpus: Participant) -> None:
        helpers = {gpu.helper for gpu in gpus if gpu.helper}
        for gpu in self._gpus:
            if gpu.helper in helpers:
                gpu.helper = None
                self._idle.discard(gpu.slot)
        self._retired += helpers
        for helper in helpers:
            helper.kill()
        # An exclusive GPU takes no new context until the old one has gone.
        grace = self._deadline.with_reserve(0.3).at_most(0.5)
        for helper in helpers:
            helper.reap(grace)

    def _advance(self, task: _Task, outcome: list[Any] | StepError | None = None) -> None:
        try:
            batch = task.throw(outcome) if isinstance(outcome, StepError) else task.send(outcome)
        except StopIteration:
            self._may_schedule = True
            return
        assert batch.gpu.helper
        batch.gpu.helper.send([step.call for step in batch.steps])
        self._running[batch.gpu.helper] = _Running(task, batch, self._watched)

    def _wait(self, seconds: float) -> None:
        if not self._running:
            return
        ready = process.readable(self._running, seconds)
        before, self._last_look = self._last_look, time.monotonic()
        now = self._watched = self._watched + min(self._last_look - before, 2 * _TICK)
        if any(running.step.pace is Pace.START for running in self._running.values()):
            self._last_start = now
        for helper in ready:
            self._receive(helper)
        for helper, running in list(self._running.items()):
            waited = now - running.since
            if waited < _TICK or helper in ready:
                continue
            pace = running.step.pace
            if pace is not Pace.QUICK:  # it may only be queued behind one of our own starts
                waited = min(waited, now - self._last_start)
            limit = patience(pace, self._deadline.timeout, running.batch.gpu.own_transfer_seconds)
            if waited >= limit:
                self._fail(helper, StalledError(f"no answer in {limit:.2g} s{helper.last_words()}"))

    def _receive(self, helper: process.Helper) -> None:
        running = self._running[helper]
        for result in helper.receive():
            if isinstance(result, PeerError):
                return self._fail(helper, result)
            running.results.append(result)
            running.since = self._watched
        if len(running.results) == len(running.batch.steps):
            del self._running[helper]
            self._advance(running.task, running.results)

    def _fail(self, helper: process.Helper, error: PeerError) -> None:
        running = self._running.pop(helper)
        self._advance(running.task, StepError(running.step, error))

    def _interrupt(self) -> None:
        """Lets each job say where it was when the time ran out."""
        while self._running:
            helper = next(iter(self._running))
            late = f"the time ran out, so a GPU is busy or slow{helper.last_words()}"
            self._fail(helper, DeadlineError(late))
