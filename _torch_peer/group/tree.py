"""Gathers one report from each rank through a tree of keys, so that no rank handles them all.

A node covers a span of ranks. Each child appends its tally to the node's key, and the last to do so
joins them and takes the result to the parent. Nobody waits here.
"""

import struct
from collections.abc import Iterator
from typing import Any

from _torch_peer.group.tally import Tally

# Wider means fewer requests for the last rank to arrive, and more bytes.
FAN_IN = 24

# A child's first rank, and the length of its tally.
_HEADER = struct.Struct("<II")


def peek(store: Any, key: str) -> bytes:
    """A key's value, or nothing. Unlike `get`, it does not wait for a key that is absent."""
    value = bytes(store.compare_set(key, "?", "?"))
    return b"" if value == b"?" else value


class Tree:
    def __init__(self, store: Any, prefix: str, size: int) -> None:
        self._store, self._prefix, self._size = store, prefix, size
        self._root_span = FAN_IN
        while self._root_span < size:
            self._root_span *= FAN_IN
        #: The keys of the nodes that this rank has joined, which are its to delete.
        self.finished_keys: list[str] = []

    def submit(self, first: int, tally: Tally, span: int = 1) -> Tally | None:
        """Takes one rank's report, or a node's, and gives everyone's if that was the last."""
        while span < self._root_span:
            child, span = first, span * FAN_IN
            first -= first % span
            key, packed = self._key(first, span), tally.pack()
            self._store.append(key, _HEADER.pack(child, len(packed)) + packed)
            children = self._children(first, span)
            if self._store.add(f"{key}/count", 1) != len(children):
                return None
            self.finished_keys += [key, f"{key}/count"]
            arrived = self._read(first, span)
            if len(arrived) < len(children):  # a rank that was restarted has counted twice
                return None
            tally = Tally.join(arrived[child] for child in children)
        return tally

    def search(self) -> Iterator[Tally | int]:
        """In rank order, the tallies that are there, and each rank that has sent nothing."""
        return self._search(0, self._root_span)

    def _search(self, first: int, span: int) -> Iterator[Tally | int]:
        arrived = self._read(first, span)
        for child in self._children(first, span):
            if child in arrived:
                yield arrived[child]
            elif span == FAN_IN:
                yield child
            else:
                yield from self._search(child, span // FAN_IN)

    def _key(self, first: int, span: int) -> str:
        return f"{self._prefix}/{first}+{span}"

    def _children(self, first: int, span: int) -> range:
        return range(first, min(first + span, self._size), span // FAN_IN)

    def _read(self, first: int, span: int) -> dict[int, Tally]:
        data, at, arrived = peek(self._store, self._key(first, span)), 0, {}
        while at + _HEADER.size <= len(data):
            child, length = _HEADER.unpack_from(data, at)
            at += _HEADER.size + length
            if child in self._children(first, span):
                count = min(span // FAN_IN, self._size - child)
                arrived[child] = Tally.unpack(data[at - length : at], count)
        return arrived
