"""What a server's error means. Few have a code for it, so most are told by their words."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

MESSAGE_CHARACTERS = 400
BAD_REQUEST = (400, 413, 422)

_OVERFLOW = re.compile(
    r"context (length|size|window|limit)|model token limit"
    r"|maximum (model|prompt|allowed input) length|maximum allowed length \(\d+ tokens"
    r"|\b(prompt|input|messages?)( is| are)? too long|prompt exceeds max|reduce the length of the messages"
    r"|\b(prompt|inputs?)\W{1,2}(tokens?|length)\b.{0,40}(exceed|must be <|should be)"
    r"|max_tokens must be at least 1",  # vLLM, when a prompt fills the context exactly
    re.IGNORECASE,
)
_OVERFLOW_CODE = re.compile(r"context_(length|window|size|overflow)")
_BLAMES_REPLY = re.compile(
    r"(the|or) (completion|output)|[1-9]\d* output tokens|max_(new_|completion_)?tokens(?! must be at least)"
)
_CONTEXT_LENGTH = re.compile(r"(?:context length (?:is|of)(?: only)?|must be <=|\+ \d+ >) (\d+)")
_BLAMES_N = re.compile(r"(?<![\w\\])n\b|n_cmpl|number of slots")
_FILTERED = re.compile(
    r"content[ _](filter|policy|management policy|exists risk)|data_inspection_failed|was flagged",
    re.IGNORECASE,
)
_FILTERED_CODE = re.compile(r"policy|moderation|safety")
_BROKEN_CALL = re.compile(
    r"tool_use_failed|output_parse_failed|(error parsing|failed to (parse|call)) (a )?(tool call|function)",
    re.IGNORECASE,
)
# "Quota" and "billing" alone prove nothing: Gemini's limit by the minute speaks of both.
_NO_CREDIT = re.compile(
    r"insufficient[ _](quota|credit|balance|funds)|credit balance|out of credits|billing_hard_limit",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Refusal:
    """An answer that reports an error."""

    status: int
    message: str
    param: object = None
    code: object = None

    @classmethod
    def read(cls, status: int, content: bytes | str) -> "Refusal":
        text = content if isinstance(content, str) else content.decode(errors="replace")
        error: object = None
        with suppress(ValueError, RecursionError):
            error = json.loads(text)
        if isinstance(error, list) and error:  # Gemini's
            error = error[0]
        if isinstance(error, dict):
            error = error.get("error") or error.get("detail") or error
        fields = error if isinstance(error, dict) else {"message": error}
        message, param, code = fields.get("message"), fields.get("param"), fields.get("code")
        message = message if isinstance(message, str) else text
        if status == 200 and isinstance(code, int) and 400 <= code < 600:
            status = code
        if isinstance(about := fields.get("metadata"), dict) and isinstance(about.get("raw"), str):
            inner = cls.read(status, about["raw"])  # a gateway passes on what its provider said
            return cls(status, f"{message}: {inner.message}", inner.param or param, inner.code or code)
        return cls(status, message, param, code)

    @property
    def overflows(self) -> bool:
        blames_length = (
            self.param == "input_tokens"
            or _OVERFLOW_CODE.search(str(self.code))
            or _OVERFLOW.search(self.message)
        )
        return self.status in BAD_REQUEST and bool(blames_length) and not self.crowded

    @property
    def prompt_may_fit(self) -> bool:
        """Many servers refuse a prompt that leaves less than `max_tokens` of room."""
        return self.overflows and bool(_BLAMES_REPLY.search(self.message))

    @property
    def context_length(self) -> int | None:
        return int(found[1]) if (found := _CONTEXT_LENGTH.search(self.message)) else None

    def room_left(self, max_tokens: int) -> int:
        """For the reply, if the largest other number here counts the prompt or the whole request. Else 0."""
        limit = self.context_length
        others = set(map(int, re.findall(r"\b\d{1,9}\b", self.message))) - {limit or 0, max_tokens}
        if not (limit and others):
            return 0
        return limit - max(others) + max_tokens * (max(others) > limit)

    @property
    def crowded(self) -> bool:
        """llama.cpp's slots share one context, which the samples in flight can fill between them."""
        return "Context size has been exceeded" in self.message

    @property
    def blames_n(self) -> bool:
        return self.status in (400, 422) and (self.param == "n" or bool(_BLAMES_N.search(self.message)))

    @property
    def is_filtered(self) -> bool:
        by_words = self.status in (400, 403, 422) and _FILTERED.search(f"{self.code} {self.message}")
        return bool(by_words or (self.status == 400 and _FILTERED_CODE.search(str(self.code))))

    @property
    def is_broken_call(self) -> bool:
        """The model wrote a call that the server could not parse. Some servers answer 500 to that."""
        return bool(_BROKEN_CALL.search(f"{self.code} {self.message}"))

    @property
    def is_cut_off(self) -> bool:
        """The model used up `max_tokens` before it had anything to show."""
        return self.status == 400 and "output limit was reached" in self.message

    @property
    def is_outcome(self) -> bool:
        return self.overflows or self.is_filtered or self.is_broken_call or self.is_cut_off

    @property
    def has_nan(self) -> bool:
        """A server in Python could not write a log-probability as JSON."""
        return "not JSON compliant" in self.message

    @property
    def lacks_credit(self) -> bool:
        if "#token-limit" in self.message:  # Alibaba's limit by the minute has OpenAI's code for no credit
            return False
        return self.status == 402 or bool(_NO_CREDIT.search(f"{self.code} {self.message}"))

    @property
    def may_pass(self) -> bool:
        """Whether the very same request could be served later. A status of 200 says nothing of the cause."""
        is_trouble = self.status in (200, 408, 429) or (self.status >= 500 and self.status != 501)
        return is_trouble and not (self.lacks_credit or self.is_broken_call or self.has_nan)

    def __str__(self) -> str:
        words = "".join(c if c.isprintable() else " " for c in self.message[:MESSAGE_CHARACTERS]).split()
        return f"answered {self.status}: {' '.join(words).rstrip('.') or 'no reason given'}"
