"""This package loads, scores, trains and generates with any causal language model of transformers."""
