"""A chat template, run in Jinja's sandbox with the dialect that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rollmill.core.errors import InputError


class ChatTemplate:
    """`origin` says where the source came from, for error messages."""

    def __init__(self, source: str, origin: str) -> None:
        self.source, self.origin = source, origin
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        try:
            self._tree = environment.parse(source)
            self._compiled = environment.from_string(self._tree)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{origin}, line {error.lineno}: not a Jinja template: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{origin}: the template is nested too deeply to compile.") from None

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads from outside."""
        return meta.find_undeclared_variables(self._tree)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        add_generation_prompt: bool,
        special_tokens: Mapping[str, str],
        now: datetime,
    ) -> str:
        try:
            return self._compiled.render(
                special_tokens,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                strftime_now=lambda layout: now.strftime(layout),
            )
        except Exception as error:  # a template is a program, and may fail in any way
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(f"{self.origin} cannot render these messages ({roles}): {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and prints its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
