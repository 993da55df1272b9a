"""An environment's typed functions as tools: their specs for a prompt, and running a model's calls.

A mistake of the model's comes back to it as text. A fault inside a tool stops its task.
"""

import asyncio
import functools
import inspect
import json
import threading
import time
import types
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import pydantic
from pydantic_core import to_jsonable_python

from rollmill.core.errors import RollmillError, UserCodeError, suggest
from rollmill.core.generation import Mistake
from rollmill.core.ids import file_digest
from rollmill.core.task import Task
from rollmill.environments.asking import Ask, asking
from rollmill.environments.base import Environment, Session, defines
from rollmill.environments.user_code import PACKAGE, blaming, describe
from rollmill.prompts.calls import ToolCall, Untyped
from rollmill.prompts.literals import whole_literal
from rollmill.prompts.tools import served_tool

Tool = Callable[..., Any]

MOST_CHARACTERS = 16_000  # of one result

_SETTINGS = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class ToolResult(NamedTuple):
    text: str
    mistake: Mistake | None = None


class _Clock:
    """One call's time limit, which stands still while the tool waits for a model."""

    def __init__(self, limit: asyncio.Timeout) -> None:
        self.limit, self.waited_s, self.is_running = limit, 0.0, True
        self._waits, self._stopped_at, self._deadline = 0, 0.0, limit.when() or 0.0

    def count_waits(self, change: int) -> None:
        if self._waits:
            self.waited_s += time.monotonic() - self._stopped_at
        self._waits, self._stopped_at = self._waits + change, time.monotonic()
        if self.is_running and not self.limit.expired():
            self.limit.reschedule(None if self._waits else self._deadline + self.waited_s)


_clock = ContextVar[_Clock | None]("clock", default=None)


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For a wait that is not the doing of the tool in which it may happen."""
    if clock := _clock.get():
        clock.count_waits(1)
    try:
        yield
    finally:
        if clock:
            clock.count_waits(-1)


def tools_of(environment: Environment, task: Task) -> Sequence[Tool]:
    with blaming(environment, "tools", f"task '{task.task_id}'"):
        return list(environment.tools(task))


def session_tools(session: Session) -> Sequence[Tool]:
    """A session that reads commands from text may keep anything else under this name."""
    tools: object = session.tools
    if inspect.ismethod(tools):
        raise UserCodeError(
            f"{type(session).__name__}.tools must be a list of functions. Set `self.tools` in `__init__`."
        )
    return tools if isinstance(tools, Sequence) and all(map(callable, tools)) else ()


def shown_tools(environment: Environment, task: Task) -> Sequence[Tool]:
    """For a prompt, which precedes its episodes. A session is opened just to see its tools."""
    if defines(environment, "tools"):
        return tools_of(environment, task)

    async def placeholder(ask: Ask) -> str:
        return "(no reply)"

    async def look() -> Sequence[Tool]:
        subject = f"task '{task.task_id}', when opened only for its tools, which `tools(task)` would spare"
        with asking(placeholder), blaming(environment, "session", subject):
            async with environment.session(task) as session:
                return session_tools(session)

    with ThreadPoolExecutor(1) as thread:  # the caller's may be running a loop
        return thread.submit(asyncio.run, look()).result()


def specs_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """In the nested form that servers hand to a chat template."""
    specs = [_spec(tool) for tool in tools]
    if len({spec["function"]["name"] for spec in specs}) < len(specs):
        raise UserCodeError(f"Two tools have one name: {', '.join(tool.__name__ for tool in tools)}.")
    return specs


def other_files(tools: Sequence[Tool], known: Container[Path]) -> list[str]:
    """A digest of each tool's file that is not `known`, such as a library's, as it was first seen."""
    files = (inspect.unwrap(tool).__code__.co_filename for tool in tools)
    return [_first_digest(file) for file in files if not (Path(file) in known or file.startswith(PACKAGE))]


@functools.cache
def _first_digest(file: str) -> str:
    return file_digest(Path(file)) if Path(file).is_file() else ""


def _spec(tool: Tool) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as reading

    try:
        summary, described, _ = reading.parse_google_format_docstring(inspect.getdoc(tool) or "")  # type: ignore[no-untyped-call, unused-ignore]
        if not summary:
            raise ValueError("it has no docstring")
        # transformers insists on a line for each argument. The name of one may say enough.
        signature = inspect.signature(tool)
        lines = "".join(f"\n    {name}: {described.get(name, name)}" for name in signature.parameters)
        stand_in: Any = types.FunctionType((lambda: None).__code__, {}, tool.__name__)
        stand_in.__signature__, stand_in.__annotations__ = signature, get_type_hints(tool)
        stand_in.__doc__ = f"{summary}\n\nArgs:{lines}" if lines else summary
        return served_tool(reading.get_json_schema(stand_in))
    except Exception as error:
        raise UserCodeError(
            f"{getattr(tool, '__name__', tool)!r} cannot be a tool: {error}. A tool is a function with a "
            "docstring and a type for each argument."
        ) from None


class Toolbox:
    """One episode's tools."""

    def __init__(self, tools: Sequence[Tool], task_id: str, timeout_s: float) -> None:
        self._tools, self._task_id, self._timeout_s = (
            {tool.__name__: tool for tool in tools},
            task_id,
            timeout_s,
        )
        self.waited_s = 0.0  # for models that the tools asked

    def typed(self, call: ToolCall) -> ToolCall:
        """Here each argument has its parameter's type, if the call fits its tool."""
        with suppress(KeyError, ValueError):
            return ToolCall(call.name, to_jsonable_python(_checked(self._tools[call.name], call.arguments)))
        return call

    async def call(self, call: ToolCall) -> ToolResult:
        if (tool := self._tools.get(call.name)) is None:
            advice = suggest(call.name[:100], self._tools)
            return ToolResult(f"Error: there is no tool named {call.name!r:.100}. {advice}", "unknown_tool")
        try:
            arguments = _checked(tool, call.arguments)
        except pydantic.ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
            return ToolResult(f"Error: bad arguments for {call.name}. {problems:.1000}.", "bad_arguments")
        result = await self._run(tool, arguments)
        if type(result) is int:  # Python refuses to print one of over 4,300 digits
            result = str(Decimal(result))
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return ToolResult(_bounded(text).encode(errors="replace").decode())

    async def _run(self, tool: Tool, arguments: dict[str, Any]) -> object:
        code = inspect.unwrap(tool).__code__
        if code.co_filename.startswith(PACKAGE):  # ours bound their own time, and may wait for their turn
            return await tool(**arguments)
        failed = f"The tool {tool.__name__} failed on task '{self._task_id}'"
        try:
            async with asyncio.timeout(self._timeout_s) as limit:
                is_async = inspect.iscoroutinefunction(tool)
                with self._timing(limit):
                    return await (tool(**arguments) if is_async else _in_a_thread(tool, arguments))
        except RollmillError:
            raise
        except Exception as error:
            if limit.expired():
                raise UserCodeError(
                    f"{failed}, at {code.co_filename}, line {code.co_firstlineno}: it had not returned after "
                    f"{self._timeout_s:g} s. Raise `grading.timeout_s` if it is only slow."
                ) from None
            raise UserCodeError(
                f"{failed}{describe(error, [(code.co_filename, code.co_firstlineno)])}. It was called with "
                f"{arguments!r:.200}. If that is the model's mistake, catch it and return the complaint."
            ) from error

    @contextmanager
    def _timing(self, limit: asyncio.Timeout) -> Iterator[None]:
        token = _clock.set(clock := _Clock(limit))
        try:
            yield
        finally:
            _clock.reset(token)
            clock.is_running = False
            self.waited_s += clock.waited_s


def _checked(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    hints, parameters = get_type_hints(tool), inspect.signature(tool).parameters
    # Under aliases, since a parameter may be named like one of pydantic's own attributes.
    fields: dict[str, Any] = {
        f"field_{name}": (
            hints[name],
            pydantic.Field(... if each.default is each.empty else None, alias=name),
        )
        for name, each in parameters.items()
    }
    model = pydantic.create_model("arguments", __config__=_SETTINGS, **fields)
    given = {
        name: _meant(value, hints[name]) if name in parameters and isinstance(value, str) else value
        for name, value in arguments.items()
    }
    checked = model.model_validate(given)
    return {name: getattr(checked, f"field_{name}") for name in given}


def _meant(text: str, hint: Any) -> object:
    """The list, number or None that this text spells, if the type takes one.

    A quoted string stays text wherever the type takes text.
    """
    check = pydantic.TypeAdapter(tuple[hint], config=_SETTINGS).validate_python
    fits = False
    with suppress(ValueError):
        (checked,), fits = check([str(text)]), True
        if not (isinstance(text, Untyped) and isinstance(checked, str)):
            return str(text)
    with suppress(ValueError):
        value = whole_literal(text) if fits or text.strip() else None
        if not isinstance(check([value])[0], str):
            return value
    return str(text)


def _in_a_thread(tool: Tool, arguments: dict[str, Any]) -> "asyncio.Future[object]":
    """A daemon, since a pool's thread that hangs would keep the job from ending."""
    done = Future[object]()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(tool(**arguments))
        except (SystemExit, StopIteration) as error:  # which asyncio cannot pass on
            done.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(done)


def _bounded(text: str) -> str:
    half, over = MOST_CHARACTERS // 2, len(text) - MOST_CHARACTERS
    return f"{text[:half]}\n[{over:,} characters left out]\n{text[-half:]}" if over > 0 else text
