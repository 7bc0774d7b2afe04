def long(completions, **kwargs):
    return [float(len(text)) for text in completions]
