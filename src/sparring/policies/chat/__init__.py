"""Conversations as language models read them: messages, chat templates and tool calls."""
