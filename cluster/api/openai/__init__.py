"""OpenAI's API: completions, chat, embeddings and tokenizing."""
