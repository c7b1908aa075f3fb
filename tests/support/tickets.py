"""A table of support tickets that even a random encoder can learn."""

import pandas as pd

TOPICS = {"f1": "my parcel is late", "billing": "you billed me twice", "account": "I cannot log in"}
SETTINGS = {"state": "text", "questions": {"team": "Which team?", "angry": "Angry?"}}
QUICK = {"questions": SETTINGS, "option_layout": "bi-encoder", "freeze_backbone": True, "error_rate": 0.2}


def tickets(count, first=0):
    rows = []
    for number in range(first, first + count):
        team, angry = list(TOPICS)[number % 3], number % 2 == 0
        text = f"{'I am furious' if angry else 'Thanks'}, {TOPICS[team]} {number}"
        rows.append({"id": f"t{number}", "text": text, "team": team, "angry": angry})
    return pd.DataFrame(rows)
