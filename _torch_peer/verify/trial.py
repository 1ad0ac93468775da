"""One run of the transfer test: a survey, a probe, and advice about the faults."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

from ..native import NativeBackend
from ..vendor import Vendor
from .advice import advice
from .cache import KeyPair
from .probe import Probe, StepError
from .rules import Cause, Finding, Request
from .survey import Survey
from .transfers import BUFFER_BYTES, TransferTest, finding_of

_PERHAPS_LOST = (Cause.OBSTRUCTED, Cause.PARTLY_PASSED)


def run_test(
    backend: NativeBackend, pairs: Sequence[KeyPair], addresses: Mapping[str, str], request: Request
) -> Generator[dict[KeyPair, Finding], None, None]:
    """Yields what is new, several times a second.

    A GPU that is paired with itself is tested between two buffers, in two processes.
    """
    vendor = backend.vendor
    survey = Survey(backend, pairs, addresses)
    survey.take(request.deadline)
    obstacles = {pair: found for pair in pairs if (found := _obstacle(vendor, survey, pair))}
    yield _advised(vendor, survey, obstacles)

    ends = {(a, b): ((a, False), (b, a == b)) for a, b in pairs if (a, b) not in obstacles}
    slots = {end: n for n, end in enumerate(dict.fromkeys(e for p in ends.values() for e in p))}
    keys = [key for key, _ in slots]
    names = [survey.printed_names[key] for key in keys]
    masks = backend.masks if survey.all_visible else None
    environments = [vendor.expose(name, names, masks) for name in names]
    probe = Probe(vendor, keys, environments, request, TransferTest(vendor.transfer), BUFFER_BYTES)
    obstructed = []
    with closing(probe.run([(slots[a], slots[b]) for a, b in ends.values()])) as news:
        for results in news:
            findings = {
                (keys[a], keys[b]): finding_of(result) if isinstance(result, StepError) else result
                for (a, b), result in results.items()
            }
            obstructed += [pair for pair, f in findings.items() if f.cause in _PERHAPS_LOST]
            yield _advised(vendor, survey, findings)

    if obstructed:  # perhaps by a GPU that was lost meanwhile
        survey.take(request.deadline)
        lost = {pair: found for pair in obstructed if (found := _obstacle(vendor, survey, pair))}
        yield _advised(vendor, survey, lost)


def _obstacle(vendor: Vendor, survey: Survey, pair: KeyPair) -> Finding | None:
    for key in pair:
        name = survey.printed_names[key]
        if key in survey.lost:
            at = f" at {survey.addresses[key]}" if key in survey.addresses else ""
            return Finding(Cause.LOST_GPU, f"{name}{at} is lost: it has stopped responding")
        if pair[0] != pair[1] and (isolation := vendor.isolation(name)):
            return Finding(Cause.OBSTRUCTED, f"{name} cannot be tested: {isolation}")
    return None


def _advised(
    vendor: Vendor, survey: Survey, findings: Mapping[KeyPair, Finding]
) -> dict[KeyPair, Finding]:
    advised = dict(findings)
    for pair, finding in findings.items():
        if finding.is_fault and pair[0] != pair[1]:
            kind = survey.kinds.get(frozenset(pair), "unknown")
            addresses = [survey.addresses[key] for key in pair if key in survey.addresses]
            tips = advice(vendor, finding, kind, addresses)
            advised[pair] = finding._replace(reason=f"{finding.reason}. {tips}")
    return advised
