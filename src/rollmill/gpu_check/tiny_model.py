"""A real tokenizer and a real, random Llama, small enough to make in a moment without a network."""

import json
from pathlib import Path

BOS, EOS, PAD = "<|begin|>", "<|im_end|>", "<|endoftext|>"
CHATML = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTEXT_LENGTH = 8192
_CORPUS = """system
user
assistant
You write one SQLite query that answers the question. Read the schema and the evidence, then check the result.
CREATE TABLE orders (id INTEGER PRIMARY KEY, name TEXT, city TEXT, price REAL, FOREIGN KEY REFERENCES);
How many rows are there? Which name has the highest price? The draft is correct. The draft is incorrect.
```sql
SELECT name, count(*) FROM orders JOIN customers ON id WHERE price > 1 GROUP BY name ORDER BY name LIMIT 1
```
```bash
ls && cat main.py && python -m pytest
```
"""


def make_tokenizer(folder: Path | str) -> Path:
    """Byte-level BPE with a ChatML template. Like Llama's, it adds a BOS unless told not to."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=448,
        special_tokens=[PAD, "<|im_start|>", EOS, BOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
        "model_max_length": CONTEXT_LENGTH,
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def make_tiny_model(folder: Path | str, seed: int = 0, *, width: int = 32) -> Path:
    """Writes the checkpoint with numpy, which is far quicker to import than torch."""
    import numpy as np
    from safetensors.numpy import save_file

    folder = make_tokenizer(folder)
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    inner, layers = 2 * width, 2
    special_ids = {
        "bos_token_id": vocabulary[BOS],
        "eos_token_id": vocabulary[EOS],
        "pad_token_id": vocabulary[PAD],
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(vocabulary),
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT_LENGTH,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config | special_ids))
    (folder / "generation_config.json").write_text(json.dumps(special_ids))

    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (len(vocabulary), width))
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for name, rows in {"q": width, "k": width // 2, "v": width // 2, "o": width}.items():
            shapes[f"{layer}.self_attn.{name}_proj"] = (rows, width)
        for name, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            shapes[f"{layer}.mlp.{name}_proj"] = shape
    random = np.random.default_rng(seed)
    # A wide spread, so that every token and position of a prompt sways the reply.
    weights = {name: random.normal(0, 0.2 * (32 / width) ** 0.5, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(width) for name in norms}
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
