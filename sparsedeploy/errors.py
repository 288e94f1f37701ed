"""Exceptions whose messages are addressed to the user, and their exit statuses."""

import re
from collections.abc import Iterable
from contextvars import ContextVar
from difflib import get_close_matches

is_command_line = ContextVar("is_command_line", default=False)

# An option and its value: a number or a quoted string after a space, or any word after "=".
_OPTION = re.compile(
    r"(?<![^\s(])--(?P<negation>no-)?(?!help|scheduler)(?P<name>[a-z][a-z-]*)"
    r"(?:[ =](?P<literal>'[^']*'|-?\d+(?:\.\d+)?(?![\w,.]\w|\w))|=(?P<word>\S*\w))?"
)
# The keywords that are not the option's name with underscores.
_KEYWORDS = {"seed": "random_state", "jobs": "n_jobs", "covariate": "covariates", "block": "blocks"}


class UserError(Exception):
    """A message names each parameter as `--option-name`, or as `--option-name=word` with a value.

    Python callers see its keyword.
    """

    def __str__(self) -> str:
        message = super().__str__()
        return _OPTION.sub(_format_option if is_command_line.get() else _format_keyword, message)


class InputError(UserError, ValueError):
    """Invalid input or usage. The command line exits with status 2."""


class CheckError(UserError):
    """The input is valid, but a check failed. The command line exits with status 1."""


class ToleranceError(CheckError):
    """No fixed-point form of the model is within the tolerance."""


class BudgetError(CheckError):
    """No model fits the budget."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the closest of `known_names`, or an empty string."""
    by_casefold = {candidate.casefold(): candidate for candidate in known_names}
    closest = get_close_matches(name.casefold(), by_casefold, n=1)
    return f"; did you mean {by_casefold[closest[0]]!r}?" if closest else ""


def _format_option(option: re.Match[str]) -> str:
    return re.sub(r"^([a-z-]+)=", r"\1 ", option[0])


def _format_keyword(option: re.Match[str]) -> str:
    keyword = _KEYWORDS.get(option["name"], option["name"].replace("-", "_"))
    if option["negation"]:
        return f"{keyword}=False"
    value = repr(option["word"]) if option["word"] else option["literal"]
    return f"{keyword}={value}" if value else keyword
