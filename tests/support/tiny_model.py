"""The tests use the random model that `make gpu-check` builds."""

from rollmill.gpu_check.tiny_model import (
    BOS,
    CHATML,
    CONTEXT_LENGTH,
    EOS,
    PAD,
    make_tiny_model,
    make_tokenizer,
)

__all__ = ["BOS", "CHATML", "CONTEXT_LENGTH", "EOS", "PAD", "make_tiny_model", "make_tokenizer"]
