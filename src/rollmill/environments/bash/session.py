"""One episode's side of the conversation: runs each reply's command and words the result."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.cores import usable_cores
from rollmill.environments.base import Session, Step
from rollmill.environments.bash.files import EXECUTABLE, File
from rollmill.environments.bash.inside.supervisor import MAX_WRITTEN_BYTES
from rollmill.environments.bash.replies import find_command
from rollmill.environments.bash.repository import Repository
from rollmill.environments.bash.workspace import CommandResult, Workspace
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

    def __init__(self, sandbox: Sandbox, repository: Repository, scheduler: Scheduler) -> None:
        self._sandbox, self._repository, self._scheduler = sandbox, repository, scheduler
        self._workspace = Workspace(sandbox)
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
        with workspace.inspect() as root:
            return result, os.path.lexists(root / "venv/submitted")

    def _patch(self) -> str:
        with self._workspace.inspect() as root:
            return self._repository.patch_to(root / "repo")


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
