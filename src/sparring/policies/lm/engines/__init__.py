"""The two ways to run a model: padded rows, and packed prefix trees."""
