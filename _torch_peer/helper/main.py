"""A helper process. It runs as a script, and imports neither torch nor the caller's code.

Standard input is a socket. Each message on it is a list of calls. Each call gets a reply of its
own, so that the caller knows which one is stuck, and the first that fails ends the list.
"""

import ctypes
import functools
import gc
import importlib
import os
import pickle
import resource
import sys
from typing import Any

M_TOP_PAD = -2


def _keep_debug_lines(lines: list[str]) -> None:
    """They travel with the next reply."""
    import logging

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(record.getMessage())

    logging.getLogger("torch_peer").addHandler(Keeper())
    logging.getLogger("torch_peer").setLevel(logging.DEBUG)


@functools.cache
def _function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _stand_alone(parent: int, dependencies: list[str]) -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # or each test's buffers are mapped and faulted in afresh
        libc.mallopt(M_TOP_PAD, 8 << 20)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is a result, and a dump is slow
    sys.modules["torch"] = None  # type: ignore[assignment]
    here = os.path.dirname(os.path.abspath(__file__))
    path = [entry for entry in sys.path if entry != here]
    # This very copy of the package, and nothing else from its folder ahead of Python's own.
    sys.path[:] = [os.path.dirname(os.path.dirname(here))]
    __import__("_torch_peer")
    sys.path[:] = path + dependencies

    from _torch_peer.support.fork import die_with_parent

    die_with_parent()  # one that is stuck in the driver would never see its socket close
    if os.getppid() != parent:
        os._exit(1)


def _serve(is_verbose: bool) -> None:
    from _torch_peer.errors import PeerError

    notes: list[str] = []
    if is_verbose:
        _keep_debug_lines(notes)
    with open(0, "rb", closefd=False) as requests, open(0, "wb", closefd=False) as replies:
        while requests.peek(1):
            for module, name, arguments in pickle.load(requests):
                result: Any
                try:
                    result = _function(module, name)(*arguments)
                except PeerError as error:
                    result = error
                except Exception as error:
                    result = PeerError(f"the helper process failed: {error!r}")
                reply = pickle.dumps((result, notes))
                notes.clear()
                replies.write(len(reply).to_bytes(4, "little") + reply)
                replies.flush()
                if isinstance(result, PeerError):
                    break


if __name__ == "__main__":
    gc.disable()  # it makes little garbage, and does not live long
    _stand_alone(int(sys.argv[1]), sys.argv[3:])
    _serve(sys.argv[2] == "True")
    os._exit(0)
