"""The kinds of training that bring data, a loss or a model of their own."""
