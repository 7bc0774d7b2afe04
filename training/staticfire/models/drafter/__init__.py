"""A drafter is a small network that proposes tokens for a frozen model, for speculative decoding."""
