"""The exceptions that users see, and the argument checks that raise them."""

import importlib.util
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple


class CaviaError(ValueError):
    """An error that the user can correct. `str(error)` is one line that names the cause.

    Args:
        message: the cause, in terms that apply to every interface. It names no command-line flag.
        hint: advice that names commands, flags or other files. The command line prints it after
            the message, a traceback shows it as a note, and the web page omits it.
    """

    def __init__(self, message: str = "", hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint
        if hint:
            self.add_note(hint)

    def format_with_hint(self) -> str:
        """Returns the message, followed by the hint if there is one."""
        return f"{self} {self.hint}" if self.hint else str(self)


class Cancelled(CaviaError):
    """Raised by `Step.cancel`, which a sampling callback calls to stop the generation."""


class MissingInputsError(CaviaError):
    """Reports every model and data set that a run lacks, on one line each.

    Args:
        errors: one error for each missing input.
    """

    def __init__(self, errors: Sequence[CaviaError]) -> None:
        hints = [error.hint for error in errors if error.hint]
        super().__init__("\n".join(map(str, errors)), "\n".join(hints) or None)
        self.errors = list(errors)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors,)

    def format_with_hint(self) -> str:
        """Returns one line for each error, with its own hint."""
        return "\n".join(error.format_with_hint() for error in self.errors)


class CaviaWarning(NamedTuple):
    """A sign that a valid request is not what the user meant. Each interface shows it its way."""

    option: str  # the name of the request's option that it concerns
    message: str  # as in `CaviaError`
    hint: str

    def format_with_hint(self) -> str:
        """Returns the message, followed by the hint."""
        return f"{self.message} {self.hint}"


def format_for_terminal(error: BaseException) -> str:
    """Returns the text that the command line prints for `error`: its message and any hint."""
    return error.format_with_hint() if isinstance(error, CaviaError) else str(error)


def require_extra(extra: str, *modules: str) -> None:
    """Raises CaviaError, with the install command for `extra`, unless all `modules` are found."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CaviaError(
                f'This needs {module}. In the cavia_jax checkout, run: pip install ".[{extra}]"'
            )


def check_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Returns `value` as an int. Raises CaviaError, naming `name`, if it is out of range."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise CaviaError(f"{name} must be an integer from {minimum} to {maximum}, not {value}.")
    return int(value)


def check_non_negative(name: str, value: Any) -> float:
    """Returns `value` as a float. Raises CaviaError, naming `name`, unless it is finite and ≥ 0."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise CaviaError(f"{name} must be a finite number, 0 or more, not {value}.")
    return float(value)


def check_pair(name: str, value: Any) -> tuple[Any, Any]:
    """Returns `value` as a pair, repeating a single number. Raises CaviaError for more than two."""
    import numpy as np  # `cavia --help` imports this module, and must not wait for NumPy

    values = np.ravel(value).tolist()
    if len(values) not in (1, 2):
        raise CaviaError(f"{name} takes one number or two, not {len(values)}.")
    return values[0], values[-1]
