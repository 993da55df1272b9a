"""A reader passes a note to a clerk, who never sees the order and must name its city."""

import random
import re

from rollmill import Environment

NAMES = ("Ada", "Ben", "Chloe", "Dev", "Emma", "Femi", "Gus", "Hana", "Ivan", "June", "Kofi", "Lena")
ITEMS = ("lamps", "chairs", "kettles", "rugs", "clocks", "mirrors", "pillows", "vases")
COLOURS = ("red", "blue", "green", "white", "black", "yellow")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
CITIES = {
    "train": "Paris Rome Oslo Madrid Tokyo Cairo Lima Boston Dublin Vienna Sydney Toronto Athens Delhi",
    "dev": "Berlin Lisbon Seoul Nairobi Denver Prague Warsaw Havana Munich Chicago",
}


def orders(split: str, count: int) -> list[dict[str, str]]:
    """The held-out orders go to cities that no train order names."""
    chance, rows = random.Random(split), {}
    while len(rows) < count:
        city = chance.choice(CITIES[split].split())
        facts = [
            f"I would like {chance.randint(2, 9)} {chance.choice(ITEMS)}.",
            f"My favourite colour is {chance.choice(COLOURS)}.",
            f"I am at home on {chance.choice(DAYS)}.",
            f"I live in {city}.",
        ]
        chance.shuffle(facts)
        rows[f"This is {chance.choice(NAMES)}. {' '.join(facts)}"] = city
    return [{"question": order, "city": city} for order, city in rows.items()]


class Orders(Environment):
    def extract(self, reply):
        """A note is no answer, so the reader's own reward is always 0."""

    def extract_revision(self, reply):
        named = re.search("|".join(" ".join(CITIES.values()).split()), reply)
        return named and named[0]

    def score(self, task, answer):
        return float(answer == task.target["city"])
