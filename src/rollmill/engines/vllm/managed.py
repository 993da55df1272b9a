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
from rollmill.core.generation import ModelFiles
from rollmill.core.progress import say
from rollmill.engines.gpus import lease_gpus
from rollmill.engines.server.client import Client
from rollmill.engines.server.routing import Server
from rollmill.engines.server.wire import Fault
from rollmill.engines.vllm.command import copies, serve_command
from rollmill.engines.vllm.process import Process, running

POLL_S = 0.2
_DEFAULT_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class ManagedClient(Client):
    def __init__(self, model: Model, port: int, name: str, key: str, process: Process) -> None:
        super().__init__(model, [f"http://127.0.0.1:{port}"], name, key, copies=copies(model))
        self._process = process

    async def wait_until_ready(self) -> None:
        [server], limit_s = self._router.servers, self._model.startup_timeout_s
        give_up_at = time.monotonic() + limit_s
        while time.monotonic() < give_up_at:
            self._process.require_running()
            with suppress(Fault):
                patience_s = max(give_up_at - time.monotonic(), POLL_S)
                if isinstance(await self._transport.send(server, "/health", None, min(patience_s, 5)), bytes):
                    if self._name in await self._served_names(server):
                        return
                    raise self._process.failure(
                        f"was started at {server.url}, but another model answers there"
                    )
            await asyncio.sleep(POLL_S)
        raise self._process.failure(f"was not ready after {limit_s:g} s (`startup_timeout_s`)")

    async def _pause_or_give_up(self, fault: Fault, tried: list[Server]) -> None:
        """A server that has exited will not come back, and only its log says why it failed."""
        self._process.require_running()
        if len(tried) > self._model.retries:
            raise self._process.failure(str(fault))
        await super()._pause_or_give_up(fault, tried)


@asynccontextmanager
async def open_vllm(model: Model, files: ModelFiles, log: Path) -> AsyncIterator[Client]:
    # The name proves that the port is ours, and the key keeps the machine's other users off the model.
    name, key = f"rollmill-{secrets.token_hex(4)}", secrets.token_hex(16)
    async with AsyncExitStack() as stack:
        lease = await stack.enter_async_context(lease_gpus(model.job_gpus, model.gpu_memory_share))
        async with lease.turn_to_start():
            port = _free_port()
            command = serve_command(model, files, name, port)
            environment = _DEFAULT_ENVIRONMENT | dict(os.environ)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
            environment["VLLM_API_KEY"] = key
            # vLLM compiles kernels with the tools of its own environment, which is not activated.
            if (tools := str(Path(command[0]).parent)) not in os.get_exec_path():
                environment["PATH"] = os.pathsep.join([tools, *os.get_exec_path()])
            place = f"GPU {', '.join(lease.devices)}" if lease.devices else "the CPU"
            say(f"Starting vLLM on {place}. Its log is {log}.")
            process = stack.enter_context(running(command, environment, log, lease.descriptor))
            client = await stack.enter_async_context(aclosing(ManagedClient(model, port, name, key, process)))
            await client.wait_until_ready()
        yield client


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
