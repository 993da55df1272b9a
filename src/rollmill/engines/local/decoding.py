"""A checkpoint in memory, and the samples of one request from their first token to their last."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from rollmill.core.errors import InfrastructureError, InputError, require_private
from rollmill.core.generation import Completion, FinishReason, Sampling
from rollmill.engines.checkpoints import saved_stop_ids
from rollmill.engines.local.adapters import Adapters, with_adapter
from rollmill.engines.protocol import Role

UNLIMITED_CONTEXT = 1 << 30

TYPICAL_ROWS = 16


@dataclass(frozen=True)
class Loaded:
    network: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    context_length: int
    activate: Callable[[], None]  # before each pass, as the network may serve other roles too


def own_dtype(folder: str, device: str) -> str:
    """The checkpoint's, where the device has it. Cards before Ampere only emulate bfloat16."""
    if device == "cpu":
        return "float32"
    with torch.cuda.device(device):
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "auto"
    saved = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).dtype
    return "float32" if saved == torch.float32 else "float16"


def load(roles: Sequence[Role], device: str) -> list[Loaded]:
    """One network for them all."""
    model, folder = roles[0][0], str(roles[0][1].loaded[0])
    wanted, adapters = list(dict.fromkeys(files.loaded[1] for _, files in roles)), Adapters()
    transformers.logging.disable_progress_bar()
    name = folder
    try:
        dtype = own_dtype(folder, device) if model.dtype == "auto" else model.dtype
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would fill them at random
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
        for adapter in filter(None, wanted):
            name = f"{folder} with the adapter {adapter}"
            network = adapters.add(network, adapter) if len(wanted) > 1 else with_adapter(network, adapter)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each file format has its own errors
        raise InputError(f"Cannot load {name}: {str(error).strip()[:500]}") from None

    config = network.config.get_text_config()
    eos_ids: set[int] = set()
    for owner in (network.generation_config, config, tokenizer):
        ids = getattr(owner, "eos_token_id", None)
        eos_ids.update(token for token in (ids if isinstance(ids, list) else [ids]) if token is not None)
    own_limit = getattr(config, "max_position_embeddings", None) or UNLIMITED_CONTEXT
    if (longest := max(each.context_length or 0 for each, _ in roles)) > own_limit:
        raise InputError(f"`context_length` is {longest}, but {model.model} holds {own_limit} tokens.")
    return [
        Loaded(
            network.eval(),
            tokenizer,
            frozenset(eos_ids.union(saved_stop_ids(Path(str(files.folder))) if files.factored else ())),
            each.context_length or own_limit,
            partial(adapters.activate, files.loaded[1]),
        )
        for each, files in roles
    ]


def prepack_linear_layers(network: Any) -> None:
    """Lays each weight out once as oneDNN wants it, where a plain product rearranges it on every call.

    These are the operators that `torch.compile` emits.
    """
    usable = network.device.type == "cpu" and network.dtype == torch.float32
    if not usable or not torch.backends.mkldnn.is_available():
        return
    require_private("torch", torch.ops.mkldnn, "_reorder_linear_weight", "_linear_pointwise")
    if not _operators_work():
        return
    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = _packed(layer)
            layer.weight = None


def _packed(layer: Any) -> Any:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), TYPICAL_ROWS)
    return partial(_multiply, weight, layer.bias)


def _multiply(weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _operators_work() -> bool:
    layer, rows = torch.nn.Linear(8, 4), torch.ones(1, 2, 8)
    try:
        with torch.inference_mode():
            return bool(torch.allclose(_packed(layer)(rows), layer(rows), atol=1e-5))
    except RuntimeError:  # oneDNN does not serve every processor
        return False


LIKELY_TOKENS = 256  # enough for nearly every nucleus, and far cheaper to rank than a whole vocabulary


class Distribution:
    """The next token after one history. Samples with that history share it, each with its own draw."""

    def __init__(self, logits: torch.Tensor, sampling: Sampling) -> None:
        self._logits = logits = logits.float()
        self._log_total = float(logits.logsumexp(0))
        self._weights: torch.Tensor | None = None
        if sampling.temperature == 0:
            self._tokens = logits.argmax()[None]
            return
        weights = ((logits - logits.max()).double() / sampling.temperature).softmax(0)
        if 0 < sampling.top_k < len(weights):
            weights, tokens = weights.topk(sampling.top_k)
            weights = weights / weights.sum()
        elif sampling.top_p < 1:
            likely, tokens = weights.topk(min(LIKELY_TOKENS, len(weights)))
            weights, tokens = (
                (likely, tokens) if likely.sum() >= sampling.top_p else weights.sort(descending=True)
            )
        else:
            tokens = torch.arange(len(weights), device=weights.device)
        kept = int((weights.cumsum(0) < sampling.top_p).sum()) + 1 if sampling.top_p < 1 else None
        self._weights, self._tokens = weights[:kept], tokens[:kept]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._log_total)

    def draw(self, generator: torch.Generator) -> tuple[int, float]:
        """A token, and its log-probability before temperature and truncation.

        Tokens race, each against a noise of its own. Rounding, which differs with the batch, then matters
        only in a photo finish, whereas it would shift every boundary of a cumulative sum.
        """
        winner = 0
        if self._weights is not None:
            noise = torch.rand(len(self._logits), generator=generator, device=self._logits.device)
            winner = int((self._weights / -noise[self._tokens].log()).argmax())
        token = int(self._tokens[winner])
        return token, float(self._logits[token]) - self._log_total


@dataclass(slots=True)
class _Row:
    generator: torch.Generator
    branch: int = 0
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    completion: Completion | None = None


class Decoding:
    """Rows that have drawn the same tokens so far are one branch, which the model computes once."""

    def __init__(
        self, loaded: Loaded, prompt: list[int], sampling: Sampling, seeds: range, logprobs: bool
    ) -> None:
        self.prompt = prompt
        self.branches: list[tuple[int, int]] = []  # the branch that each one continues, and its new token
        self._loaded, self._sampling, self._keeps_logprobs = loaded, sampling, logprobs
        self._room = min(sampling.max_tokens, loaded.context_length - len(prompt))
        device = loaded.network.device
        self._rows = [_Row(torch.Generator(device).manual_seed(seed)) for seed in seeds]
        # A token is at least a byte long. The extra one gives the first a context to be decoded in.
        self._stop_window = max((len(stop.encode()) + 1 for stop in sampling.stop), default=0)

    @property
    def unfinished(self) -> int:
        return sum(row.completion is None for row in self._rows)

    @property
    def completions(self) -> list[Completion]:
        return [row.completion for row in self._rows if row.completion]

    def advance(self, logits: torch.Tensor) -> None:
        """Takes a row of logits for each branch, and draws a token for each unfinished sample."""
        distributions = [Distribution(row, self._sampling) for row in logits]
        if not all(distribution.is_finite for distribution in distributions):
            raise InfrastructureError("The model's logits are not finite. Check its weights and its `dtype`.")
        branches: dict[tuple[int, int], int] = {}
        for row in self._rows:
            if row.completion is None:
                token, logprob = distributions[row.branch].draw(row.generator)
                row.token_ids.append(token)
                row.logprobs.append(logprob)
                if ending := self._ending(row.token_ids):
                    row.completion = Completion(
                        text=ending[0],
                        finish_reason=ending[1],
                        token_ids=row.token_ids,
                        logprobs=row.logprobs if self._keeps_logprobs else None,
                        prompt_tokens=len(self.prompt),
                    )
                else:
                    row.branch = branches.setdefault((row.branch, token), len(branches))
        self.branches = list(branches)

    def _ending(self, token_ids: list[int]) -> tuple[str, FinishReason] | None:
        if token_ids[-1] in self._loaded.eos_ids:
            return self._decode(token_ids[:-1]), "stop"
        if (
            self._stop_window
            and self._stop_position(self._decode(token_ids[-self._stop_window :])) is not None
        ):
            text = self._decode(token_ids)
            if (end := self._stop_position(text)) is not None:
                return text[:end], "stop"
        return (self._decode(token_ids), "length") if len(token_ids) >= self._room else None

    def _stop_position(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._sampling.stop if stop in text), default=None)

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._loaded.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return text
