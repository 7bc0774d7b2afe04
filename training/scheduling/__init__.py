"""Advising the Linux scheduler: recording transitions, simulating them, the reward, and the two models."""
