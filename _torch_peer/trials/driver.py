"""One run of the transfer test: a survey, a probe, and advice about the faults."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

from _torch_peer.drivers.native import NativeBackend
from _torch_peer.evidence.request import Request
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.helper.scheduler import Needs, Scheduler
from _torch_peer.helper.steps import StepError
from _torch_peer.support.arguments import KeyPair
from _torch_peer.trials.survey import Survey
from _torch_peer.trials.transfers import BUFFER_BYTES, TransferTest, outcome_of

_PERHAPS_LOST = (Cause.OBSTRUCTED, Cause.PARTLY_PASSED)


def run_test(
    backend: NativeBackend, pairs: Sequence[KeyPair], addresses: Mapping[str, str], request: Request
) -> Generator[dict[KeyPair, Outcome], None, None]:
    """Yields what is new, several times a second.

    A GPU that is paired with itself is tested between two buffers, in two processes.
    """
    vendor = backend.vendor
    survey = Survey(backend, pairs, addresses)
    survey.take(request.deadline)
    obstacles = {pair: found for pair in pairs if (found := survey.obstacle(pair))}
    yield survey.advised(obstacles)

    ends = {(a, b): ((a, False), (b, a == b)) for a, b in pairs if (a, b) not in obstacles}
    slots = {end: n for n, end in enumerate(dict.fromkeys(e for p in ends.values() for e in p))}
    keys = [key for key, _ in slots]
    names = [survey.printed_names[key] for key in keys]
    masks = backend.masks if survey.all_visible else None
    environments = [vendor.masking.expose(name, names, masks) for name in names]
    needs = Needs([BUFFER_BYTES], vendor.transfers.engines, False, request.may_take_exclusive)
    probe = Scheduler(
        vendor, keys, environments, request.deadline, TransferTest(vendor.transfers), needs
    )
    obstructed = []
    with closing(probe.run([(slots[a], slots[b]) for a, b in ends.values()])) as news:
        for results in news:
            outcomes = {
                (keys[a], keys[b]): outcome_of(result) if isinstance(result, StepError) else result
                for (a, b), result in results.items()
            }
            obstructed += [pair for pair, f in outcomes.items() if f.cause in _PERHAPS_LOST]
            yield survey.advised(outcomes)

    if obstructed:  # perhaps by a GPU that was lost meanwhile
        survey.take(request.deadline)
        lost = {pair: found for pair in obstructed if (found := survey.obstacle(pair))}
        yield survey.advised(lost)
