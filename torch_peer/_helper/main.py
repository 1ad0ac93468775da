"""A helper process. It runs as a script, and imports neither torch nor the caller's code.

Standard input is a socket. Each line on it is a JSON request, and gets one line in reply.
"""

import ctypes
import json
import os
import sys
import types
from typing import Any

PR_SET_PDEATHSIG, SIGKILL = 1, 9


def _stand_alone(parent: int, nvml_folder: str) -> None:
    # A helper stuck in the driver would never notice that its socket has closed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    # Sockets that C libraries in the caller opened without close-on-exec.
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            os.closerange(int(name), int(name) + 1)
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here] + [nvml_folder]
    # An empty package, since the real __init__ imports torch.
    package = sys.modules["torch_peer"] = types.ModuleType("torch_peer")
    package.__path__ = [os.path.dirname(here)]


def _serve() -> None:
    with open(0, "rb", closefd=False) as requests, open(0, "wb", closefd=False) as replies:
        for line in requests:
            operation, arguments = json.loads(line)
            reply: dict[str, Any]
            try:
                from torch_peer._helper import operations

                reply = {"value": getattr(operations, operation)(*arguments)}
            except Exception as error:
                kind, name = type(error).__name__, getattr(error, "name", "")
                reply = {"error": str(error), "class": kind, "name": name}
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


if __name__ == "__main__":
    _stand_alone(int(sys.argv[1]), sys.argv[2])
    _serve()
    os._exit(0)
