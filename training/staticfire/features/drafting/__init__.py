"""A drafter for a frozen model: its answers to learn from, its training, and its place in decoding and exports."""
