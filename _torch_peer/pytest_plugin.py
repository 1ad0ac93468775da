"""The peer_machine marker. Every pytest run loads this, so the work is in modules loaded on use."""

import os
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    pass

MARKER = "peer_machine"
#: Set in the process that runs the marked tests, to its socket's number.
SERVER_VARIABLE = "_TORCH_PEER_PYTEST_SERVER"

_client = pytest.StashKey["Client"]()
_is_server = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if SERVER_VARIABLE in os.environ:
        from .sim.marker.server import Server

        early_config.stash[_is_server] = True
        early_config.pluginmanager.register(Server(int(os.environ.pop(SERVER_VARIABLE))))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(machine): run this test in its own process, on simulated GPUs. The machine is "
        "a shipped name, a path or a dict.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    mark, stash = item.get_closest_marker(MARKER), item.config.stash
    if mark is None or _is_server in stash:
        return None
    if _client not in stash:
        from .sim.marker.client import Client

        stash[_client] = Client(item.config, SERVER_VARIABLE)
        item.config.add_cleanup(stash[_client].close)
    stash[_client].run(item, mark, nextitem)
    return True
