"""This package has DPO (direct preference optimisation): pairs of chosen and rejected answers, loss and metrics."""
