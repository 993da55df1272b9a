"""One forward pass over the next tokens of many groups, packed into a single row with no padding.

The model does everything but attention. That is done here, group by group, over a memory that holds the
prompt once and each branch's tokens after it in the order they were drawn. A mask shows a branch its own.
"""

import inspect
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from rollmill.core.errors import InputError
from rollmill.engines.local.decoding import Decoding

# Layers of plain softmax attention, each tested against the model's own `generate`.
ARCHITECTURES = (
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 256, 2048  # a pass cannot be interrupted, so it is kept short
CPU_MEMORY_BYTES = 1 << 30
GROWTH_SLOTS = 256
MEMORIES_KEPT = 16


def can_pack(config: Any) -> bool:
    # These rescale every position by the longest one in the pass, which would tie a reply to its batch mates.
    rope = str(getattr(config, "rope_parameters", ""))
    return config.model_type in ARCHITECTURES and "dynamic" not in rope and "longrope" not in rope


class _Memory:
    """The keys and values of one group."""

    def __init__(self, prompt: list[int], device: torch.device) -> None:
        self.layers: dict[int, torch.Tensor] = {}  # [keys and values, heads, slots, head size]
        self.trunk: list[int] = []  # the tokens of the leading slots that form one plain sequence
        self.used = 0
        self.mask: torch.Tensor | None = None  # [tokens of this pass, slots]; None shows every slot
        self._prompt, self._device = prompt, device
        self._positions: list[int] = []
        self._windowed: dict[int, torch.Tensor] = {}
        self._fed = 0

    @property
    def prefilled(self) -> bool:
        return self.used >= len(self._prompt)

    @property
    def size_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers.values())

    def shared_length(self, other: "_Memory") -> int:
        """The last token of a prompt is always computed, for its logits."""
        pairs = zip(self._prompt[:-1], other.trunk, strict=False)
        differences = (place for place, (own, theirs) in enumerate(pairs) if own != theirs)
        return next(differences, min(len(self._prompt) - 1, len(other.trunk)))

    def inherit(self, other: "_Memory") -> None:
        self.used = self.shared_length(other)
        self.trunk, self._positions = other.trunk[: self.used], list(range(self.used))
        if self.used:
            self.layers = {index: self._grown(layer, self.used) for index, layer in other.layers.items()}

    def feed_prompt(self, most: int) -> tuple[list[int], list[int]]:
        start, tokens = self.used, self._prompt[self.used : self.used + most]
        self.mask = self._all_slots(len(tokens), start + len(tokens)).tril(start)
        self.trunk += tokens
        return self._feed(tokens, list(range(start, start + len(tokens))))

    def feed_branches(self, branches: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
        parents, tokens = map(list, zip(*branches, strict=True))
        unbranched = len(self.trunk) == self.used
        if unbranched and len(tokens) == 1:
            self.mask = None
            self.trunk += tokens
        else:
            seen = (
                self._all_slots(len(tokens), self.used)
                if self.mask is None or unbranched
                else self.mask[parents]
            )
            self.mask = torch.cat([seen, torch.eye(len(tokens), dtype=torch.bool, device=self._device)], 1)
        return self._feed(tokens, [self._positions[-1] + 1] * len(tokens))

    def store(self, index: int, keys_and_values: torch.Tensor) -> torch.Tensor:
        """Adds this pass to one layer and returns all that the layer holds."""
        start = self.used - self._fed
        layer = self.layers.get(index)
        if layer is None or layer.shape[2] < self.used:
            layer = self.layers[index] = self._grown(keys_and_values if layer is None else layer, start)
        layer[:, :, start : self.used] = keys_and_values
        return layer[:, :, : self.used]

    def visible(self, window: int | None) -> torch.Tensor | None:
        if window is None or self._positions[-1] < window:
            return self.mask
        if window not in self._windowed:
            positions = torch.tensor(self._positions, device=self._device)
            near = positions[-self._fed :, None] - positions < window
            self._windowed[window] = near if self.mask is None else near & self.mask
        return self._windowed[window]

    def _feed(self, tokens: list[int], positions: list[int]) -> tuple[list[int], list[int]]:
        self._fed, self._windowed = len(tokens), {}
        self.used += len(tokens)
        self._positions += positions
        return tokens, positions

    def _all_slots(self, rows: int, slots: int) -> torch.Tensor:
        return torch.ones(rows, slots, dtype=torch.bool, device=self._device)

    def _grown(self, layer: torch.Tensor, filled: int) -> torch.Tensor:
        slots = max(self.used, len(self._prompt)) + GROWTH_SLOTS
        grown = layer.new_empty(2, layer.shape[1], slots, layer.shape[3])
        grown[:, :, :filled] = layer[:, :, :filled]
        return grown


@dataclass(frozen=True, slots=True)
class _Span:
    memory: _Memory
    tokens: slice


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    spans: list[_Span],
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    keys_and_values, outputs = torch.cat([key, value]), []
    for span in spans:
        held = span.memory.store(module.layer_idx, keys_and_values[:, :, span.tokens])
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[:, :, span.tokens],
                held[:1],
                held[1:],
                attn_mask=span.memory.visible(sliding_window),
                scale=scaling,
                enable_gqa=True,
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


class PackedRunner:
    """Groups join and leave between passes. A new prompt starts from the longest prefix still in memory."""

    def __init__(self, network: Any, gpu_memory_share: float, runners: int) -> None:
        """So many `runners` divide what the network leaves free of a GPU."""
        AttentionInterface.register("rollmill_packed", _attend)
        network.set_attn_implementation("rollmill_packed")
        self._network, self._device = network, network.device
        self._running: dict[Decoding, _Memory] = {}
        self._finished: deque[_Memory] = deque(maxlen=MEMORIES_KEPT)
        self._prefill_tokens, self._budget_bytes = CPU_PREFILL_TOKENS, CPU_MEMORY_BYTES
        if self._device.type == "cuda":
            self._prefill_tokens = GPU_PREFILL_TOKENS
            ours = torch.cuda.mem_get_info(self._device)[1] * gpu_memory_share
            self._budget_bytes = max(
                int(ours - torch.cuda.memory_allocated(self._device)) // (3 * runners), 1
            )

    def has_room(self) -> bool:
        """Prompts are read one at a time, so that each can start from the one before."""
        memories = self._running.values()
        return all(m.prefilled for m in memories) and sum(m.size_bytes for m in memories) < self._budget_bytes

    def add(self, group: Decoding) -> None:
        memory = _Memory(group.prompt, self._device)
        if known := self._all():
            memory.inherit(max(known, key=memory.shared_length))
        self._running[group] = memory
        while self._finished and sum(m.size_bytes for m in self._all()) > self._budget_bytes:
            self._finished.popleft()

    def remove(self, group: Decoding) -> None:
        self._finished.append(self._running.pop(group))

    def step(self) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []  # the tokens whose logits are needed
        spans, counts = [], {}
        for group, memory in self._running.items():
            new_tokens, new_positions = (
                memory.feed_branches(group.branches)
                if memory.prefilled
                else memory.feed_prompt(self._prefill_tokens)
            )
            spans.append(_Span(memory, slice(len(tokens), len(tokens) + len(new_tokens))))
            tokens += new_tokens
            positions += new_positions
            if memory.prefilled:
                counts[group] = len(group.branches) or 1
                wanted += range(len(tokens) - counts[group], len(tokens))
        logits = self._network(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor(wanted or [0], device=self._device),
            use_cache=False,
            spans=spans,
        ).logits[0]
        if counts:
            for group, rows in zip(counts, logits.split(list(counts.values())), strict=True):
                group.advance(rows)

    def _all(self) -> list[_Memory]:
        return [*self._running.values(), *self._finished]


class PlainRunner:
    """For any other architecture: one group at a time, through the model's own attention and cache."""

    def __init__(self, network: Any) -> None:
        parameters = inspect.signature(network.forward).parameters
        if "cache" not in parameters:
            kind = network.config.model_type
            raise InputError(f"The `transformers` engine cannot run '{kind}' models. Use `engine: vllm`.")
        self._network = network
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._group: Decoding | None = None
        self._cache: Any = None

    def has_room(self) -> bool:
        return self._group is None

    def add(self, group: Decoding) -> None:
        self._group = group

    def remove(self, group: Decoding) -> None:
        self._group = self._cache = None

    def step(self) -> None:
        assert self._group is not None
        device, tokens = self._network.device, [self._group.prompt]
        if branches := self._group.branches:
            self._cache.reorder_cache(torch.tensor([parent for parent, _ in branches], device=device))
            tokens = [[token] for _, token in branches]
        output = self._network(
            input_ids=torch.tensor(tokens, device=device), cache=self._cache, use_cache=True, **self._options
        )
        self._cache = output.cache
        self._group.advance(output.logits[:, -1])
