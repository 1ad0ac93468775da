"""python -m benchmarks [NAME ...]. It exits with 1 if a target is missed."""

import os
import platform
import sys

import torch

from benchmarks import merge, query, topology, verify

BENCHMARKS = {"query": query, "topology": topology, "verify": verify, "merge": merge}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if not BENCHMARKS.keys() >= set(names):
        sys.exit(f"usage: python -m benchmarks [{' | '.join(BENCHMARKS)} ...]")
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"SIMULATED GPUs; {versions}, {os.cpu_count()} {platform.machine()} cores")
    met = [BENCHMARKS[name].main() for name in names]
    sys.exit(0 if all(met) else 1)
