def route(input, prompt):
    if input == "raise":
        raise ValueError("no route")
    lines = (line.split(": ") for line in prompt.splitlines())
    team = next((team for team, words in lines if input in words.split()), "other")
    return {"team": team, "notes": "é" + "x" * 4200 if input == "essay" else ""}
