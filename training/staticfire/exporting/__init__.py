"""Writing a finished model for other tools: a standard folder, GGUF files, and a repo with a card."""
