"""Signatures that list the options of a record, so that each option is declared once."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any, Concatenate, Protocol


class _Decorator[**P](Protocol):
    def __call__[R](self, function: Callable[..., R]) -> Callable[Concatenate[Any, P], R]: ...


def expose_keywords[**P](record_type: Callable[P, Any]) -> _Decorator[P]:
    """Show a function's `**keywords` to editors and to `help` as the fields of `record_type`."""

    def set_signature[R](function: Callable[..., R]) -> Callable[..., R]:
        *named, _ = (declared := signature(function)).parameters.values()
        named += [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for name, parameter in signature(record_type).parameters.items()
            if name not in declared.parameters
        ]
        function.__dict__["__signature__"] = declared.replace(parameters=named)
        return function

    return set_signature
