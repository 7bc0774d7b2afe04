"""train_custom: a model, its data and its loss from a file of the user's, trained on the loop."""
