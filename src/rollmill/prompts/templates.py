"""A stage's prompt template and `when` condition."""

import os
from collections.abc import Mapping
from pathlib import Path

import jinja2

from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, suggest
from rollmill.core.generation import Message
from rollmill.core.text import read_text

_ENVIRONMENTS = Path(__file__).parents[1] / "environments"  # each keeps its own, beside the shared ones


def builtin_templates() -> dict[str, Path]:
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in sorted(_ENVIRONMENTS.glob("**/templates"))
        for path in sorted(folder.rglob("*.jinja"))
    }


def template_source(prompt: str, key: str = "prompt") -> str:
    builtins = builtin_templates()
    if prompt in builtins:
        return builtins[prompt].read_text(encoding="utf-8")
    path = Path(os.path.expanduser(prompt))  # noqa: PTH111, never raises
    if not path.is_file():
        fix = f"Paths start at {Path.cwd()}." if path.suffix else suggest(prompt, builtins)
        raise ConfigError(f"{key}: '{prompt}' is neither a built-in template nor a file. {fix}")
    source = read_text(path)
    # Jinja writes one kind of line end throughout, and a template must reach the model byte for byte.
    if "\r" in source and not source.count("\r") == source.count("\n") == source.count("\r\n"):
        raise ConfigError(
            f"{key}: {prompt} mixes kinds of line end. Save it with LF or with CRLF throughout."
        )
    return source


def jinja_for(source: str) -> jinja2.Environment:
    return jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        newline_sequence="\r\n" if "\r\n" in source else "\n",
    )


class StageTemplate:
    def __init__(self, stage: Stage) -> None:
        source = template_source(stage.prompt)
        jinja = jinja_for(source)
        self._stage = stage
        self._template = jinja.from_string(source)
        self._when = jinja.compile_expression(stage.when, undefined_to_none=False) if stage.when else None

    def applies(self, variables: Mapping[str, object]) -> bool:
        try:
            return self._when is None or bool(self._when(variables))
        except Exception as error:
            raise ConfigError(f"Stage '{self._stage.name}': `when` failed: {error}.") from error

    def messages(self, variables: Mapping[str, object]) -> list[Message]:
        try:
            user = Message(role="user", content=self._template.render(variables))
        except Exception as error:
            raise ConfigError(f"Stage '{self._stage.name}': {self._stage.prompt} failed: {error}.") from error
        system = self._stage.system
        return [user] if system is None else [Message(role="system", content=system), user]
