"""TRL's trainers on an exported file, and the tokens that they would score."""

import itertools


def trl_trainer(method, model, path, **settings):
    import trl
    from datasets import load_dataset

    from rollmill.training.episodes import EpisodeDPOTrainer

    scratch = str(model.parent / "trained")
    defaults = {"use_cpu": True, "bf16": False, "max_steps": 1, "max_length": 8192, "save_strategy": "no"}
    arguments = getattr(trl, f"{method[-3:]}Config")(scratch, report_to=[], **defaults | settings)
    rows = load_dataset("json", data_files=str(path), split="train", cache_dir=scratch)
    kind = EpisodeDPOTrainer if method == "EpisodeDPO" else getattr(trl, f"{method}Trainer")
    return kind(model=str(model), args=arguments, train_dataset=rows)


def scored_ids(trainer):
    """Of all rows, one after another."""
    rows = list(trainer.train_dataset)
    if "completion_ids" in rows[0]:  # KTO's
        return [token for row in rows for token in row["completion_ids"]]
    batch = trainer.data_collator(rows)
    mask = batch["labels"] != -100 if "labels" in batch else batch["completion_mask"]
    return list(itertools.compress(batch["input_ids"].flatten().tolist(), mask.flatten()))
