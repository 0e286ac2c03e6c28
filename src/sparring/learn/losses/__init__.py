"""Policy losses. Each gives one term per position: a token, or a whole decision where there are no tokens."""
