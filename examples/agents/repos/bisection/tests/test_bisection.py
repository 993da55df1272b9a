import unittest

from bisection import position


class Position(unittest.TestCase):
    def test_first(self):
        self.assertEqual(position([1, 3], 0), 0)

    def test_last(self):
        self.assertEqual(position([1, 3], 3), 1)

    def test_past_the_end(self):
        self.assertEqual(position([1, 3], 4), 2)
