"""All that knows an earlier format or recipe. A stored record is upgraded once, as it is opened."""
