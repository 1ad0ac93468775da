"""torch-peer simulate: runs a command on simulated GPUs. No other command imports the simulator."""

import argparse
import os
import sys

from _torch_peer.cli import console
from _torch_peer.cli.exit_codes import as_usage_error
from _torch_peer.cli.parser import PACKAGE
from _torch_peer.sim import launch, machines

# The plain report, by this very copy of the package, whatever the current folder holds.
_REPORT_PROGRAM = f"""import sys
sys.path[0] = {os.path.dirname(PACKAGE)!r}
from _torch_peer.cli import main
del sys.path[0]
sys.exit(main())"""


def main(options: argparse.Namespace) -> int:
    """Runs the job on the machine, or else the plain report, and returns its exit code."""
    command = options.job
    if not command:
        command = [sys.executable, "-c", _REPORT_PROGRAM]
        if options.verbose:
            command.append("--verbose")

    with as_usage_error():
        with console.showing_logs(verbose=False):
            if options.machine == "-":
                machine = machines.load_standard_input()
            else:
                machine = machines.load(options.machine)
        return launch.run(machine, command)
