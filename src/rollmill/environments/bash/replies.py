"""Finds the command or the patch in a model's reply, whose reasoning has been taken out."""

import re
from collections.abc import Iterator

SHELLS = ("bash", "sh", "shell", "zsh")
MAX_UNCLOSED = 4  # each costs a pass over the rest of the reply
_FENCE = re.compile(r"([^`]*+)(`{3,}+)[ \t]*+([^`\s]*+)[^`]*+|( *+)(~{3,}+)[ \t]*+([^~\s]*+).*")
_ONE_LINE = re.compile(r"```(?:bash|sh|shell)[ \t]++(.+?)```")
_HEREDOC = re.compile(r"(?<!<)<<-?[ \t]*[\\'\"]?([A-Za-z_][\w-]*)")


def find_command(content: str) -> str | None:
    """The first shell block. One that never closes may be half a command."""
    blocks = (body.strip() for language, body in _blocks(content) if language in SHELLS)
    return next(filter(None, blocks), None)


def find_patch(content: str) -> str | None:
    if content.startswith(("diff --git ", "--- ")):
        return content
    return next((f"{body}\n" for language, body in _blocks(content) if language in ("diff", "patch")), None)


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each closed block's language and body."""
    lines = text.replace("\r\n", "\n").split("\n")
    last_seen = {line.strip(): number for number, line in enumerate(lines)}
    position = unclosed = 0
    while position < len(lines) and unclosed <= MAX_UNCLOSED:
        line, position = lines[position], position + 1
        if line.count("```") == 2 and (short := _ONE_LINE.search(line)):
            yield "bash", short[1]
        elif opening := _FENCE.fullmatch(line):
            before, fence, language = (part for part in opening.groups() if part is not None)
            language = language.lower()
            if before.strip() and (not language or not line.rstrip().lower().endswith(language)):
                continue  # a sentence about fences
            end = _closing(lines, position, fence, last_seen if language in SHELLS else {})
            if end is None:
                unclosed += 1
                continue
            body = [*lines[position:end], lines[end].partition(fence)[0]]
            indent = "" if before.strip() else before
            yield language, "\n".join(each.removeprefix(indent) for each in body).removesuffix("\n")
            # The next block may open on the line that closes this one.
            position, lines[end] = end, lines[end].partition(fence)[2].lstrip(fence[0])


def _closing(lines: list[str], start: int, fence: str, last_seen: dict[str, int]) -> int | None:
    """The line that closes a block, passing over the blocks and here-documents inside it."""
    delimiter, depth = None, 0
    for number in range(start, len(lines)):
        line = lines[number].strip()
        before, found, after = line.partition(fence)
        after = after.lstrip(fence[0])
        if delimiter:
            delimiter = None if line == delimiter else delimiter
        elif found and not before and after[:1].isalpha():
            depth += fence not in after
        elif found and not (before and after):
            if not depth:
                return number
            depth -= 1
        elif (heredoc := _HEREDOC.search(line)) and last_seen.get(heredoc[1], 0) > number:
            delimiter = heredoc[1]
    return None
