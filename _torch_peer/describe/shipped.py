"""The machine files that come with the package. It loads nothing, as the command's help uses it."""

import os

#: They lie with the simulator, which a command that only reads one of them must not import.
FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "sim", "shipped")


def names() -> list[str]:
    """Returns the names of the shipped machines, in order."""
    return sorted(file.removesuffix(".json") for file in os.listdir(FOLDER))


def path_of(name: str) -> str:
    """Returns the path of the shipped machine with one of those names."""
    return os.path.join(FOLDER, f"{name}.json")
