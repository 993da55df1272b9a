import unittest

from pages import page, page_count


class Pages(unittest.TestCase):
    def test_a_partial_page_counts(self):
        self.assertEqual(page_count(11, 5), 3)

    def test_full_pages(self):
        self.assertEqual([page_count(n, 5) for n in (0, 5, 10)], [0, 1, 2])

    def test_last_page(self):
        self.assertEqual(page("abcdefg", 2, 5), "fg")
