"""One GRPO step on the groups that a run exported, whether they hold single replies or episodes.

    rollmill run
    python examples/agents/grpo_step.py results/export/round0/groups/planner.jsonl \\
        --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def read_samples(path):
    """Each sample's rows, of which an episode may have several. With no advantage it has no gradient."""
    samples = defaultdict(list)
    with path.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if row["advantage"]:
                samples[row["sample_id"]].append(row)
    return list(samples.values())


def log_probability(policy, rows):
    """The mean over the tokens that the model wrote. Prompts and observations have mask 0."""
    per_token = []
    for row in rows:
        tokens, written = torch.tensor(row["token_ids"]), torch.tensor(row["loss_mask"]).nonzero()[:, 0]
        logits = policy(tokens[None], logits_to_keep=written - 1).logits[0]  # position i predicts i + 1
        logits = logits / (row["temperature"] or 1)  # the distribution that was sampled is the one trained
        per_token.append(-torch.nn.functional.cross_entropy(logits, tokens[written], reduction="none"))
    return torch.cat(per_token).mean()


def take_step(policy, samples, learning_rate):
    """Returns each sample's log-probability before the step.

    On a batch's first step GRPO's probability ratio is 1, so its clipping is idle, and the gradient is
    that of advantage times log-probability. There is no KL term here.
    """
    optimiser, before = torch.optim.AdamW(policy.parameters(), lr=learning_rate, weight_decay=0), []
    for rows in samples:
        likelihood = log_probability(policy, rows)
        (-rows[0]["advantage"] * likelihood / len(samples)).backward()
        before.append(likelihood.item())
    optimiser.step()
    return before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", type=Path, help="a file in export/round0/groups")
    parser.add_argument("--model", required=True, help="the model that wrote the samples")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args()
    try:
        samples = read_samples(options.groups)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{options.groups} is not a file of groups: {error!r}")
    if not samples:
        parser.error(f"no group in {options.groups} has rewards that differ, so there is nothing to learn.")

    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    before = take_step(policy, samples, options.learning_rate)
    print("The mean log-probability of each sample's own tokens, before the step, and its change:")
    with torch.no_grad():
        for rows, old in zip(samples, before, strict=True):
            row, change = rows[0], log_probability(policy, rows).item() - old
            print(f"{row['task_id']:20} advantage {row['advantage']:+.2f}  {old:.3f} {change:+.4f}")


if __name__ == "__main__":
    main()
