"""Distillation: a small model learns a larger one's answers to prompts that have no labels."""
