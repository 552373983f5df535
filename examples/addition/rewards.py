def is_correct(completions, answer):
    return [float(text == str(right)) for text, right in zip(completions, answer, strict=True)]
