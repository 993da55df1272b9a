"""CPU time and memory of the engines against the usual ways, measured in one run.

python benchmarks/engines.py transformers [--model NAME]
python benchmarks/engines.py adapters [--model NAME]
python benchmarks/engines.py client
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.generation import Request, Sampling
from rollmill.engines.fetching import fetch_model
from rollmill.engines.pool import EnginePool, open_engine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.scripted_server import Reply, ScriptedServer

SCHEMA = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, country TEXT, joined DATE);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, category TEXT, price REAL, stock INTEGER);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers(id), placed DATE);
CREATE TABLE items (order_id INTEGER REFERENCES orders(id), product_id INTEGER REFERENCES products(id));
"""
ROLES = ("planner", "validator", "fixer")
QUESTIONS = [
    "How many customers live in each country?",
    "Which product is the dearest?",
    "Which customers have placed no order?",
    "What is the mean price in each category?",
]


async def run(model, requests, clock):
    """Returns the completions and the time that they took, without loading."""
    with tempfile.TemporaryDirectory() as folder:
        files = fetch_model(model, Path(folder))
        async with open_engine(model, files, log=Path(folder, "log"), threads=1) as engine:
            completions, waiting, started = [], iter(requests), clock()

            async def work():
                for request in waiting:
                    completions.extend(await engine.complete(request))

            await asyncio.gather(*(work() for _ in range(engine.concurrency)))
            return completions, clock() - started


def in_process(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": f"{SCHEMA}\nAnswer in SQL: {question}"}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    sampling = Sampling(temperature=0.7, top_p=0.9, max_tokens=48)
    requests = [Request(prompt, sampling, 4 * index, 4) for index, prompt in enumerate(prompts)]
    completions, seconds = asyncio.run(run(Model(model=name, gpus=0), requests, time.process_time))
    ours = sum(len(completion.token_ids) for completion in completions) / seconds
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"rollmill: {ours:.1f} tokens per CPU second, peak {peak_mb} MB", flush=True)

    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    inputs = tokenizer(prompts, add_special_tokens=False, padding=True, return_tensors="pt")
    options = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0, "num_return_sequences": 4}
    started = time.process_time()
    replies = network.generate(**inputs, **options, max_new_tokens=48)[
        :, inputs.input_ids.shape[1] :
    ].tolist()
    eos = tokenizer.eos_token_id
    tokens = sum(reply.index(eos) + 1 if eos in reply else len(reply) for reply in replies)
    theirs = tokens / (time.process_time() - started)
    print(f"generate: {theirs:.1f} tokens per CPU second, prompts of {inputs.input_ids.shape[1]} tokens")
    print(f"ratio: {ours / theirs:.1f}")


def make_adapters(name, folder):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for role in ROLES:
        adapted = get_peft_model(network, LoraConfig(r=16, target_modules="all-linear"))
        for key, weight in adapted.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(weight, std=0.02)
        adapted.save_pretrained(folder / role)
        network = adapted.unload()


async def pipeline(name, folder, is_shared):
    """Each question passes through the three roles. Returns the replies and the tokens per CPU second."""
    sampling = Sampling(temperature=0.7, top_p=0.9, max_tokens=16)

    async def grow(text):
        completions = []
        for engine in engines:
            completions += await engine.complete(Request(text, sampling, 0, 4))
            text += completions[-1].text
        return [completion.token_ids for completion in completions]

    async with EnginePool(1) as pool:
        models = [Model(model=name, adapter=str(folder / role), gpus=0) for role in ROLES]
        named = [pool.engine(m, fetch_model(m, folder), folder / "log", "", is_shared) for m in models]
        engines, started = [await each.open() for each in named], time.process_time()
        trees = await asyncio.gather(*(grow(f"{SCHEMA}\n-- {question}\nSELECT") for question in QUESTIONS))
        replies = [reply for tree in trees for reply in tree]
        return replies, sum(map(len, replies)) / (time.process_time() - started)


def measure_pipeline(*arguments):
    return *asyncio.run(pipeline(*arguments)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def adapters(name):
    """Each step has a process of its own, for its peak memory."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        pool.submit(make_adapters, name, Path(folder)).result()
        shared, apart = (
            pool.submit(measure_pipeline, name, Path(folder), each).result() for each in (True, False)
        )
    for label, (_, speed, peak_mb) in (("one model", shared), ("three models", apart)):
        print(f"{label}: peak {peak_mb} MB, {speed:.1f} tokens per CPU second")
    same = sum(ours == theirs for ours, theirs in zip(shared[0], apart[0], strict=True))
    print(f"ratio of memory: {shared[2] / apart[2]:.2f}; {same} of {len(apart[0])} replies are the same")


def client(count=5000):
    """The server runs in another thread, so the main thread's CPU time is the client's alone."""
    reply = Reply("SELECT name FROM customers " * 8, token_ids=list(range(64)))
    sampling = Sampling(temperature=0.7, max_tokens=256)
    requests = [Request(f"{SCHEMA * 8}{index}", sampling, index, 4) for index in range(count)]
    with ScriptedServer(lambda *_: reply, keep_requests=False) as server:
        model = Model(engine="server", url=server.url, served_name="m", revision="1", chat_format="qwen")
        _, ours = asyncio.run(run(model, requests, time.thread_time))
        opener, started = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.thread_time()
        for request in requests:
            body = {"model": "m", "prompt": request.prompt, "n": 4, "max_tokens": 256, "logprobs": 0}
            content = json.dumps(body | {"return_token_ids": True}).encode()
            with opener.open(f"{server.url}/v1/completions", content) as response:
                json.load(response)
        theirs = time.thread_time() - started
    print(
        f"CPU ms a request: rollmill {1000 * ours / count:.2f}, urllib and json {1000 * theirs / count:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["transformers", "adapters", "client"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if arguments.engine == "client":
        client()
    elif arguments.engine == "adapters":
        adapters(arguments.model)
    else:
        in_process(arguments.model)
