"""A small synthetic data set: support messages put together from the templates below, labelled by construction.

No state is in two splits. The splits do share phrases, so it shows that a set-up learns, and nothing about quality.
"""

import itertools
import random

from .records.values import JsonObject

SIZES = {"train": 480, "validation": 80, "test": 120}

_PROBLEMS = {
    "billing": [
        "I was charged twice this month.",
        "The invoice shows the wrong amount.",
        "My refund has not been paid.",
        "There is a fee I never agreed to.",
        "My card payment was declined.",
        "The discount is missing from my bill.",
    ],
    "shipping": [
        "My parcel has not arrived.",
        "The box came crushed.",
        "The courier went to the wrong address.",
        "Tracking has not moved in a week.",
        "One item is missing from the delivery.",
        "My order is stuck at the depot.",
    ],
    "account": [
        "I cannot reset my password.",
        "My login code never comes.",
        "I am locked out of my profile.",
        "I need to change my username.",
        "Someone else signed in as me.",
        "The sign-in link has expired.",
    ],
    "software": [
        "The app crashes on start.",
        "The export button does nothing.",
        "Every page shows an error.",
        "The update broke the search.",
        "The screen freezes when I save.",
        "Uploads fail halfway.",
    ],
}
_MOODS = {
    False: ["Hello there.", "Thanks for your help.", "Good morning.", "Sorry to bother you."],
    True: ["This is outrageous!", "I am furious.", "What terrible service!", "I am sick of this."],
}
_DEADLINES = [
    ["No rush.", "Whenever you have time.", "It can wait."],
    ["Please look this week.", "A few days is fine.", "I need it by Friday."],
    ["Fix it right now.", "This is an emergency.", "I need it within the hour."],
]


def _record(team: str, angry: bool, urgency: int, message: str) -> JsonObject:
    return {
        "source": "synthetic",
        "state": message,
        "questions": {
            "team": {
                "type": "choice",
                "instructions": "Which team?",
                "criteria": dict.fromkeys(_PROBLEMS),
                "label": team,
            },
            "angry": {"type": "noul", "instructions": "Is the customer angry?", "label": angry},
            "urgency": {
                "type": "score",
                "instructions": "How urgent?",
                "criteria": ["low", "normal", "high"],
                "label": urgency,
            },
        },
    }


def example_records() -> dict[str, list[JsonObject]]:
    records = [
        _record(team, angry, urgency, " ".join(sentences))
        for team, angry, urgency in itertools.product(_PROBLEMS, _MOODS, range(3))
        for sentences in itertools.product(_MOODS[angry], _PROBLEMS[team], _DEADLINES[urgency])
    ]
    random.Random(0).shuffle(records)
    drawn = iter(records)
    return {split: list(itertools.islice(drawn, size)) for split, size in SIZES.items()}
