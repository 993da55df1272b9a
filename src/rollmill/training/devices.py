"""The GPUs of a training job, leased so that it does not land on one that an engine is using."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from rollmill.core.config.models import Model
from rollmill.core.config.training import Recipe
from rollmill.engines.gpus import Lease, lease_gpus, visible_gpus


@contextmanager
def training_gpus(recipe: Recipe, model: Model) -> Iterator[Lease]:
    """Inside, this process and its children see the leased GPUs alone. CUDA must not have started yet."""
    count = recipe.job_gpus(model.job_gpus)
    if recipe.gpus is None and model.gpus is None and not count:
        count = min(len(visible_gpus()), 1)  # as the transformers engine does
    with asyncio.Runner() as runner:
        held = AsyncExitStack()
        lease = runner.run(held.enter_async_context(lease_gpus(count, share=1.0)))
        before = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order that leases are numbered in
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
        try:
            yield lease
        finally:
            if before is None:
                del os.environ["CUDA_VISIBLE_DEVICES"]
            else:
                os.environ["CUDA_VISIBLE_DEVICES"] = before
            runner.run(held.aclose())
