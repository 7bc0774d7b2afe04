"""Any causal language model of transformers: loading it, scoring packed rows, training it and writing with it."""
