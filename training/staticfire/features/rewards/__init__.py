"""Functions that mark a model's answers, and GRPO, which trains on their marks."""
