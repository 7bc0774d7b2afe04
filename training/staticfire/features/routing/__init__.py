"""The query router: its rows, the trie over its slugs, the classifiers beside it, and its figures."""
