"""What a `value-model` is made of: a table, or a small network over features or over a language model's states."""
