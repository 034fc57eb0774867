def route(input, prompt):
    lines = (line.split(": ") for line in prompt.splitlines())
    return next((team for team, words in lines if input in words.split()), "other")
