import unittest

from bookings import merge


class Merge(unittest.TestCase):
    def test_one_inside_another(self):
        self.assertEqual(merge([(9, 17), (10, 11)]), [(9, 17)])

    def test_touching_and_apart(self):
        self.assertEqual(merge([(5, 6), (1, 2), (2, 3)]), [(1, 3), (5, 6)])
