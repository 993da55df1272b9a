"""A command's cost against bare bubblewrap, and what slow commands cost other episodes, in one run.

    python benchmarks/sandbox.py [--episodes N] [--open N]
    python benchmarks/sandbox.py --images [--megabytes N]

The exit status is 1 if a command costs over twice bare bubblewrap, or twice as much beside slow ones.
With --images it times an episode's start in a small and a large image, and is 1 if either takes a second.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from rollmill.core.config.environments import Sandbox
from rollmill.environments.base import Setup
from rollmill.environments.bash.task import BashTask
from rollmill.environments.loader import make_environment

REPOSITORY = Path(__file__).resolve().parents[1] / "examples/agents/repos/temperature"
TASK = BashTask(
    task_id="t", split="train", family="bash", environment="bash", question="", repo=str(REPOSITORY)
)
BARE = "bwrap --unshare-all --die-with-parent --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp"
COMMANDS = 20  # an episode's default number of turns
SLOW_EPISODES = 16
MAX_RATIO = 2
SOURCE_FILES = 6000  # about as many as Django has


async def command(session, text):
    step = await session.step(f"```bash\n{text}\n```")
    if not step.observation.startswith("Exit code 0"):
        sys.exit(f"{text}: {step.observation}")


def bare_episode():
    started = time.perf_counter()
    for _ in range(COMMANDS):
        subprocess.run([*BARE.split(), "bash", "-c", "true"], check=True, capture_output=True)
    return (time.perf_counter() - started) / COMMANDS


async def episode(environment):
    """Seconds a command: with a share of the start, the patch and the close, and without."""
    started = time.perf_counter()
    async with environment.session(TASK) as session:
        await command(session, "echo '# edited' >> temperature.py")
        running = time.perf_counter()
        for _ in range(COMMANDS - 1):
            await command(session, "true")
        steady = (time.perf_counter() - running) / (COMMANDS - 1)
        await session.answer()
    return (time.perf_counter() - started) / COMMANDS, steady


def sleeping():
    count = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # the git and bash that set up an episode come and go
            count += child.name() == "sleep"
    return count


async def beside_slow_commands(environment):
    async def slow():
        async with environment.session(TASK) as session:
            await command(session, "sleep 600")

    sleepers = [asyncio.create_task(slow()) for _ in range(SLOW_EPISODES)]
    while sleeping() < len(sleepers):
        await asyncio.sleep(0.5)
    seconds, _ = await episode(environment)
    for sleeper in sleepers:
        sleeper.cancel()
    await asyncio.wait(sleepers)
    return seconds


async def memory_when_open(environment, count):
    """Megabytes an episode, shared pages divided among those that share them."""
    async with AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(environment.session(TASK)) for _ in range(count)]
        await asyncio.gather(*(command(session, "ls") for session in sessions))
        children = psutil.Process().children(recursive=True)
        return sum(child.memory_full_info().pss for child in children) / count / 1e6


async def start(environment, task):
    """Seconds from nothing, the repository unread, to the first command's output."""
    started = time.perf_counter()
    async with environment.session(task) as session:
        await command(session, "true")
        return time.perf_counter() - started


async def in_images(options):
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from support.images import build, busybox

    own, megabyte = {"app/main.py": ""}, bytes(10**6)
    bulk = {f"opt/{n // 100}/{n}": bytes(20_000) for n in range(options.megabytes * 40)}
    bulk |= {f"app/build/{n}.so": megabyte * 20 for n in range(options.megabytes // 100)}
    sources = {f"app/{n // 30}/{n}.py": random.Random(n).randbytes(3000).hex() for n in range(SOURCE_FILES)}
    kinds = {"a small image": {}, "a large image": bulk, f"a repository of {SOURCE_FILES:,} files": sources}
    with tempfile.TemporaryDirectory() as scratch:
        folder, tasks = Path(scratch), []
        for number, files in enumerate(kinds.values()):
            image = build(folder / str(number), busybox(), own | files, workdir="/app")
            tasks.append(replace(TASK, repo=None, image=image))
        with closing(make_environment("bash", None, Setup(image_cache=folder))) as environment:
            tasks = environment.fetch_images(tasks, lambda fetch: fetch(tasks))
            sizes = [environment.image_sizes([task]).stored_bytes for task in tasks]
            rounds = [[await start(environment, t) for t in (TASK, *tasks)] for _ in range(options.episodes)]
    plain, *starts = map(median, zip(*rounds, strict=True))
    print(f"{'no image':30}{plain * 1000:16.0f} ms")
    for label, size, seconds in zip(kinds, sizes, starts, strict=True):
        print(f"{label:30}{size / 1e6:6,.0f} MB{seconds * 1000:7.0f} ms  {seconds / plain:.2f} x no image")
    return int(max(starts[:2]) >= 1)


async def main(options):
    with closing(
        make_environment("bash", None, Setup(sandbox=Sandbox(command_timeout_s=600)))
    ) as environment:
        await episode(environment)
        # Taken in turn, so that a change in the machine's load falls on every figure.
        rounds = [
            (bare_episode(), *await episode(environment), await beside_slow_commands(environment))
            for _ in range(options.episodes)
        ]
        memory = await memory_when_open(environment, options.open)
    bare, whole, steady, crowded = map(median, zip(*rounds, strict=True))
    for label, seconds, ratio in (
        ("bare bubblewrap, a command", bare, ""),
        ("a command in a running episode", steady, f"{steady / bare:.2f} x bare"),
        ("with its share of start, patch and close", whole, f"{whole / bare:.2f} x bare"),
        (f"the same beside {SLOW_EPISODES} slow commands", crowded, f"{crowded / whole:.2f} x alone"),
    ):
        print(f"{label:42}{seconds * 1000:6.1f} ms  {ratio}")
    print(f"Each of {options.open} open episodes holds {memory:.1f} MB.")
    return int(max(whole / bare, crowded / whole) > MAX_RATIO)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=5, help="to take the median of")
    parser.add_argument("--open", type=int, default=200, help="episodes held open at once")
    parser.add_argument("--images", action="store_true", help="needs skopeo, umoci and busybox")
    parser.add_argument("--megabytes", type=int, default=2000, help="of the large image")
    options = parser.parse_args()
    sys.exit(asyncio.run((in_images if options.images else main)(options)))
