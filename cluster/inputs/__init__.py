"""From a prompt or a conversation to a checked request, and from its tokens back to text."""
