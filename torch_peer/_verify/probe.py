"""Runs pair tests side by side, on one helper process for each GPU."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import PeerError
from .._helper import process
from .model import Verdict
from .steps import Request, Side, StepTimeoutError, check_pair

Pair = tuple[int, int]
Job = Generator[Request, Any, None]


@dataclass
class _Waiting:
    job: Job
    patience: float
    expires: float


class Probe:
    """GPUs are named by their position in `uuids`. A pair in progress occupies both helpers."""

    def __init__(
        self,
        device_type: str,
        uuids: Sequence[str],
        environment: Mapping[str, str],
        step_timeout: float,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.verdicts: dict[Pair, Verdict] = {}
        self.pci_addresses: dict[int, str | None] = {}
        self._device_type = device_type
        self._sides = [Side(gpu, uuid) for gpu, uuid in enumerate(uuids)]
        self._environment = environment
        self._step_timeout = step_timeout
        self._progress = progress
        self._pending: list[Pair] = []
        self._helpers: dict[int, process.Helper] = {}
        self._retired: list[process.Helper] = []
        self._idle: set[int] = set()
        self._unusable: dict[int, str] = {}
        self._waiting: dict[process.Helper, _Waiting] = {}
        self._has_news = True  # a job has ended, so others may be able to start

    def run(self, pairs: Sequence[Pair], deadline: float) -> None:
        """Fills `verdicts`, leaving out pairs that the deadline cut off."""
        self._pending = list(pairs)
        # Keep a little time to see the helpers go.
        last_wait = deadline - min(0.5, (deadline - time.monotonic()) / 10)
        try:
            while time.monotonic() < last_wait:
                if self._has_news:
                    self._has_news = False
                    self._start_jobs()
                    if self._progress:
                        self._progress(len(self.verdicts), len(pairs))
                if len(self.verdicts) == len(pairs):
                    break
                self._wait(last_wait)
        finally:
            grace = min(time.monotonic() + 2.0, (last_wait + deadline) / 2)
            process.stop([*self._helpers.values(), *self._retired], grace)

    def _start_jobs(self) -> None:
        for pair in self._pending.copy():
            for gpu in pair:
                if gpu not in self._helpers and gpu not in self._unusable:
                    self._advance(self._prepare(gpu), float("inf"))
            causes = [self._unusable[gpu] for gpu in pair if gpu in self._unusable]
            if causes:
                self._pending.remove(pair)
                self.verdicts[pair] = Verdict("inconclusive", causes[0])
            elif self._idle.issuperset(pair):
                self._pending.remove(pair)
                self._idle.difference_update(pair)
                self._advance(self._test(pair), self._step_timeout)

    def _prepare(self, gpu: int) -> Job:
        side = self._sides[gpu]
        try:
            self._helpers[gpu] = process.Helper(self._environment)
            self.pci_addresses[gpu] = yield side.do("prepare", self._device_type)
            self._idle.add(gpu)
        except PeerError as error:
            self._unusable[gpu] = f"GPU {side.uuid} cannot be tested: {error}"
            self._retire(gpu)

    def _test(self, pair: Pair) -> Job:
        accessor, owner = (self._sides[gpu] for gpu in pair)
        self.verdicts[pair], restart = yield from check_pair(self._device_type, accessor, owner)
        if not restart:
            self._idle.update(pair)
            return
        # The owner goes too: a stuck accessor could still write into its buffer.
        for gpu in pair:
            self._retire(gpu)
        # The way back will probably hang as well, so it should not hold up the rest.
        self._pending.sort(key=lambda other: other == pair[::-1])

    def _retire(self, gpu: int) -> None:
        if gpu in self._helpers:
            self._retired.append(self._helpers.pop(gpu))
            self._retired[-1].kill()

    def _advance(self, job: Job, patience: float, result: Any = None) -> None:
        try:
            request = job.throw(result) if isinstance(result, PeerError) else job.send(result)
        except StopIteration:
            self._has_news = True
            return
        helper = self._helpers[request.helper]
        helper.send(request.operation, request.arguments)
        self._waiting[helper] = _Waiting(job, patience, time.monotonic() + patience)

    def _wait(self, deadline: float) -> None:
        soonest = min([deadline, *(waiting.expires for waiting in self._waiting.values())])
        ready = process.readable(self._waiting, soonest)
        now = time.monotonic()
        for helper, waiting in list(self._waiting.items()):
            result: Any
            if helper in ready:
                reply = helper.receive()
                if reply is None:
                    continue
                try:
                    result = process.value_of(reply)
                except PeerError as error:
                    result = error
            elif now >= waiting.expires:
                result = StepTimeoutError(f"no answer in {waiting.patience:.3g} s")
            else:
                continue
            del self._waiting[helper]
            self._advance(waiting.job, waiting.patience, result)
