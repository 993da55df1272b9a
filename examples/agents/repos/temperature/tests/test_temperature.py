import unittest

from temperature import to_fahrenheit


class Conversion(unittest.TestCase):
    def test_boiling(self):
        self.assertEqual(to_fahrenheit(100), 212)

    def test_where_the_scales_meet(self):
        self.assertEqual(to_fahrenheit(-40), -40)
