"""Direct preference optimisation: pairs of a chosen and a rejected answer, their loss, and their metrics."""
