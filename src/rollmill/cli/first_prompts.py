"""`doctor`'s dry run: every stage's prompts for a few tasks, and whether their models would take them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, InputError, RollmillError
from rollmill.core.generation import ModelFiles, Request
from rollmill.core.records import Prompt
from rollmill.core.task import Task
from rollmill.engines.checkpoints import declared_context
from rollmill.engines.fetching import fetch_template
from rollmill.engines.server.client import open_server
from rollmill.prompts.parity.comparison import check_server
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.draws import draws_of
from rollmill.rollout.dry_run import UNKNOWN_WEIGHTS, dry_run
from rollmill.rollout.prepare import tasks_of
from rollmill.rollout.preview import first_tree, narrowed

TASKS = 3


@dataclass(frozen=True)
class FirstPrompt:
    """A stage's shortest. If a model cannot take that, it can take none."""

    stage: Stage
    prompt: Prompt
    model: Model
    folder: str | None  # of its tokenizer

    def lack_of_room(self, tokens: int | None, context: int | None) -> str | None:
        """Raises if not even the prompt fits."""
        stage = self.stage
        if not tokens or not context or tokens + stage.max_tokens <= context:
            return None
        facts = f"a prompt of '{stage.name}' takes {tokens:,} of the context's {context:,} tokens"
        if tokens >= context:
            raise ConfigError(f"{facts}. Raise the context, or shorten the prompt.")
        return f"{facts}, which leaves less than its `max_tokens` of {stage.max_tokens:,}."

    def against_config(self) -> str | None:
        renderer = Renderer(self.model, self.folder)
        tokens = len(renderer.encode(self.prompt.text)) if renderer.has_tokenizer else None
        held = self.declared_context() if self.model.engine == "transformers" else None
        return self.lack_of_room(tokens, self.model.context_length or held)

    def declared_context(self) -> int | None:
        try:
            return declared_context(Path(self.folder)) if self.folder else None
        except FileNotFoundError:  # an earlier download may hold the tokenizer alone
            return None
        except ValueError as error:
            raise ConfigError(f"{self.folder}/config.json cannot be read: {error}") from None

    async def against_server(self, model: Model) -> str | None:
        """Asks as a job would, but for one token."""
        renderer = Renderer(model, self.folder)
        draw, *_ = draws_of([self.prompt], self.stage, stops=renderer.stop, model="", seed=0)
        async with open_server(model, self.folder) as client:
            await check_server(
                f"models.{self.stage.model}", model, renderer, [self.prompt.messages], client.tokenize
            )
            (reply,) = await client.complete(
                Request(self.prompt.text, replace(draw.sampling, max_tokens=1), 0)
            )
        if reply.finish_reason == "context":
            raise ConfigError(
                f"the server has no room for a prompt of '{self.stage.name}'. Raise its context."
            )
        return self.lack_of_room(reply.prompt_tokens, client.context_length)


def first_prompts(full: Config, questions: Sequence[Task]) -> list[FirstPrompt]:
    """Later stages quote placeholders in place of replies. Of a model, only the tokenizer is fetched."""
    files = {stage.model: _tokenizer(stage.model, full.models[stage.model]) for stage in full.stages}
    with tempfile.TemporaryDirectory(prefix="rollmill-") as scratch:
        config = narrowed(full.model_copy(update={"output": Path(scratch), "cache": None}), TASKS)
        audited = tasks_of(config, questions, cached=False)
        if not (tasks := [task for task in audited if not task.excluded]):
            raise InputError(f"no task can run. The first is excluded as {audited[0].excluded}")
        trees = dry_run(config, first_tree(config, config.splits[0]), tasks, files)
    found = []
    for stage in config.stages:
        if own := [each for tree in trees for each in tree.prompts.values() if each.stage == stage.name]:
            shortest = min(own, key=lambda prompt: len(prompt.text))
            found.append(FirstPrompt(stage, shortest, config.models[stage.model], files[stage.model].folder))
    return found


def _tokenizer(name: str, model: Model) -> ModelFiles:
    try:
        return ModelFiles(folder=fetch_template(model) if model.model else None, fingerprint=UNKNOWN_WEIGHTS)
    except RollmillError as error:
        raise ConfigError(f"models.{name}.model: {error}") from None
