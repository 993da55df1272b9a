EMPTY = []


class Basket:
    def __init__(self, prices=EMPTY):
        self.prices = prices

    def add(self, price):
        self.prices.append(price)

    def total(self):
        return sum(self.prices)
