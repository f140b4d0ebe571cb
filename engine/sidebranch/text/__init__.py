"""Text processing: chat messages, chat templates, tokenising and truncation. Nothing here runs a model."""
