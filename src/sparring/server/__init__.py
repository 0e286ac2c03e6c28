"""The HTTP endpoint: a policy behind OpenAI's and Anthropic's APIs, for `serve` and for outside agents."""
