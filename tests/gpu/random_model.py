"""Saves a model of SmolLM2-135M's shape with random weights, and needs no download.

python -m tests.gpu.random_model FOLDER
"""

import sys
from itertools import chain, product
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import sparring
from tests.tiny_models import CHAT_TEMPLATE

SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}


def build_tokenizer(size):
    """Each word of Sparring's source is one token, so that prompts are about as long as a real model's.

    Made-up words fill the vocabulary, and any other text is spelt in bytes.
    """
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    source = " ".join(path.read_text("utf-8") for path in sorted(Path(sparring.__file__).parent.rglob("*.py")))
    words = (word for word, _ in splitter.pre_tokenize_str(" ".join(dict.fromkeys(source.split()))))
    made_up = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    entries = [*dict.fromkeys(chain(["<|start|>", "<|end|>"], sorted(splitter.alphabet()), words, made_up))][:size]
    tokenizer = Tokenizer(models.BPE({entry: index for index, entry in enumerate(entries)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|end|>",
        pad_token="<|end|>",
        additional_special_tokens=["<|start|>"],
        chat_template=CHAT_TEMPLATE,
    )


def save_random_model(folder, **changes):
    config = AutoConfig.for_model("llama", bos_token_id=0, eos_token_id=1, pad_token_id=1, **SMOLLM2 | changes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    build_tokenizer(config.vocab_size).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    save_random_model(*sys.argv[1:])
