"""Unpacks vLLM's peer-access code from its wheel into a package that imports without the rest.

The functions under test are vLLM's, unchanged. Only its logger, platform detection and library
look-up are ours.
"""

import ast
import zipfile
from pathlib import Path

COMMUNICATORS = "distributed/device_communicators"
WHOLE_FILES = [
    "envs.py",
    f"{COMMUNICATORS}/all_reduce_utils.py",
    f"{COMMUNICATORS}/cuda_wrapper.py",
]

LOGGER = "from logging import getLogger as init_logger"
SYSTEM_UTILS = """
import os
update_environment_variables = os.environ.update
def find_loaded_library(name):
    return "libtorch_peer_runtime.so"
"""
PLATFORM_HEAD = """
from __future__ import annotations
import logging, os, pynvml, torch
from functools import wraps
logger = logging.getLogger(__name__)
_assigned_physical_gpu_ids = None
"""
PLATFORM_CLASS = """
class Platform:
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    is_rocm = staticmethod(lambda: False)
    device_count = staticmethod(torch.cuda.device_count)
"""
ALL_REDUCE_HEAD = """
import logging, torch
from vllm import envs
from vllm.distributed.device_communicators.all_reduce_utils import gpu_p2p_access_check
from vllm.platforms import current_platform
logger = logging.getLogger(__name__)
"""


def unpack(wheel: Path, target: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:

        def source(path: str) -> str:
            return archive.read(f"vllm/{path}").decode()

        def function(path: str, name: str, owner: str | None = None) -> str:
            body = ast.parse(source(path)).body
            if owner:
                body = next(n for n in body if isinstance(n, ast.ClassDef) and n.name == owner).body
            text = ast.unparse(next(n for n in body if getattr(n, "name", None) == name)) + "\n"
            return "".join(f"    {line}" for line in text.splitlines(True)) if owner else text

        interface, cuda = "platforms/interface.py", "platforms/cuda.py"
        platform = [
            PLATFORM_HEAD,
            function(interface, "get_assigned_physical_gpu_ids"),
            function(interface, "set_assigned_physical_gpu_ids"),
            function(cuda, "with_nvml_context"),
            PLATFORM_CLASS,
            function(interface, "device_control_id_to_physical_device_id", "Platform"),
            function(interface, "device_id_to_physical_device_id", "Platform"),
            function(interface, "logical_device_id_to_visible_device_id", "Platform"),
            function(cuda, "is_fully_connected", "NvmlCudaPlatform"),
        ]
        all_reduce, fabric = (
            f"{COMMUNICATORS}/{n}.py" for n in ("custom_all_reduce", "nvlink_fabric")
        )
        files = {
            **{path: source(path) for path in WHOLE_FILES},
            "__init__.py": "",
            "logger.py": LOGGER,
            "utils/system_utils.py": SYSTEM_UTILS,
            "distributed/parallel_state.py": "get_world_group = None",
            "platforms/__init__.py": "from .interface import Platform as current_platform",
            interface: "".join(platform),
            all_reduce: ALL_REDUCE_HEAD + function(all_reduce, "_can_p2p"),
            fabric: function(fabric, "has_cross_node_nvlink"),  # for its signature
        }
    for path, text in files.items():
        file = target / "vllm" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
