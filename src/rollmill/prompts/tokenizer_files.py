"""A model folder's chat templates, special tokens and tokenizer, as transformers would load them.

Importing transformers costs seconds, so the files are read directly wherever that gives the same ids.
"""

import json
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from rollmill.core.errors import InputError
from rollmill.core.text import read_text

NAMED_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}

_QWEN_MODEL_TYPES = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: the model's folder does not exist.")
        self.folder = folder
        self._settings = self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in self._settings:
            self._settings |= self._json("special_tokens_map.json")

    def chat_templates(self) -> dict[str, str]:
        """By name: `default`, and for some models `tool_use`. Files replace the settings' entry."""
        files = {path.stem: path for path in self.folder.glob("additional_chat_templates/*.jinja")}
        if (default := self.folder / "chat_template.jinja").is_file():
            files["default"] = default
        if files:
            return {name: read_text(path) for name, path in files.items()}
        declared = self._settings.get("chat_template") or {}
        if isinstance(declared, list):
            return {entry["name"]: entry["template"] for entry in declared}
        return {"default": declared} if isinstance(declared, str) else dict(declared)

    def special_tokens(self, wanted: Collection[str]) -> dict[str, str]:
        """The values of those template variables that name a token, such as `bos_token`."""
        if NAMED_TOKENS.intersection(wanted) - self._settings.keys() and not self._uses_generic_class:
            declared = self.reference.special_tokens_map  # the tokenizer's class may supply a default
        else:
            declared = self._declared_tokens
        return {name: declared[name] for name in wanted if name in declared}

    def special_id(self, name: str) -> int | None:
        token = self.special_tokens([name]).get(name)
        return None if token is None else self.tokenizer.token_to_id(token)

    @cached_property
    def added_opening(self) -> str:
        """What the tokenizer puts before any text unless told not to: BOS, or nothing."""
        encoding = self.tokenizer.encode("a")
        length = encoding.sequence_ids.index(0)
        return str(self.tokenizer.decode(encoding.ids[:length], skip_special_tokens=False))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._read_directly()
        if tokenizer is None:
            if not hasattr(self.reference, "backend_tokenizer"):
                raise InputError(
                    f"{self.folder}: its tokenizer has no `tokenizers` backend, which is needed."
                )
            tokenizer = Tokenizer.from_str(self.reference.backend_tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        return tokenizer

    @cached_property
    def reference(self) -> Any:
        """The tokenizer as transformers loads it."""
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # its loaders raise every type, and `tokenizers` a bare Exception
            raise InputError(f"{self.folder}: its tokenizer cannot be loaded: {error}") from None

    def _read_directly(self) -> Tokenizer | None:
        """None unless the class that transformers picks is known to give this tokenizer's ids."""
        path = self.folder / "tokenizer.json"
        if not path.is_file() or self._settings.get("auto_map") or self._settings.get("fix_mistral_regex"):
            return None
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"{path} cannot be read: {error}") from None
        if not self._holds_declared_tokens(tokenizer):
            return None
        if self._uses_generic_class:
            return tokenizer
        if self._settings.get("add_prefix_space") or getattr(tokenizer.model, "ignore_merges", True):
            return None
        if self._class_name == "GPT2Tokenizer" and self._model_type in ("gpt2", "llama"):
            # That class keeps only the file's vocabulary, so SmolLM2 loses its rule for digits.
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            return tokenizer
        is_qwen = self._class_name == "Qwen2Tokenizer" and self._model_type in _QWEN_MODEL_TYPES
        return tokenizer if is_qwen and _splits_like_qwen(tokenizer) else None

    def _holds_declared_tokens(self, tokenizer: Tokenizer) -> bool:
        """transformers adds, or alters, the tokens on which the settings and the file disagree."""
        held = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        extras = [self._settings.get(f"{kind}_special_tokens") or [] for kind in ("additional", "extra")]
        listed = [token for each in extras for token in (each.values() if isinstance(each, dict) else each)]
        named = [*self._declared_tokens.values(), *map(_content, listed), *self._json("added_tokens.json")]
        return held.keys() >= set(named) and all(
            token["content"] in held
            and all(getattr(held[token["content"]], option) == value for option, value in token.items())
            for token in self._settings.get("added_tokens_decoder", {}).values()
        )

    @cached_property
    def _declared_tokens(self) -> dict[str, str]:
        extra = self._settings.get("extra_special_tokens")
        settings = self._settings | (extra if isinstance(extra, dict) else {})
        return {
            name: _content(token)
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def _uses_generic_class(self) -> bool:
        # For Qwen models transformers overrules the class that the folder names.
        generic = self._class_name in ("PreTrainedTokenizer", "TokenizersBackend")
        return generic and not self._model_type.startswith("qwen")

    @property
    def _class_name(self) -> str:
        return str(self._settings.get("tokenizer_class")).removesuffix("Fast")

    @cached_property
    def _model_type(self) -> str:
        return str(self._json("config.json").get("model_type"))

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{path}: expected a JSON object.")
        return content


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _splits_like_qwen(tokenizer: Tokenizer) -> bool:
    if tokenizer.normalizer is None or tokenizer.pre_tokenizer is None:
        return False
    match json.loads(tokenizer.normalizer.__getstate__()), json.loads(tokenizer.pre_tokenizer.__getstate__()):
        case {"type": "NFC"}, {
            "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ]
        }:
            return bool(words == _QWEN_WORDS)
    return False
