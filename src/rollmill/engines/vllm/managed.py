"""The `vllm` engine: lease GPUs, start a server, hand out its client, and stop it whatever happens."""

import asyncio
import itertools
import json
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.config.models import LORA_RANKS, Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.progress import say
from rollmill.engines.adapters import rank
from rollmill.engines.availability import find_program
from rollmill.engines.checkpoints import saved_stop_ids
from rollmill.engines.gpus import Lease, lease_gpus, query_gpus
from rollmill.engines.protocol import Role
from rollmill.engines.server.client import Client
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.transport import Fault, Server, allow_connections
from rollmill.engines.toolchain import search_path
from rollmill.engines.vllm import supervisor
from rollmill.store.secrets import masked

CPU_SLOTS, GPU_SLOTS, LARGE_GPU_SLOTS, LARGE_GPU_MIB = 128, 256, 1024, 70 * 1024
TAIL_LINES, LINE_CHARACTERS, SEARCHED_BYTES = 15, 400, 16 << 20
# What vLLM puts before a line: the process, then the level, time and place of a log record.
_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) ?)*((?P<level>[A-Z]+) [\d: -]+\[[^]]*\] ?)?")
_RAISED = re.compile(r"[\w.]*(Error|Exception)(: |$)")
_COMPILER_ERROR = re.compile(r"\bfatal( error)? ?: ")
CAUSES, CAUSE_CHARACTERS = 3, 1000
POLL_S = 0.2
_DEFAULT_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def copies(model: Model) -> int:
    return (
        model.job_gpus // model.tensor_parallel_size if model.job_gpus and model.tensor_parallel_size else 1
    )


def slots(model: Model) -> int:
    """The samples that one copy decodes at once. vLLM does not say, so this follows its own defaults."""
    if (given := "".join(model.flags.get("--max-num-seqs", ()))).isdecimal():
        return int(given)
    if not model.job_gpus:
        return CPU_SLOTS
    cards = (line.rpartition(", ") for line in query_gpus("name,memory.total"))
    large = (mib.isdecimal() and int(mib) >= LARGE_GPU_MIB and "A100" not in name for name, _, mib in cards)
    return LARGE_GPU_SLOTS if any(large) else GPU_SLOTS


def serve_command(model: Model, folder: str, names: Mapping[str | None, str], port: int) -> list[str]:
    """`names` has the name in requests for each adapter, and under None that for the model itself."""
    program = find_program(model.command[0])
    if program is None:
        raise InfrastructureError(
            f"There is no program '{model.command[0]}' on this node. Correct `command`."
        )
    options: dict[str, object] = {
        "--host": "127.0.0.1",
        "--port": port,
        "--served-model-name": names[None],
        "--generation-config": "vllm",  # the model's own may cap the length of replies
        "--dtype": model.dtype,
        "--max-model-len": model.context_length,
    }
    if model.job_gpus:
        options["--gpu-memory-utilization"] = model.gpu_memory_share
        options["--tensor-parallel-size"] = model.job_gpus // copies(model)
        options["--data-parallel-size"] = copies(model) if copies(model) > 1 else None
    words, least = [program, *model.command[1:], folder], dict[str, int]()
    if adapters := [adapter for adapter in names if adapter]:
        largest = max(rank(Path(adapter)) for adapter in adapters)
        least["--max-lora-rank"] = next((limit for limit in LORA_RANKS if limit >= largest), largest)
        # All in one batch, or roles would wait for each other. In a mixed batch, vLLM's CPU kernels give a
        # request with no adapter whatever is in the last slot, so there that one stays empty.
        least["--max-loras"] = len(adapters) + (not model.job_gpus)
        modules = [json.dumps({"name": names[adapter], "path": adapter}) for adapter in adapters]
        words += ["--enable-lora", "--lora-modules", *modules]
    for flag, value in options.items():
        if value is not None and flag not in model.flags:
            words += [flag, str(value)]
    words += ["--enable-prompt-tokens-details", *model.args]
    for flag, needed in least.items():  # a limit in `args` knows nothing of training, and the last counts
        if not (given := "".join(model.flags.get(flag, ()))).isdecimal() or int(given) < needed:
            words += [flag, str(needed)]
    return words


@dataclass(frozen=True)
class Process:
    supervisor: subprocess.Popen[bytes]
    log: Path
    log_start: int

    def require_running(self) -> None:
        if (status := self.supervisor.poll()) is not None:
            killed = ", as when memory runs out" if status == 128 + signal.SIGKILL else ""
            raise self.failure(f"exited with status {status}{killed}")

    def failure(self, problem: str) -> InfrastructureError:
        content = b""
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - SEARCHED_BYTES))
            content = file.read()
        text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", content.decode(errors="replace"))
        lines = [line for line in text.splitlines() if line.strip()]
        causes = [f"    {cause[:CAUSE_CHARACTERS]}" for cause in _causes(lines)[:CAUSES]]
        tail = [f"    {line[:LINE_CHARACTERS]}" for line in lines[-TAIL_LINES:]]
        opening = f"vLLM {problem}.{' Its first errors:' if causes else ''}"
        return InfrastructureError("\n".join([opening, *causes, f"The end of {self.log}:", *tail]))


def _causes(lines: list[str]) -> list[str]:
    """A worker's own exception comes long before the one that vLLM ends with, which only points back."""
    causes = []
    for line in lines:
        prefix = _PREFIX.match(line)
        if prefix is None or prefix["level"] in ("DEBUG", "INFO", "WARNING"):  # those it has survived
            continue
        if _RAISED.match(said := line[prefix.end() :]) or _COMPILER_ERROR.search(said):
            causes.append(said.strip())
    return list(dict.fromkeys(causes))


@contextmanager
def running(command: list[str], environment: Mapping[str, str], log: Path, lease: int) -> Iterator[Process]:
    """Stops the server without awaiting anything, so that a second cancellation cannot cut that short."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab", buffering=0) as output:
            named = {
                flag: value
                for flag, value in itertools.pairwise(command)
                if flag.endswith(("-token", "-key"))
            }
            named |= dict(word.split("=", 1) for word in command if "=" in word)
            output.write(os.fsencode(f"$ {masked(shlex.join(command), named)}\n"))
            log_start = output.tell()
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                pass_fds=[lease],
                start_new_session=True,  # a signal to the job's group must spare the supervisor
            )
    except OSError as error:
        raise InfrastructureError(f"Cannot start vLLM with its log at {log}: {error}.") from None
    try:
        yield Process(child, log, log_start)
    finally:
        group, _ = child.communicate()
        if child.returncode < 0 and group:  # the supervisor itself was killed
            with suppress(ProcessLookupError):
                os.killpg(int(group), signal.SIGKILL)


class ManagedDispatcher(Dispatcher):
    """A server that has exited will not come back, and only its log says why it failed."""

    def __init__(self, model: Model, port: int, key: str, process: Process) -> None:
        super().__init__(model, [f"http://127.0.0.1:{port}"], key, copies=copies(model))
        self._process = process

    def check_running(self) -> None:
        self._process.require_running()

    def failure(self, server: Server, problem: str) -> InfrastructureError:
        return self._process.failure(problem)


async def _wait_until_ready(client: Client, dispatcher: Dispatcher, name: str, limit_s: float) -> None:
    server, give_up_at = dispatcher.router.servers[0], time.monotonic() + limit_s
    while time.monotonic() < give_up_at:
        dispatcher.check_running()
        with suppress(Fault):
            patience_s = min(max(give_up_at - time.monotonic(), POLL_S), 5)
            if isinstance(await dispatcher.transport.send(server, "/health", None, patience_s), bytes):
                if name in await client.served_names(server):
                    return
                raise dispatcher.failure(
                    server, f"was started at {server.url}, but another model answers there"
                )
        await asyncio.sleep(POLL_S)
    raise dispatcher.failure(server, f"was not ready after {limit_s:g} s (`startup_timeout_s`)")


@asynccontextmanager
async def open_vllm(
    roles: Sequence[Role], log: Path, held: Lease | None = None
) -> AsyncIterator[list[Client]]:
    """A client for each role."""
    # The name proves that the port is ours, and the key keeps the machine's other users off the model.
    name, key = f"rollmill-{secrets.token_hex(4)}", secrets.token_hex(16)
    model, folder = roles[0][0], str(roles[0][1].loaded[0])
    adapters = dict.fromkeys(filter(None, (files.loaded[1] for _, files in roles)))
    names = {None: name} | {adapter: f"{name}-{number}" for number, adapter in enumerate(adapters, 1)}
    async with AsyncExitStack() as stack:
        lease = await stack.enter_async_context(lease_gpus(model.job_gpus, model.gpu_memory_share, held))
        async with lease.turn_to_start():
            port = _free_port()
            command = serve_command(model, folder, names, port)
            environment = _DEFAULT_ENVIRONMENT | dict(os.environ)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
            environment["VLLM_API_KEY"] = key
            environment["PATH"] = search_path(command[0])
            place = f"GPU {', '.join(lease.devices)}" if lease.devices else "the CPU"
            say(f"Starting vLLM on {place}. Its log is {log}.")
            process = stack.enter_context(running(command, environment, log, lease.descriptor))
            clients, limit_s = [], max(each.startup_timeout_s for each, _ in roles)
            for own, files in roles:
                dispatcher, own_name = ManagedDispatcher(own, port, key, process), names[files.loaded[1]]
                client = Client(own, own_name, dispatcher, files.folder)
                clients.append(await stack.enter_async_context(aclosing(client)))
                client.fit_to(slots(model) * copies(model))
                if files.factored:  # the server knows only the base model's
                    client.fields["stop_token_ids"] = saved_stop_ids(Path(str(files.folder)))
                await _wait_until_ready(client, dispatcher, own_name, limit_s)
        allow_connections(2 * sum(client.concurrency for client in clients))
        yield clients


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
