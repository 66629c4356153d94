"""Distinguishes transient storage errors from corrupt files, and retries the former."""

import errno
import functools
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from cavia_jax.errors import CaviaError

# Delays between attempts, in addition to the faster retries inside each client.
RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)

_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ENOTCONN)  # of network and FUSE file systems
# TensorStore raises only ValueError, and begins its message with a status.
_TRANSIENT_STATUS = re.compile(
    r"^(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):"
    rf"|os_error_code='({'|'.join(map(str, _TRANSIENT_ERRNOS))})'"
)
_DENIED_STATUS = re.compile(r"(PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED):")
_MISSING_PATH_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

log = logging.getLogger(__name__)


class StorageUnavailableError(CaviaError):
    """Storage still fails after every retry. The same operation may succeed later."""


def with_retries(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Wraps the idempotent `function` so that it is retried after transient storage errors.

    The wrapper raises StorageUnavailableError once `RETRY_DELAYS_SECONDS` is exhausted.
    """

    @functools.wraps(function)
    def call_with_retries(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        delays = iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return function(*args, **kwargs)
            except StorageUnavailableError:  # an inner call has retried already
                raise
            except Exception as error:
                if not is_transient_error(error):
                    if _is_gcsfs_error(error):  # which is not an OSError
                        message = f"The bucket refuses: {describe_root_cause(error)}"
                        raise CaviaError(message) from error
                    raise
                cause = describe_root_cause(error)
                delay = next(delays, None)
                if delay is None:
                    raise StorageUnavailableError(
                        f"Storage does not answer: {cause}", hint="Run the same command again."
                    ) from error
                log.warning(f"Storage failed: {cause} Trying again in {delay:g} s.")
            time.sleep(delay)

    return call_with_retries


def is_transient_error(error: BaseException) -> bool:
    """Returns whether `error` or one of its causes is a storage error that a retry may fix."""
    gcsfs = sys.modules.get("gcsfs")  # it raises nothing before it is imported
    return any(
        isinstance(cause, TimeoutError | StorageUnavailableError)
        or (isinstance(cause, OSError) and cause.errno in _TRANSIENT_ERRNOS)
        or (type(cause) is ValueError and _TRANSIENT_STATUS.search(str(cause)))
        or (gcsfs and gcsfs.retry.is_retriable(cause))
        for cause in _iterate_causes(error)
    )


def is_storage_error(error: BaseException) -> bool:
    """Returns whether `error` is a storage failure or denial, and so no evidence of corruption."""
    return is_transient_error(error) or any(
        (isinstance(cause, OSError) and not isinstance(cause, _MISSING_PATH_ERRORS))
        or (type(cause) is ValueError and _DENIED_STATUS.match(str(cause)))
        or _is_gcsfs_error(cause)
        for cause in _iterate_causes(error)
    )


def describe_root_cause(error: BaseException) -> str:
    """Returns the first line of the innermost cause of `error`, as a sentence."""
    *_, root = _iterate_causes(error)
    line = (str(root) or repr(root)).splitlines()[0].split(" [source locations")[0]
    if len(line) > 300:  # TensorStore names the cause last, after several paths
        line = f"{line[:100]}…{line[-200:]}"
    return line.rstrip(".") + "."


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, then each error in its `__cause__` chain."""
    while error:
        yield error
        error = error.__cause__


def _is_gcsfs_error(error: BaseException) -> bool:
    return type(error).__module__.startswith("gcsfs.")
