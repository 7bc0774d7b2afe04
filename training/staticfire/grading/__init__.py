"""Functions that score a model's answers, the process that runs them, and the prompts that they are given."""
