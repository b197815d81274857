"""Calling a user's function, whether it is sync or async and whether or not it takes the context."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from retinue.extension.context import Context
from retinue.extension.failures import ordinary


@dataclass(frozen=True)
class Invocation:
    """One call from the mesh."""

    context: Context
    threads: Executor


class Function:
    def __init__(self, target: Callable[..., Any]) -> None:
        self._target = target
        parameters = inspect.signature(target, eval_str=True).parameters.values()
        self.name: str = target.__name__
        if any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters):
            raise TypeError(f"`{self.name}` is called with keywords, so it cannot have `/` or `*args`")
        self._context_names = [each.name for each in parameters if _is_context(each)]
        self.parameters = [each for each in parameters if not _is_context(each)]

    def taking(self, *what: str) -> "Function":
        """Refuses a wrong signature now, and not in the middle of a run."""
        required = [each for each in self.parameters if each.default is each.empty]
        if not len(required) <= len(what) <= len(self.parameters):
            raise TypeError(f"`{self.name}` must take {', '.join(what) or 'nothing'}, and may take a `Context`")
        return self

    async def __call__(self, invocation: Invocation, /, *values: object, **arguments: object) -> object:
        arguments |= {each.name: value for each, value in zip(self.parameters, values, strict=False)}
        arguments |= dict.fromkeys(self._context_names, invocation.context)
        if inspect.iscoroutinefunction(self._target):
            return await self._target(**arguments)
        run = contextvars.copy_context().run
        result = await asyncio.get_running_loop().run_in_executor(invocation.threads, run, self._call, arguments)
        # An async function behind a plain decorator looks sync until it is called.
        return await result if inspect.isawaitable(result) else result

    def _call(self, arguments: dict[str, object]) -> object:
        try:
            return self._target(**arguments)
        except (StopIteration, GeneratorExit, KeyboardInterrupt) as error:
            # A future cannot deliver the first two. The last would stop the server, and Ctrl-C never comes to a thread.
            raise ordinary(error) from error


def _is_context(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "context"
    return parameter.annotation in (Context, Context | None)
