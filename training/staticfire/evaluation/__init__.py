"""Measuring finished models: their likelihoods, their routes, and the lm-evaluation-harness adapter."""
