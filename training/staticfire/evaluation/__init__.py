"""This package evaluates finished models by likelihood or accuracy, and adapts them to lm-evaluation-harness."""
