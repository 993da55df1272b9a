"""Questions about prices, which a model can answer only by looking them up."""

from rollmill import Environment, find_number

PRICES = {"bolt": 3, "nut": 2, "gear": 17}


def price(item: str) -> str:
    """Looks up what one item costs.

    Args:
        item: Its name, in the singular.
    """
    return f"{PRICES[item]} coins" if item in PRICES else f"There is no {item}. We sell: {', '.join(PRICES)}."


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers."""
    return a * b


class Shop(Environment):
    def tools(self, task):
        return [price, multiply]

    def extract(self, reply):
        return find_number(reply)

    def score(self, task, answer):
        return float(answer == find_number(str(task.target["coins"])))
