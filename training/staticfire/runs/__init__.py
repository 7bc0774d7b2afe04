"""A run's folder, and what people see of it: results, the list of runs and the HTML report."""
