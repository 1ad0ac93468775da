"""Only the `simulate` command, torch_peer.sim and the pytest plug-in import the simulator."""

import ast

import pytest
from toolkit import ROOT, python

SIMULATOR = "_torch_peer.sim"


def imported_names(path):
    """Each module or name that a file imports, at its top or in a function."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def is_of_the_simulator(name):
    return name == SIMULATOR or name.startswith(f"{SIMULATOR}.")


def test_only_its_front_ends_name_it():
    sources = [
        *ROOT.glob("_torch_peer/**/*.py"),
        *ROOT.glob("torch_peer/**/*.py"),
        ROOT / "_torch_peer_autopatch.py",
    ]
    importers = set()
    for path in sources:
        is_inside = path.is_relative_to(ROOT / "_torch_peer/sim")  # as the plug-in is
        if not is_inside and any(map(is_of_the_simulator, imported_names(path))):
            importers.add(str(path.relative_to(ROOT)))
    assert importers == {"_torch_peer/cli/simulate.py", "torch_peer/sim.py"}


@pytest.mark.peer_machine("gb200")
@pytest.mark.parametrize("arguments", [[], ["select", "2"], ["check", "--expect", "gb200"]])
def test_other_commands_do_not_load_it(arguments):
    code = f"""
        import sys
        from _torch_peer.cli import main
        print(int(main({arguments})), "{SIMULATOR}" in sys.modules)
    """
    assert python(code).splitlines()[-1] == "0 False"
