"""Samples with distilabel, which asks for all of a prompt's samples in one request.

Usage: peer_distilabel.py PROMPTS URL K
"""

import json
import os
import sys
from pathlib import Path

from distilabel.models import OpenAILLM
from distilabel.pipeline import Pipeline
from distilabel.steps import LoadDataFromDicts
from distilabel.steps.tasks import TextGeneration

BATCH_SIZE = 50


class Completion(TextGeneration):
    """A string goes to `/v1/completions`, as the other programs' prompts do."""

    def format_input(self, row):
        return row["instruction"]


def main(prompts: str, url: str, k: str) -> None:
    os.environ["DISTILABEL_LOG_LEVEL"] = "WARNING"  # by default it pays for a line about each request
    rows = [{"instruction": json.loads(line)["text"]} for line in Path(prompts).read_text().splitlines()]
    sampling = {"temperature": 0.7, "max_new_tokens": 1024}
    model = OpenAILLM(model="planner", base_url=f"{url}/v1", api_key="unused", generation_kwargs=sampling)
    with Pipeline("samples", cache_dir="cache") as pipeline:
        step = Completion(
            llm=model, num_generations=int(k), group_generations=True, input_batch_size=BATCH_SIZE
        )
        LoadDataFromDicts(data=rows, batch_size=BATCH_SIZE) >> step
    pipeline.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
