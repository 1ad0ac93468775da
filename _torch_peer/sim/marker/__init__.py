"""Runs marked tests on simulated machines.

The stand-ins must be in place before a process starts, and a driver starts only once in it. So a
second pytest starts with them, stops short of collecting, and forks a child for each test.
"""

from typing import NamedTuple


class Job(NamedTuple):
    path: str
    #: Of the test and the classes around it.
    names: list[str]
    #: Those that point to the machine.
    variables: dict[str, str]
    #: The file to which the child appends its pickled reports and warnings.
    results: str
    #: Whether the tests use torch, which is then imported once for all of them.
    preloads_torch: bool
