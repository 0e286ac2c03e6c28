"""Games made of prompts and plain functions, without a class of their own."""
