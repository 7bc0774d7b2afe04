"""This package generates text. It has the settings, the sampler, the KV cache, and a decoder for each mode."""
