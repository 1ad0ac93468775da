"""What a test should know about its GPUs, and can do without if the driver is slow to say."""

from collections.abc import Mapping, Sequence

from _torch_peer.drivers.interface.links import wiring_of
from _torch_peer.drivers.interface.naming import Identity
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import PeerError
from _torch_peer.evidence.advice import advice
from _torch_peer.evidence.rules import Cause, Outcome
from _torch_peer.model.topology import LOST
from _torch_peer.support import log
from _torch_peer.support.arguments import KeyPair
from _torch_peer.support.deadline import Background, Deadline


class Survey:
    def __init__(
        self, backend: NativeBackend, pairs: Sequence[KeyPair], addresses: Mapping[str, str]
    ) -> None:
        """`addresses` has the PCI addresses of GPUs that a mask hides from this process."""
        self.keys = list(dict.fromkeys(key for pair in pairs for key in pair))
        self.addresses = dict(addresses)
        self.printed_names = {key: backend.vendor.naming.printed_name(key) for key in self.keys}
        self.all_visible = False
        self.lost: set[str] = set()
        self.kinds: dict[frozenset[str], str] = {}
        self._backend = backend
        self._pairs = pairs

    def take(self, deadline: Deadline) -> None:
        """Fills in what it can. It may be taken again, to see whether a GPU has been lost."""
        try:
            Background(self._read).result(deadline.at_most(min(deadline.left() / 5, 10.0)))
        except PeerError as error:
            log.debug("Testing without a full description of the GPUs: %s", error)

    def obstacle(self, pair: KeyPair) -> Outcome | None:
        """Why the pair should not even be tried."""
        for key in pair:
            name = self.printed_names[key]
            if key in self.lost:
                at = f" at {self.addresses[key]}" if key in self.addresses else ""
                return Outcome(
                    Cause.LOST_GPU, f"{name}{at} is lost: it has stopped responding", gpu=key
                )
            if pair[0] != pair[1] and (isolation := self._backend.vendor.transfers.isolation(name)):
                return Outcome(Cause.OBSTRUCTED, f"{name} cannot be tested: {isolation}")
        return None

    def advised(self, outcomes: Mapping[KeyPair, Outcome]) -> dict[KeyPair, Outcome]:
        """The same outcomes, each fault with what to try."""
        advised = dict(outcomes)
        for pair, outcome in outcomes.items():
            if outcome.is_fault and pair[0] != pair[1]:
                kind = self.kinds.get(frozenset(pair), "unknown")
                addresses = [self.addresses[key] for key in pair if key in self.addresses]
                tips = advice(self._backend.vendor, outcome, kind, addresses)
                advised[pair] = outcome._replace(advice=tips)
        return advised

    def _read(self) -> None:
        backend = self._backend
        visible = {backend.key(index): index for index in range(backend.device_count())}
        self.all_visible = visible.keys() >= set(self.keys)
        for key in self.keys:
            if key in visible and (address := backend.pci_address(visible[key])):
                self.addresses[key] = address
        slots = {key: slot for slot, key in enumerate(self.keys)}
        identities = {slots[k]: Identity(k, None, k, self.addresses.get(k)) for k in self.keys}
        with wiring_of(backend.vendor, identities) as wiring:
            for key, slot in slots.items():
                self.printed_names[key] = wiring.printed_uuid(slot) or key
                if LOST in wiring.traits(slot):
                    self.lost.add(key)
            for a, b in self._pairs:
                if frozenset((a, b)) not in self.kinds:
                    self.kinds[frozenset((a, b))] = wiring.route(slots[a], slots[b]).kind
