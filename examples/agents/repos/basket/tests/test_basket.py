import unittest

from basket import Basket


class Baskets(unittest.TestCase):
    def test_a_new_basket_is_empty(self):
        Basket().add(3)
        self.assertEqual(Basket().total(), 0)

    def test_total(self):
        basket = Basket([1, 2])
        basket.add(4)
        self.assertEqual(basket.total(), 7)
