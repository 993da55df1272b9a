"""Samples with datatrove. It reads one choice of an answer, so each sample is a request.

Usage: peer_datatrove.py PROMPTS URL K [CHECKPOINT_FOLDER]
"""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


async def sample(document, generate):
    return await generate({"prompt": document.text, "temperature": 0.7, "max_tokens": 1024})


def main(prompts: str, url: str, k: str, checkpoints: str | None = None) -> None:
    config = InferenceConfig(
        "endpoint", "planner", use_chat=False, endpoint_url=url, rollouts_per_document=int(k)
    )
    name = "${rank}_${chunk_index}.jsonl" if checkpoints else "${rank}.jsonl"
    writer = JsonlWriter("samples", name, compression=None)
    steps = [
        JsonlReader(str(Path(prompts).parent), glob_pattern=Path(prompts).name, recursive=False),
        InferenceRunner(sample, config, writer, checkpoints_local_dir=checkpoints),
    ]
    LocalPipelineExecutor(steps, logging_dir="logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
