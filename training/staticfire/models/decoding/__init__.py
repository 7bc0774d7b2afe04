"""Turning a model into text: the settings, the sampler, the cache, and a decoder for each mode."""
