"""Language models that are small enough to train in a test."""

# With `thinking` it opens each reply with a tag, and drops the thinking of earlier replies.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if thinking else m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ '<think>' if thinking }}{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": ("llama", GROUPED),
    "wide-llama": ("llama", {**GROUPED, "hidden_size": 128, "intermediate_size": 128, "mlp_bias": True}),
    "deep-llama": ("llama", {**GROUPED, "num_hidden_layers": 5}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 4}),  # with its default dropout of 0.1
    "short-window": ("mistral", {**GROUPED, "sliding_window": 8}),
    "long-window": ("gemma3_text", {**GROUPED, "head_dim": 8, "sliding_window": 512, "sliding_window_pattern": 2}),
    "scaled-logits": ("granite", {**GROUPED, "logits_scaling": 4.0}),
    "recurrent": ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention", "conv"]}),
}


def train_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    import sparring

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=["<|start|>", "<|end|>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([sparring.load_game(name).rules for name in ("kuhn", "mini-hanabi")], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", additional_special_tokens=["<|start|>"]
    )


def save_tiny_model(name, folder):
    """A small random model. Many of its tokens end a reply, so replies vary in length."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, sizes = ARCHITECTURES[name]
    tokenizer = train_tokenizer()
    tokenizer.chat_template = None if name == "gpt2" else CHAT_TEMPLATE
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, initializer_range=0.15, **ids, **sizes))
    # The sampler must ignore all of these but the end tokens.
    model.generation_config.update(eos_token_id=[1, *range(130, 190)], do_sample=True, top_k=2, repetition_penalty=3.0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
