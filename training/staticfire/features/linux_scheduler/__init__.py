"""An advisor for the Linux scheduler: recorded transitions, a world model, GRPO, and advice."""
