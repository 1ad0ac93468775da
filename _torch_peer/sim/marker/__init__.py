"""Runs marked tests on simulated machines.

The stand-ins must be in place before a process starts, and a driver starts only once in it. So a
second pytest starts with them, stops short of collecting, and forks a child for each test.
"""

from typing import NamedTuple


class Job(NamedTuple):
    path: str
    #: Of the test and the classes around it.
    names: list[str]
    #: The marker of a test with parameters, which must be the same in the child.
    mark: str | None
    environment: dict[str, str]
    #: Why the machine cannot be loaded. That is an error only if the test is not skipped.
    problem: str | None
    #: The file to which the child appends its pickled reports and warnings.
    results: str
    #: Whether the tests use torch, which is then imported once for all of them.
    preloads_torch: bool
