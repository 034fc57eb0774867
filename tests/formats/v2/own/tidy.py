def tidied(text):
    return text.strip().lower()
