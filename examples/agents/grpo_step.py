"""One GRPO step on a bug-fix task, from sampling to the optimiser.

    python examples/agents/grpo_step.py [--model NAME] [--task ID]

A model this small almost never fixes the bug, and a group with equal rewards teaches nothing. So one
episode is scripted: its replies are replayed through the same loop, sandbox and tests, and labelled.
"""

import argparse
import asyncio
import itertools
import tempfile
from contextlib import closing
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM

from rollmill.core.config import parse_config
from rollmill.core.errors import InputError, exit_on_error, suggest
from rollmill.core.generation import Completion
from rollmill.core.soundness import ends_well, floored
from rollmill.engines.fetching import fetch_model
from rollmill.engines.registry import open_engine
from rollmill.environments.bash.environment import BashEnvironment
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.episode import run_episode
from rollmill.rollout.render import opening_messages
from rollmill.signals.advantages import advantages
from rollmill.tasks.loading import read_tasks

HERE = Path(__file__).parent


class Replay:
    """An engine that gives prepared replies, in the tokens that the model would have used."""

    concurrency = 1

    def __init__(self, replies, renderer):
        self._replies, self._renderer = iter(replies), renderer

    async def complete(self, request):
        text = next(self._replies)
        token_ids = self._renderer.encode(text + self._renderer.reply_ending)
        return [Completion(text=text, finish_reason="stop", token_ids=token_ids)]


async def sample_group(config, task, environment, files, renderer, scratch):
    """Episodes by label. All start from one prompt, each in a sandbox of its own."""
    (stage,) = config.stages

    async def play(engine, index):
        async with environment.session(task) as session:
            return await run_episode(
                messages=opening_messages(config, task),
                stage=stage,
                sampling=stage.sampling(index),
                seed=config.seed + index,
                engine=engine,
                renderer=renderer,
                session=session,
            )

    model, threads = config.models[stage.model], torch.get_num_threads()
    async with open_engine(model, files, log=scratch / "engine.log", threads=threads) as engine:
        sampled = await asyncio.gather(*(play(engine, index) for index in range(stage.k)))
    fix = yaml.safe_load((HERE / "solutions.yaml").read_text())[task.task_id]
    scripted = await play(Replay([fix, "That fixes it.\n```bash\nsubmit\n```"], renderer), stage.k)
    return {f"sampled {index}": episode for index, episode in enumerate(sampled)} | {"scripted": scripted}


def show_mask(episode, renderer):
    for segment in episode.segments:
        pairs = zip(segment.token_ids, segment.loss_mask, strict=True)
        for bit, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
            token_ids = [token for token, _ in run]
            print(f"  mask {bit} on {len(token_ids):3} tokens: {renderer.decode(token_ids)!r:.80}")


def log_probability(policy, episode):
    """The mean over the tokens that the model wrote. Prompts and command output have mask 0."""
    per_token = []
    for segment in episode.segments:
        tokens, written = torch.tensor(segment.token_ids), torch.tensor(segment.loss_mask).nonzero()[:, 0]
        logits = policy(tokens[None], logits_to_keep=written - 1).logits[0]  # position i predicts i + 1
        per_token.append(-torch.nn.functional.cross_entropy(logits, tokens[written], reduction="none"))
    return torch.cat(per_token).mean()


def take_step(policy, episodes, weights, learning_rate):
    """Returns each episode's log-probability before the step.

    On a batch's first step GRPO's probability ratio is 1, so its clipping is idle, and the gradient is
    that of advantage times log-probability. There is no KL term here.
    """
    optimiser, before = torch.optim.AdamW(policy.parameters(), lr=learning_rate, weight_decay=0), []
    for episode, advantage in zip(episodes, weights, strict=True):
        likelihood = log_probability(policy, episode)
        (-advantage * likelihood / len(episodes)).backward()
        before.append(likelihood.item())
    optimiser.step()
    return before


def main(options, scratch):
    stage = {"name": "agent", "model": "policy", "prompt": "bash-agent", "environment": "bash"}
    # At temperature 1, the distribution that is sampled is the one that is trained.
    stage |= {"k": options.samples, "temperature": 1.0, "max_turns": 2, "max_tokens": options.max_tokens}
    config = parse_config(
        {
            "data": [{"split": "train", "path": HERE / "tasks.jsonl"}],
            "models": {"policy": {"engine": "transformers", "model": options.model}},
            "stages": [stage],
        }
    )
    tasks = {task.task_id: task for task in read_tasks(config.data)}
    if options.task not in tasks:
        raise InputError(f"There is no task '{options.task}'. {suggest(options.task, tasks)}")
    task, files = tasks[options.task], fetch_model(config.models["policy"], scratch)
    renderer = Renderer(config.models["policy"], files.folder)

    with closing(BashEnvironment(config.sandbox, config.grading)) as environment:
        print(f"1. Sample a group: {task.question}")
        group = asyncio.run(sample_group(config, task, environment, files, renderer, scratch))
        for label, episode in group.items():
            commands = [turn.action for turn in episode.turns if turn.action]
            print(f"  {label:10} {episode.stop_reason:10} {commands!r:.80}")

        print("\n2. Test each patch on a fresh copy. The advantage is (reward - mean) / deviation.")
        outcomes = environment.grade([(task, episode.answer) for episode in group.values()])
    # A patch that is flagged, or that came from a reply that was cut off, earns nothing.
    sound = [
        ends_well("", episode.stop_reason, episode.turns) and not outcome.flags
        for episode, outcome in zip(group.values(), outcomes, strict=True)
    ]
    rewards = floored([outcome.reward for outcome in outcomes], sound)
    weights = advantages(rewards, scale=True)
    for label, reward, advantage in zip(group, rewards, weights, strict=True):
        print(f"  {label:10} reward {reward:.0f}  advantage {advantage:+.2f}")

    print("\n3. Only the model's own tokens carry loss. In the scripted episode:")
    show_mask(group["scripted"], renderer)

    print("\n4. Take one AdamW step. The mean log-probability of each episode's own tokens:")
    policy = AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
    before = take_step(policy, group.values(), weights, options.learning_rate)
    with torch.no_grad():
        for (label, episode), old in zip(group.items(), before, strict=True):
            new = log_probability(policy, episode).item()
            print(f"  {label:10} before {old:.3f}  after {new:.3f}  change {new - old:+.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="temperature")
    parser.add_argument("--samples", type=int, default=3, help="besides the scripted episode")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    with exit_on_error(), tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
