"""This package finds, loads, adapts, scores and decodes models: those of transformers, and the hybrid one."""
