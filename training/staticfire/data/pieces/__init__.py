"""Large data. Its head gives the tokenizer and the held-out split, and the rest is tokenised in pieces, as needed."""
