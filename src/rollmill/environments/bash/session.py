"""One episode's side of the conversation: finds each reply's command, runs it and words the result."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollmill.core.config.environments import Sandbox
from rollmill.core.resources import usable_cores
from rollmill.environments.base import Session, Step
from rollmill.environments.bash.files import EXECUTABLE, File
from rollmill.environments.bash.inside.supervisor import MAX_WRITTEN_BYTES
from rollmill.environments.bash.repository import Repository
from rollmill.environments.bash.sandbox import CommandResult, Workspace
from rollmill.store.secrets import masked

Value = TypeVar("Value")

SUBMIT = "submit"
REMINDER = (
    "Your reply had no command. Answer with one sentence and one closed ```bash block. "
    "When you have finished, run the command `submit`."
)
SLOTS_PER_CORE = 4
SLOT_LEASE_S = 0.5
MAX_THREADS = 4096
_TOOLS = {f"bin/{SUBMIT}": File(EXECUTABLE, b'#!/bin/sh\n: > "${0%/bin/*}/submitted"\n')}


class Scheduler:
    """Lets a few commands a core start at once. A slow one gives up its slot, so it holds up no other."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(SLOTS_PER_CORE * usable_cores())
        self._threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="sandbox")

    async def run(self, work: Callable[[], Value]) -> Value:
        async with self._slots:
            running = self.start(work)
            running.add_done_callback(lambda done: done.cancelled() or done.exception())  # if abandoned
            await asyncio.wait([running], timeout=SLOT_LEASE_S)
        return await running

    def start(self, work: Callable[[], Value]) -> asyncio.Future[Value]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def shell_tool(run: Callable[[str], Awaitable[str]] | None) -> Callable[[str], Awaitable[str]]:
    """Without `run`, it serves only to be described."""

    async def bash(command: str) -> str:
        """Runs a shell command at the root of the repository, and gives its exit code and its output.

        Args:
            command: A bash command. It has no network and no terminal.
        """
        assert run
        return await run(command)

    return bash


class BashSession(Session):
    """The sandbox starts at the first command, so an episode that is waiting for a model holds none."""

    tools_replace_step = True

    def __init__(self, sandbox: Sandbox, repository: Repository, scheduler: Scheduler) -> None:
        self._sandbox, self._repository, self._scheduler = sandbox, repository, scheduler
        self._workspace = Workspace(sandbox, repository.image)
        self._started = False
        self.tools = [shell_tool(self._output_of)]

    async def step(self, reply: str) -> Step:
        command = find_command(reply)
        if command is None:
            if reply.strip().strip("`").strip() == SUBMIT:
                return Step(action=SUBMIT, observation=None)
            return Step(action=None, observation=REMINDER)
        if command == SUBMIT:
            return Step(action=SUBMIT, observation=None)
        result, submitted = await self._scheduler.run(lambda: self._run(command))
        observation = None if submitted else describe(result, self._sandbox, self._sandbox.command_timeout_s)
        return Step(action=command, observation=observation, seconds=result.seconds)

    async def _output_of(self, command: str) -> str:
        result, _ = await self._scheduler.run(lambda: self._run(command))
        return describe(result, self._sandbox, self._sandbox.command_timeout_s)

    async def answer(self) -> str:
        """A unified diff, empty where nothing changed."""
        return await self._scheduler.run(self._patch) if self._started else ""

    async def close(self) -> None:
        await asyncio.shield(self._scheduler.start(self._workspace.close))

    def _run(self, command: str) -> tuple[CommandResult, bool]:
        """Also says whether it ran `submit`, as in `pytest && submit`."""
        workspace, repository = self._workspace, self._repository
        if not self._started:
            workspace.start(repository.files | repository.history(), origin=repository.folder, tools=_TOOLS)
            self._started = True
        result = workspace.run(command, self._sandbox.command_timeout_s)
        if SUBMIT not in command:
            return result, False
        with workspace.inspect(workspace.root / "venv") as venv:
            return result, os.path.lexists(venv / "submitted")

    def _patch(self) -> str:
        with self._workspace.inspect(self._workspace.repository) as copy:
            return self._repository.patch_to(copy)


def describe(result: CommandResult, sandbox: Sandbox, timeout_s: float) -> str:
    headline = {
        "exited": f"Exit code {result.code}.",
        "timeout": f"Stopped after the time limit of {timeout_s:g} s.",
        "memory": f"Stopped for using more than {sandbox.memory_mb:,} MB of memory.",
        "processes": f"Stopped for running more than {sandbox.max_processes:,} processes.",
        "output": f"Stopped for writing more than {MAX_WRITTEN_BYTES // 10**6} MB of output.",
    }[result.ending]
    output = masked(result.output, sandbox.env).rstrip()  # observations are exported
    return f"{headline}\n{output}" if output else f"{headline} No output."


# Finds the command or the patch in a model's reply, whose reasoning has been taken out.

SHELLS = ("bash", "sh", "shell", "zsh")
MAX_UNCLOSED = 4  # each costs a pass over the rest of the reply
_FENCE = re.compile(r"([^`]*+)(`{3,}+)[ \t]*+([^`\s]*+)[^`]*+|( *+)(~{3,}+)[ \t]*+([^~\s]*+).*")
_ONE_LINE = re.compile(r"```(?:bash|sh|shell)[ \t]++(.+?)```")
_HEREDOC = re.compile(r"(?<!<)<<-?[ \t]*[\\'\"]?([A-Za-z_][\w-]*)")


def find_command(content: str) -> str | None:
    """The first shell block. One that never closes may be half a command."""
    blocks = (body.strip() for language, body in _blocks(content) if language in SHELLS)
    return next(filter(None, blocks), None)


def find_patch(content: str) -> str | None:
    if content.startswith(("diff --git ", "--- ")):
        return content
    return next((f"{body}\n" for language, body in _blocks(content) if language in ("diff", "patch")), None)


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each closed block's language and body."""
    lines = text.replace("\r\n", "\n").split("\n")
    last_seen = {line.strip(): number for number, line in enumerate(lines)}
    position = unclosed = 0
    while position < len(lines) and unclosed <= MAX_UNCLOSED:
        line, position = lines[position], position + 1
        if line.count("```") == 2 and (short := _ONE_LINE.search(line)):
            yield "bash", short[1]
        elif opening := _FENCE.fullmatch(line):
            before, fence, language = (part for part in opening.groups() if part is not None)
            language = language.lower()
            if before.strip() and (not language or not line.rstrip().lower().endswith(language)):
                continue  # a sentence about fences
            end = _closing(lines, position, fence, last_seen if language in SHELLS else {})
            if end is None:
                unclosed += 1
                continue
            body = [*lines[position:end], lines[end].partition(fence)[0]]
            indent = "" if before.strip() else before
            yield language, "\n".join(each.removeprefix(indent) for each in body).removesuffix("\n")
            # The next block may open on the line that closes this one.
            position, lines[end] = end, lines[end].partition(fence)[2].lstrip(fence[0])


def _closing(lines: list[str], start: int, fence: str, last_seen: dict[str, int]) -> int | None:
    """The line that closes a block, passing over the blocks and here-documents inside it."""
    delimiter, depth = None, 0
    for number in range(start, len(lines)):
        line = lines[number].strip()
        before, found, after = line.partition(fence)
        after = after.lstrip(fence[0])
        if delimiter:
            delimiter = None if line == delimiter else delimiter
        elif found and not before and after[:1].isalpha():
            depth += fence not in after
        elif found and not (before and after):
            if not depth:
                return number
            depth -= 1
        elif (heredoc := _HEREDOC.search(line)) and last_seen.get(heredoc[1], 0) > number:
            delimiter = heredoc[1]
    return None
