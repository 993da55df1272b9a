"""The `vllm` engine: lease GPUs, start a server, hand out its client, and stop it whatever happens."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import ModelFiles
from rollmill.core.progress import say
from rollmill.engines.gpus import Lease, lease_gpus
from rollmill.engines.server.client import Client
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.routing import Server
from rollmill.engines.server.wire import Fault
from rollmill.engines.vllm.command import copies, serve_command, slots
from rollmill.engines.vllm.process import Process, running
from rollmill.engines.vllm.toolchain import search_path

POLL_S = 0.2
_DEFAULT_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class ManagedDispatcher(Dispatcher):
    """A server that has exited will not come back, and only its log says why it failed."""

    def __init__(self, model: Model, port: int, key: str, process: Process) -> None:
        super().__init__(model, [f"http://127.0.0.1:{port}"], key)
        self._process = process

    def check_running(self) -> None:
        self._process.require_running()

    def failure(self, server: Server, problem: str) -> InfrastructureError:
        return self._process.failure(problem)


async def _wait_until_ready(client: Client, dispatcher: Dispatcher, name: str, limit_s: float) -> None:
    [server], give_up_at = dispatcher.router.servers, time.monotonic() + limit_s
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
    model: Model, files: ModelFiles, log: Path, held: Lease | None = None
) -> AsyncIterator[Client]:
    # The name proves that the port is ours, and the key keeps the machine's other users off the model.
    name, key = f"rollmill-{secrets.token_hex(4)}", secrets.token_hex(16)
    async with AsyncExitStack() as stack:
        lease = await stack.enter_async_context(lease_gpus(model.job_gpus, model.gpu_memory_share, held))
        async with lease.turn_to_start():
            port = _free_port()
            command = serve_command(model, files, name, port)
            environment = _DEFAULT_ENVIRONMENT | dict(os.environ)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
            environment["VLLM_API_KEY"] = key
            environment["PATH"] = search_path(command[0])
            place = f"GPU {', '.join(lease.devices)}" if lease.devices else "the CPU"
            say(f"Starting vLLM on {place}. Its log is {log}.")
            process = stack.enter_context(running(command, environment, log, lease.descriptor))
            dispatcher = ManagedDispatcher(model, port, key, process)
            client = await stack.enter_async_context(aclosing(Client(model, name, dispatcher, files.folder)))
            client.fit_to(slots(model) * copies(model))
            await _wait_until_ready(client, dispatcher, name, model.startup_timeout_s)
        yield client


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
