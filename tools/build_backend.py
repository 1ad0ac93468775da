"""setuptools' build back end, borrowing the torch that the user already has.

Listing torch as a build requirement would download gigabytes into the isolated build environment.
The extension uses the stable ABI, so the headers of any supported torch give the same result.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from setuptools import build_meta

REPORT = """
import importlib.util, json, sys
found = importlib.util.find_spec("torch")
print(json.dumps([sys.version_info[:2], sys.path[1:] if found and found.origin else []]))
"""


def _interpreters() -> Iterator[str]:
    # pip builds with the user's interpreter; `python -m build` and uv make a new one.
    yield sys.executable
    with contextlib.suppress(OSError, ValueError):
        program, environment = (
            Path(f"/proc/{os.getppid()}/{name}").read_text() for name in ("cmdline", "environ")
        )
        variables = dict(item.split("=", 1) for item in environment.split("\0") if "=" in item)
        parent = shutil.which(program.split("\0")[0], path=variables.get("PATH"))
        if parent and Path(parent).name.startswith("python"):
            yield parent
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if variable in os.environ:
            yield os.path.join(os.environ[variable], "bin", "python")


@functools.cache
def _path_to_torch() -> list[str]:
    """The import path of the first interpreter of our version that has torch."""
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in isolation}
    for python in _interpreters():
        try:
            output = subprocess.check_output([python, "-c", REPORT], env=environment, text=True)
            version, path = json.loads(output.splitlines()[-1])
        except (OSError, ValueError, IndexError, subprocess.CalledProcessError):
            continue
        if path and tuple(version) == sys.version_info[:2]:
            return list(path)
    return []


def _borrowing(hook: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        # Last, so that the build environment's own setuptools wins.
        sys.path += [entry for entry in _path_to_torch() if entry not in sys.path]
        return hook(*args, **kwargs)

    return run


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if _path_to_torch() else ["torch>=2.10"]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
build_editable = _borrowing(build_meta.build_editable)
build_sdist = _borrowing(build_meta.build_sdist)
build_wheel = _borrowing(build_meta.build_wheel)
# No hooks for metadata: the installer then reads it from the wheel, and torch is imported once.
