"""The faults that stand, for callers that judge a node, and so must know if any may be missing."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from _torch_peer.drivers.backend import Backend
from _torch_peer.drivers.native import NativeBackend
from _torch_peer.errors import DeadlineError
from _torch_peer.evidence import known, notices
from _torch_peer.evidence.rules import Outcome
from _torch_peer.evidence.store import evidence_for
from _torch_peer.support import settings
from _torch_peer.support.arguments import Pair
from _torch_peer.support.deadline import Background, Deadline


class Faults(NamedTuple):
    """What stands against some devices."""

    of_pairs: dict[Pair, Outcome]
    of_gpus: dict[int, Outcome]
    #: Why there may be more.
    gap: notices.Gap | None
    #: False if this user can never have stored anything where the cache should be.
    has_cache: bool = True


def read(backend: Backend, indices: Sequence[int], deadline: Deadline) -> Faults:
    """Reads the cache even if no notice points to it. The disk gets half the time at most."""
    if not isinstance(backend, NativeBackend):
        return Faults({}, {}, gap=None)
    evidence = evidence_for(backend)
    limit = deadline.share(1 / 2).at_most(notices.DISK_SECONDS)
    gap = known.load(evidence, limit)
    has_cache = True
    try:
        if trouble := Background(_trouble_with_folder).result(limit):
            why, has_cache = trouble
            gap = notices.out_of_reach(f"cannot be read ({why})")
    except DeadlineError:
        gap = notices.out_of_reach("does not answer")
    of_pairs = known.pairs_among(backend, evidence, indices)
    return Faults(of_pairs, known.gpus_among(backend, evidence, indices), gap, has_cache)


def note_complete_test(backend: Backend, deadline: Deadline) -> None:
    """Says that no fault is missing, as all of the host's pairs were just tested and measured."""
    if isinstance(backend, NativeBackend):
        loss = notices.of_loss(evidence_for(backend).scope)
        Background(lambda: notices.withdraw(loss)).ends_by(deadline.at_most(notices.DISK_SECONDS))


def _trouble_with_folder() -> tuple[str, bool] | None:
    """Returns why the folder cannot be read, and whether it may hold this user's faults."""
    folder = Path(settings.cache_folder())
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        for path in (folder, *folder.parents):
            if os.path.islink(path) and not os.path.exists(path):  # as a missing mount leaves it
                return f"the link {str(path)!r} leads nowhere", True
    except NotADirectoryError as error:
        return str(error.strerror), False
    except PermissionError as error:
        # The last folder on the way that can be seen is the one that shuts us out.
        seen = [path for path in (folder, *folder.parents) if os.path.exists(path)]
        return str(error.strerror), bool(seen) and seen[0].stat().st_uid == os.geteuid()
    except OSError as error:
        return str(error.strerror), True
    return None
