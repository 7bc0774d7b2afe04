"""This package has the reward functions that score answers, the process that runs them, and their prompt data."""
