"""What one GPU has found out, as an accessor, about GPUs across its fabric."""

from collections.abc import Mapping

from _torch_peer.evidence.rules import Outcome
from _torch_peer.evidence.store import Evidence
from _torch_peer.group.local import Member
from _torch_peer.support.deadline import Deadline


class FabricEvidence:
    """Owners go by their `name`, which no test within a host uses."""

    def __init__(self, evidence: Evidence, me: Member, deadline: Deadline) -> None:
        self._evidence, self._key, self._deadline = evidence, me.key, deadline
        self.name = me.name_on_fabric
        evidence.load(deadline)
        known = evidence.faults.copy()
        #: By owner, as of the start of this test.
        self.faults = {owner: f for (accessor, owner), f in known.items() if accessor == me.key}

    def settle(self, owner: str, outcome: Outcome) -> Outcome:
        """A visit's result, or the earlier fault that it leaves standing."""
        if outcome.is_fault or owner not in self.faults:
            return outcome
        self.keep({owner: outcome})
        return self._evidence.settle({(self._key, owner): outcome})[self._key, owner]

    def keep(self, outcomes: Mapping[str, Outcome]) -> None:
        if self._evidence.record({(self._key, owner): f for owner, f in outcomes.items()}):
            self._evidence.save(self._deadline)
