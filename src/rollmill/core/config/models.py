"""The models that stages sample from, and what a hosted one charges."""

import os
import re
import shlex
from datetime import date
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollmill.core.config.section import Place, Section, complaint

CACHE_WRITE_FACTOR = 1.25  # OpenAI's, and Anthropic's for its usual cache
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only limits that vLLM accepts


class Price(Section):
    """In any currency."""

    input: NonNegativeFloat
    """The price of a million tokens of prompts."""
    output: NonNegativeFloat
    """The price of a million tokens of replies, reasoning included."""
    cached_input: NonNegativeFloat | None = None
    """The price of a million tokens that the provider read from its prompt cache. By default `input`,
    since discounts differ and `max_cost` must hold."""
    cache_write: NonNegativeFloat | None = None
    """The price of a million tokens that it wrote to that cache. By default 1.25 times `input`."""

    def of(self, input_tokens: float, output_tokens: float, cached: float = 0, written: float = 0) -> float:
        """`cached` and `written` are among the input tokens."""
        return (
            self.input * (input_tokens - cached - written)
            + (self.input if self.cached_input is None else self.cached_input) * cached
            + (self.input * CACHE_WRITE_FACTOR if self.cache_write is None else self.cache_write) * written
            + self.output * output_tokens
        ) / 1e6


_KEYS_OF_SOME_ENGINES = {
    ("replay",): ("path", "fields"),
    ("transformers", "vllm", "server"): ("revision", "gpus", "context_length"),
    ("transformers",): ("batch_size",),
    ("transformers", "vllm"): ("adapter", "dtype", "gpu_memory_share"),
    ("vllm",): ("command", "args", "tensor_parallel_size", "startup_timeout_s"),
    ("vllm", "server"): ("concurrency", "timeout_s", "retries"),
    ("server",): ("url", "served_name", "api_key_env", "api"),
}
_KEYS_OF_CHAT = ("extra_body", "requests_per_minute", "price", "max_cost")
# Models that differ in these alone share one copy of their weights.
_KEYS_OF_A_ROLE = {
    "adapter",
    "chat_template",
    "chat_template_kwargs",
    "chat_format",
    "logprobs",
    "batch_size",
    "concurrency",
    "timeout_s",
    "retries",
    "startup_timeout_s",
}
_SET_PER_PROMPT = ("messages", "tools", "add_generation_prompt", "strftime_now")
_FIELDS_SET_PER_REQUEST = ("model", "messages", "tools", "n", "stream")
# Given in `args`, these would put the server out of step with the lease, the fingerprint or the client.
_FLAGS_WITH_A_KEY = {
    "--model": "model",
    "--tokenizer": "model",
    "--revision": "revision",
    "--dtype": "dtype",
    "--max-model-len": "context_length",
    "--gpu-memory-utilization": "gpu_memory_share",
    "--tensor-parallel-size": "tensor_parallel_size",
    "-tp": "tensor_parallel_size",
    "--data-parallel-size": "gpus",
    "-dp": "gpus",
    "--pipeline-parallel-size": "tensor_parallel_size",
    "-pp": "tensor_parallel_size",
    "--lora-modules": "adapter",
    "--chat-template": "chat_template",
}
_FLAGS_SET_PER_JOB = ("--host", "--port", "--uds", "--served-model-name", "--api-key")

Text = Annotated[str, Field(min_length=1)]


class Model(Section):
    """One model and the engine that runs it."""

    engine: Literal["transformers", "vllm", "server", "replay"] = "transformers"
    """In process, a `vllm serve` that each job starts, a server that is already running, or a file of
    replies that were made elsewhere."""
    model: Text | None = None
    """A hub name or a folder. For a `server` or a `replay` it names only the tokenizer and chat template."""
    revision: Text | None = None
    """A hub revision. For a `server`, any label, which must change with the weights."""
    adapter: Text | None = None
    """A LoRA adapter: a hub name or a folder. Adapters of one model share one copy of its weights."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the checkpoint's own type, except that `transformers` on a CPU uses float32, and a card
    without bfloat16 uses float16 in its place."""
    chat_template: Place | None = None
    """A Jinja file that overrides the model's own chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments of the chat template, such as `{enable_thinking: false}`."""
    chat_format: Literal["qwen", "llama3"] | None = None
    """A bare chat format with no system prompt. With it, a `server` needs no `model`."""
    context_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply. By default, the model's own limit. For a `server`,
    it counts only where the server does not state its own."""
    logprobs: bool = True
    """Whether to record the log-probability of each sampled token."""

    gpus: NonNegativeInt | None = None
    """GPUs for each generate job; 0 is the CPU. By default `vllm` takes one, and `transformers` uses one
    if it sees one, without asking a cluster for it."""
    gpu_memory_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of each GPU's memory to take. Jobs whose shares sum to 0.95 or less may use one GPU."""
    batch_size: PositiveInt = 32
    """`transformers`: the most samples decoded at once."""

    command: Annotated[tuple[Text, ...], Field(min_length=1)] = ("vllm", "serve")
    """`vllm`: what starts the server, such as `vllm-env/bin/vllm serve`. The model and flags follow."""
    args: tuple[str, ...] = ()
    """`vllm`: further arguments, such as `--enforce-eager`."""
    tensor_parallel_size: PositiveInt | None = None
    """`vllm`: GPUs that hold one copy of the model. By default `gpus`; a divisor of it gives more copies."""
    startup_timeout_s: PositiveFloat = 1200
    """`vllm`: how long the server may take to load."""

    url: str | tuple[str, ...] | None = None
    """`server`: one base URL, or several that serve the same weights. A final `/v1` is optional."""
    served_name: Text | None = None
    """`server`: the name in requests. By default, `model`."""
    api_key_env: str | None = None
    """`server`: the name of the environment variable that holds the API key."""
    concurrency: Annotated[int, Field(gt=0, le=65_536)] | None = None
    """`vllm`, `server`: a job's requests in flight. By default one and a half for each of the engine's
    slots, or 384 for each URL whose server does not say how many it has."""
    timeout_s: PositiveFloat = 600
    """`vllm`, `server`: a request is sent again when its server has answered nothing for this long.
    A server that is alive is then sent less, and given up to eight times as long."""
    retries: NonNegativeInt = 8
    """`vllm`, `server`: how often one request is sent again before the job fails. A 429 or 503 does
    not count while the server is serving other requests."""

    path: Place | None = None
    """`replay`: the file of replies, as rows with `task_id` and `reply` or as a batch's results."""
    fields: dict[Literal["task_id", "question", "reply", "finish_reason"], Text] | None = None
    """`replay`: the file's own names for these, with dots for nested ones, as in `{question: doc.text}`."""

    @property
    def loads_weights(self) -> bool:
        return self.engine in ("transformers", "vllm")

    @property
    def sharing_key(self) -> str:
        """Equal for models that one vLLM, or one model in process, can serve together."""
        if not self.loads_weights:
            return self.model_dump_json()
        same = {"gpus": self.job_gpus} if self.engine == "vllm" else {"context_length": None}
        plain = self.model_copy(update=same | {"model": os.path.normpath(self.model or "")})
        return plain.model_dump_json(exclude=_KEYS_OF_A_ROLE)

    @property
    def applies_adapters(self) -> bool:
        """vLLM's LoRA kernels for GPUs take only 16 bits."""
        return not (self.engine == "vllm" and self.job_gpus and self.dtype == "float32")

    @property
    def has_files(self) -> bool:
        """Weights, a tokenizer or replies to replay. Without any, there is nothing to fetch."""
        return bool(self.model or self.path)

    @property
    def has_template(self) -> bool:
        return bool(self.model or self.chat_format or self.chat_template)

    api: Literal["completions", "chat"] = "completions"
    """`server`: `chat` sends messages to `/chat/completions`, as [hosted models](engines.md) require.
    It uses no tokenizer, so `model` only stands in for a missing `served_name`."""
    extra_body: dict[str, JsonValue] | None = None
    """`api: chat`: further fields of each request, such as `reasoning_effort`. A null removes a field.
    They are part of the cache key."""
    requests_per_minute: PositiveFloat | None = None
    """`api: chat`: the most requests that all of a run's jobs together send in a minute."""
    price: Price | None = None
    """`api: chat`: what a million tokens cost, for `estimate`, the summary and `max_cost`."""
    max_cost: NonNegativeFloat | None = None
    """`api: chat`: the run stops when this model has cost so much, over all runs into this `output`."""

    @property
    def is_chat(self) -> bool:
        return self.api == "chat"

    @property
    def request_fields(self) -> dict[str, JsonValue]:
        """What the config adds to each request of a chat API."""
        arguments = {"chat_template_kwargs": self.chat_template_kwargs} if self.chat_template_kwargs else {}
        return (self.extra_body or {}) | arguments

    @property
    def job_gpus(self) -> int:
        """The GPUs that a generate job asks a scheduler for."""
        if self.gpus is not None:
            return self.gpus
        return (self.tensor_parallel_size or 1) if self.engine == "vllm" else 0

    @property
    def urls(self) -> tuple[str, ...]:
        """Each server's root, without `/v1`."""
        return tuple(dict.fromkeys(root for root, _ in self._addresses()))

    @property
    def route_prefix(self) -> str:
        """What stands between a server's root and a route such as `/models`."""
        return next((prefix for _, prefix in self._addresses()), "/v1")

    def _addresses(self) -> list[tuple[str, str]]:
        given = (self.url,) if isinstance(self.url, str) else self.url or ()
        if self.is_chat:
            return [_split_chat_url(url.rstrip("/")) for url in given]
        return [(re.sub(r"/v1(/completions)?$", "", url.rstrip("/")), "/v1") for url in given]

    @property
    def flags(self) -> dict[str, list[str]]:
        """The values after each flag of `args`, under the flag's usual spelling."""
        flags: dict[str, list[str]] = {}
        values: list[str] = []
        for word in self.args:
            if re.match(r"--?[A-Za-z]", word):
                flag, *values = word.split("=", 1)
                flags[flag.replace("_", "-")] = values
            else:
                values.append(word)
        return flags

    @field_validator("revision", mode="before")
    @classmethod
    def _keep_the_label_as_written(cls, given: Any) -> Any:
        if isinstance(given, float):  # 1.1 and 1.10 would be one label
            raise complaint("", f'YAML reads this as the number {given}. Put it in quotes, as in "{given}".')
        return str(given) if isinstance(given, date) else given

    @field_validator("chat_template_kwargs")
    @classmethod
    def _read_switches(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Snakemake's `--config` gives `false` as text, which a template would take for true."""
        if name := next((each for each in _SET_PER_PROMPT if each in given), None):
            raise complaint("", f"rollmill decides `{name}` for each prompt. Remove it.")
        switches = {"true": True, "false": False}
        return {name: switches.get(str(value).lower(), value) for name, value in given.items()}

    @field_validator("command", "args", mode="before")
    @classmethod
    def _split_as_a_shell_would(cls, given: Any) -> Any:
        return shlex.split(given) if isinstance(given, str) else given

    @model_validator(mode="before")
    @classmethod
    def _name_no_tokenizer_for_chat(cls, given: Any) -> Any:
        if isinstance(given, dict) and (given.get("engine"), given.get("api")) == ("server", "chat"):
            name = given.get("served_name") or given.get("model")
            if given.get("model") not in (None, name):  # an edit of it would change nothing, unnoticed
                raise complaint(
                    "model", "with `api: chat`, `served_name` alone names the model. Remove this key."
                )
            return given | {"model": None, "served_name": name}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        for engines, keys in _KEYS_OF_SOME_ENGINES.items():
            for key in () if self.engine in engines else keys:
                if getattr(self, key) != Model.model_fields[key].default:
                    fix = f"Remove it, or set `engine: {engines[-1]}`."
                    raise complaint(key, f"the `{self.engine}` engine does not use this key. {fix}")
        for key in () if self.is_chat else _KEYS_OF_CHAT:
            if getattr(self, key) is not None:
                raise complaint(
                    key, "only a `server` with `api: chat` uses this key. Remove it, or set that."
                )
        if self.chat_template and self.chat_format:
            raise complaint("chat_format", "`chat_template` already says how to render. Remove one of them.")
        if self.engine == "server":
            self._check_server()
        elif self.engine == "replay":
            if self.path is None:
                raise complaint("path", "a `replay` needs its file of replies, such as replies.jsonl.")
        elif self.model is None:
            raise complaint("model", "this key is required. Give a hub name or a folder.")
        elif self.engine == "vllm":
            self._check_vllm()
        elif self.job_gpus > 1:
            raise complaint("gpus", "`transformers` runs on one GPU. For more, set `engine: vllm`.")
        return self

    def _check_server(self) -> None:
        if not self.urls:
            raise complaint("url", "a `server` needs its address, such as http://localhost:8000.")
        for url in self.urls:
            _check_url(url)
        if self.is_chat:
            self._check_chat()
        elif self.model is None and self.chat_format is None:
            raise complaint(
                "model",
                "name the server's tokenizer (a hub name or folder), or a `chat_format`. "
                "For a hosted model, set `api: chat`.",
            )
        if self.model is None and self.served_name is None:
            raise complaint("served_name", "this key is required where there is no `model`. Add it.")
        if self.revision is None:
            raise complaint(
                "revision",
                "a server's weights cannot be inspected, so cached samples are filed under this label. "
                "Add one, such as `revision: sft-1`, and change it whenever the weights change.",
            )
        if self.gpus:
            raise complaint("gpus", "a `server` has its own GPUs. Remove this key.")
        # The value is not quoted: it may be the key itself.
        if self.api_key_env is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", self.api_key_env):
            raise complaint("api_key_env", "expected a variable's name, such as VLLM_API_KEY, with no `$`.")

    def _check_chat(self) -> None:
        for key in ("chat_template", "chat_format"):
            if getattr(self, key):
                raise complaint(key, "with `api: chat` the server renders the messages. Remove this key.")
        if self.max_cost is not None and self.price is None:
            raise complaint("max_cost", "it needs a `price`, such as {input: 2.5, output: 10}.")
        if self.chat_template_kwargs and "chat_template_kwargs" in (self.extra_body or {}):
            raise complaint("extra_body", "the model's `chat_template_kwargs` would replace these. Keep one.")
        for field in _FIELDS_SET_PER_REQUEST:
            if field in (self.extra_body or {}):
                raise complaint("extra_body", f"rollmill decides `{field}` for each request. Remove it.")
        if len({prefix for _, prefix in self._addresses()}) > 1:
            raise complaint("url", "some of these addresses have their routes under /v1 and some do not.")

    def _check_vllm(self) -> None:
        if self.job_gpus % (self.tensor_parallel_size or 1):
            raise complaint("tensor_parallel_size", f"it must divide `gpus`, which is {self.gpus}.")
        for flag in self.flags:
            if flag in _FLAGS_WITH_A_KEY:
                raise complaint("args", f"remove {flag} and use the key `{_FLAGS_WITH_A_KEY[flag]}`.")
            if flag in _FLAGS_SET_PER_JOB:
                raise complaint("args", f"each job chooses its own {flag}. Remove it.")


def _split_chat_url(url: str) -> tuple[str, str]:
    """Hosts differ: `/v1`, `/api/paas/v4`, `/v1beta/openai`. Only an address with no version gets `/v1`."""
    base = url.removesuffix("/chat/completions")
    if base.endswith("/v1"):
        return base.removesuffix("/v1"), "/v1"
    return base, "" if base != url or re.search(r"[^/]/v\d", base) else "/v1"


def _check_url(url: str) -> None:
    if "@" in url or "?" in url:
        raise complaint("url", "a password or query in a URL would reach the logs. Use `api_key_env`.")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[\s#]", url):
        raise complaint("url", f"expected an address such as http://localhost:8000, not {url!r}.")
