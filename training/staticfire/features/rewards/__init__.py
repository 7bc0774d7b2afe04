"""This package trains with GRPO on the scores of reward functions, and tracks accuracy during training."""
