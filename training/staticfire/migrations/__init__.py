"""This package holds all code that knows an earlier format or recipe. A stored record is upgraded as it is opened."""
