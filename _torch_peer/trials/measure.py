"""Measures pairs, one at a time. Faults go to the evidence; speeds are never kept."""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence import explain
from _torch_peer.evidence.cache import Cache
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.evidence.store import Evidence
from _torch_peer.helper.scheduler import Needs, Scheduler
from _torch_peer.helper.steps import StepError
from _torch_peer.model.measurements import Measurement, Measurements
from _torch_peer.support import settings
from _torch_peer.support.arguments import KeyPair, Pair
from _torch_peer.trials.survey import Survey
from _torch_peer.trials.timing import LinkTimer, Timing
from _torch_peer.trials.timing_worker import PIECE
from _torch_peer.trials.transfers import outcome_of
from _torch_peer.trials.verify import ask, no_test_for

#: It lasts 90 microseconds on the fastest link there is.
_COPY_BYTES = 64 * PIECE
#: Of one copy for each pair. Past 16 GPUs, copies shrink to keep the time in bounds.
_ROUND_BYTES = 16 << 30
_LATE = Outcome(Cause.OUT_OF_TIME, "the time ran out before this pair was measured")
_WAITED = Outcome(Cause.OUT_OF_TIME, "the time ran out while another process measured links here")


def measure(
    backend: Backend, indices: Sequence[int], request: Request, remedies: explain.Remedies
) -> tuple[Measurements, dict[Pair, Outcome]]:
    """It also returns why each pair without figures has none, and what stands of mended pairs."""
    pairs = list(itertools.permutations(indices, 2))
    request = request._replace(retries_faults=False)  # which only a transfer test could mend
    keys, evidence, known, claimed = ask(backend, pairs, request)
    staged = {pair for pair, outcome in known.items() if outcome.cause is Cause.NO_ACCESS}
    # Only a measurement can show that these are mended. Other faults would only repeat.
    suspect = {pair for pair, outcome in known.items() if outcome.is_of_measurement}
    wanted = sorted(claimed | staged | suspect)
    outcomes = {pair: known.get(pair, explain.UNANSWERED) for pair in set(pairs) - set(wanted)}
    size = _COPY_BYTES
    while size > PIECE and size * len(pairs) > _ROUND_BYTES:
        size //= 2
    timings: dict[Pair, Timing] = {}
    if evidence is None:
        outcomes |= dict.fromkeys(wanted, no_test_for(backend))
    elif wanted:
        assert isinstance(backend, NativeBackend)
        pair_of = {keys[pair]: pair for pair in wanted}
        timing = request._replace(deadline=request.deadline.with_reserve(0.3))
        with _alone(evidence, timing) as is_alone:
            results = _time(backend, list(pair_of), {keys[p] for p in staged}, size, timing)
            for key_pair, result in results if is_alone else ():
                pair = pair_of[key_pair]
                if isinstance(result, Timing):
                    timings[pair] = result
                else:
                    outcomes[pair] = result
                if pair not in staged and (news := _as_evidence(result, pair in suspect, size)):
                    evidence.record({key_pair: news})
                    evidence.save(request.deadline)
        missed = _LATE if is_alone else _WAITED
        outcomes |= dict.fromkeys(set(wanted).difference(outcomes, timings), missed)
        # What has not been mended stands, and so does a hang of the driver's own query.
        doubted = [keys[p] for p in pairs if p in suspect or outcomes.get(p) is explain.UNANSWERED]
        standing = evidence.standing(doubted, request)
        stands = {pair: standing[keys[pair]] for pair in pairs if keys[pair] in standing}
        outcomes |= {pair: f for pair, f in stands.items() if f.is_fault or pair in timings}
        evidence.spread_news(request.deadline)
    found = {
        pair: _measurement(timings.get(pair), outcomes.get(pair), pair in staged, size, remedies)
        for pair in pairs
    }
    return Measurements(backend.device_type, tuple(indices), found), outcomes


def _as_evidence(result: Timing | Outcome, is_suspect: bool, size: int) -> Outcome | None:
    if isinstance(result, Outcome):
        return result if result.is_fault else None
    return Outcome(Cause.LARGE_PASSED) if is_suspect and result.size == size else None


@contextmanager
def _alone(evidence: Evidence, request: Request) -> Iterator[bool]:
    """Waits for any other measurement on the host, since each would slow the other."""
    if not evidence.load(request.deadline):  # without a disk, there are no locks either
        yield True
        return
    while True:
        with Cache(evidence.scope).holding(["measuring"]) as held:
            if held or not request.deadline.left():
                yield bool(held)
                return
        time.sleep(min(0.05, request.deadline.left()))


def _time(
    backend: NativeBackend,
    pairs: Sequence[KeyPair],
    staged: Collection[KeyPair],
    size: int,
    request: Request,
) -> Iterator[tuple[KeyPair, Timing | Outcome]]:
    vendor, survey = backend.vendor, Survey(backend, pairs, {})
    survey.take(request.deadline)
    obstacles = {pair: found for pair in pairs if (found := survey.obstacle(pair))}
    yield from survey.advised(obstacles).items()
    keys = list(dict.fromkeys(key for pair in pairs if pair not in obstacles for key in pair))
    slots = {p: (keys.index(p[0]), keys.index(p[1])) for p in pairs if p not in obstacles}
    if not slots:
        return
    masks = vendor.masking.expose_for_timing(
        [survey.printed_names[key] for key in keys], backend.masks
    )
    job = LinkTimer(vendor.transfers, {slots[pair] for pair in staged if pair in slots})
    sizes = [2 * size >> halvings for halvings in range((size // PIECE).bit_length())]
    probe = Scheduler(
        vendor,
        keys,
        [masks] * len(keys),
        request.deadline,
        job,
        Needs(sizes, ["copy"], True, request.may_take_exclusive),
    )
    done = len(obstacles)
    with closing(probe.run(list(slots.values()))) as news:
        for results in news:
            for (a, b), result in results.items():
                pair = keys[a], keys[b]
                end = outcome_of(result) if isinstance(result, StepError) else result
                yield pair, end if isinstance(end, Timing) else survey.advised({pair: end})[pair]
            done += len(results)
            if request.progress:
                request.progress(done, len(pairs))


def _measurement(
    timing: Timing | None,
    outcome: Outcome | None,
    staged: bool,
    size: int,
    remedies: explain.Remedies,
) -> Measurement:
    if timing is None or (outcome and outcome.is_fault):
        return Measurement(
            None, None, staged, explain.verdict_of(outcome or _LATE, remedies).reason
        )
    reason = None
    if timing.size < size:
        copies = f"copies of {timing.size // PIECE} MiB in place of {size // PIECE}"
        reason = f"a GPU is nearly full, so it took {copies}, which may be slower"
    elif timing.is_rough:
        reason = "the latency is most of each copy's time, so the bandwidth may be higher"
    bandwidth, latency, through_host = (
        float(f"{figure or 0:.4g}") for figure in (*timing[:2], timing.host_bandwidth)
    )
    is_simulated = settings.simulation() is not None
    return Measurement(bandwidth, latency, staged, reason, through_host or None, is_simulated)
