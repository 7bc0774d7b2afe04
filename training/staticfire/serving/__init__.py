"""Keeping a model in memory and answering with it: over HTTP, here or on Modal, and in a terminal."""
