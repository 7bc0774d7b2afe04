"""This package keeps a model in memory and serves it: over HTTP, locally or on Modal, and in a terminal."""
