from pathlib import Path

from tidy import tidied

LONGEST = 10
NOTES = Path("notes.txt")


def right_team(output, expected):
    return tidied(output) == expected and NOTES.suffix == ".txt"


def brevity(output):
    return 1 - len(output) / LONGEST
