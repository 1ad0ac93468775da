"""Puts the extension's answer tables in front of the query."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from _torch_peer import _C

if TYPE_CHECKING:
    Query = TypeVar("Query", bound=Callable[..., bool])


def with_warm_path(
    function: Query, device_type: str | None = None, pickled_as: tuple[Any, ...] | None = None
) -> Query:
    """Returns a callable that gives a remembered answer from C, and otherwise calls `function`.

    With a device type, bare ints mean that type.

    Dynamo cannot trace C, and follows `__call__` instead. Python itself never runs that method.
    """

    class Traceable:
        __slots__ = ()
        __wrapped__ = staticmethod(function)

        def __call__(self, *arguments: Any, **keywords: Any) -> bool:
            return function(*arguments, **keywords)

        def __getattr__(self, name: str) -> Any:
            if name in ("__name__", "__qualname__", "__annotations__"):
                return getattr(function, name)
            raise AttributeError(name)

        def __get__(self, *owner: object) -> object:  # so that help() takes it for a function
            return self

        def __reduce__(self) -> str | tuple[Any, ...]:
            return pickled_as or function.__name__

        def __repr__(self) -> str:
            return f"<function torch_peer.{function.__name__}>"

    query = _C.warm_call(Traceable, function, device_type)
    # A property, as help() leaves out text that an object shares with its class.
    type(query).__doc__ = property(lambda _: function.__doc__)  # type: ignore[assignment]
    return query
