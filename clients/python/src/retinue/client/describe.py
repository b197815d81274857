"""Making `help()` useful on methods that are made from plans."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def described_by(plan: Callable[..., Any], method: F) -> F:
    """Gives a method its plan's name, docstring and parameters. `functools.wraps` would leave out `self`."""
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [each for each in inspect.signature(plan).parameters.values() if each.name != "self"]
    vars(method)["__signature__"] = inspect.Signature([receiver, *parameters])
    method.__name__ = method.__qualname__ = plan.__name__
    method.__doc__ = plan.__doc__
    return method
