"""What one GPU has found out, as an accessor, about GPUs across its fabric."""

from collections.abc import Mapping

from ..deadline import Deadline
from ..verify.evidence import Evidence
from ..verify.rules import Finding
from .local import Member


class FabricEvidence:
    """Owners go by their `name`, which no test within a host uses."""

    def __init__(self, evidence: Evidence, me: Member, deadline: Deadline) -> None:
        self._evidence, self._key, self._deadline = evidence, me.key, deadline
        self.name = me.name_on_fabric
        evidence.load(deadline)
        known = evidence.faults.copy()
        #: By owner, as of the start of this test.
        self.faults = {owner: f for (accessor, owner), f in known.items() if accessor == me.key}

    def settle(self, owner: str, finding: Finding) -> Finding:
        """A visit's result, or the earlier fault that it leaves standing."""
        if finding.is_fault or owner not in self.faults:
            return finding
        self.keep({owner: finding})
        return self._evidence.settle({(self._key, owner): finding})[self._key, owner]

    def keep(self, findings: Mapping[str, Finding]) -> None:
        if self._evidence.record({(self._key, owner): f for owner, f in findings.items()}):
            self._evidence.save(self._deadline)
