"""The plug-in of the second pytest."""

import gc
import importlib
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import pytest

from _torch_peer.sim import stand_ins
from _torch_peer.sim.marker import Job
from _torch_peer.support.fork import die_with_parent

# The first pytest selects, distributes, debugs and reports.
_OPTIONS: dict[str, Any] = {
    "deselect": None,
    "dist": "no",
    "failedfirst": False,
    "keyword": "",
    "lf": False,
    "log_file": os.devnull,
    "markexpr": "",
    "maxfail": 0,
    "numprocesses": 0,
    "pyargs": False,
    "trace": False,
    "usepdb": False,
    "xmlpath": None,
}


def names_of(item: pytest.Item) -> list[str]:
    classes = (node for node in item.listchain() if isinstance(node, pytest.Class))
    return [*(node.name for node in classes), item.name]


def mark_of(item: pytest.Item) -> str | None:
    mark = item.get_closest_marker("peer_machine")
    return repr(mark) if hasattr(item, "callspec") and mark in item.callspec.marks else None


class Server:
    NAME = "peer_machine_server"

    def __init__(self, socket_number: int) -> None:
        self.__name__ = self.NAME  # pytest registers it by this
        die_with_parent()
        os.set_inheritable(socket_number, False)
        self._client = Connection(socket_number)
        self._job: Job | None = None
        self._has_no_machine = False
        self._config: pytest.Config
        self._items: list[pytest.Item] = []
        self._failed_collection: pytest.CollectReport | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        self._config = config
        vars(config.option).update(_OPTIONS)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """It returns only in a child."""
        while self._job is None:
            try:
                self._serve(self._client.recv())
            except (EOFError, OSError):
                os._exit(0)

    def _serve(self, job: Job) -> None:
        if job.preloads_torch:
            importlib.import_module("torch")
        if stand_ins.has_read_machine():
            # A conftest or a plug-in has asked about GPUs, so only this first machine is served.
            self._client.send((os.getpid(), False))
            return self._become_child(job)
        gc.freeze()  # or a collection visits, and so copies, all of torch
        if (child := os.fork()) == 0:
            os.setsid()
            die_with_parent()
            return self._become_child(job)
        self._client.send((child, True))
        self._client.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def _become_child(self, job: Job) -> None:
        self._client.close()
        self._job = job
        os.environ.clear()
        os.environ.update(job.environment)
        # It has the package of a machine's registered back end.
        sys.path += filter(None, job.environment.get("PYTHONPATH", "").split(os.pathsep))
        self._config.args[:] = [job.path]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._failed_collection = report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        assert self._job
        try:
            item = next((item for item in self._items if names_of(item) == self._job.names), None)
            if item and mark_of(item) != self._job.mark:
                reason = "this id has another machine in its own process: order the parameters"
                self._send("uncollected", (False, reason))
            elif item:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            elif failure := self._failed_collection:
                self._send("uncollected", (failure.skipped, failure.longreprtext))
            else:
                reason = "the test is not there on the simulated machine: does its id vary?"
                self._send("uncollected", (False, reason))
        except pytest.exit.Exception as request:
            self._send("exit", str(request))
        except BaseException:
            self._send("uncollected", (False, traceback.format_exc()))
        # Not by the end of the session, whose reports and caches are the first pytest's to write.
        os._exit(0)

    def pytest_runtest_setup(self) -> None:
        if self._job and self._job.problem:
            self._has_no_machine = True
            pytest.fail(self._job.problem, pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._has_no_machine and vars(report).pop("wasxfail", None) is not None:
            report.outcome = "failed"  # a mistake in the marker is not the expected failure
        config = self._config
        self._send(
            "report", config.hook.pytest_report_to_serializable(config=config, report=report)
        )

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found = warning_message
            self._send(
                "warning",
                (str(found.message), found.category.__name__, found.filename, found.lineno),
            )

    def _send(self, kind: str, value: object) -> None:
        assert self._job
        with open(self._job.results, "ab") as file:
            file.write(pickle.dumps((kind, value)))
