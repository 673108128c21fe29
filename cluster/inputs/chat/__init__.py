"""Conversations: chat templates, and the formats, parser and grammars of tool calls and reasoning."""
