from invoice.lines import line


def test_cents_take_two_digits():
    assert line("pen", 5, 241) == "5 x pen: $12.05"


def test_less_than_a_dollar():
    assert line("clip", 1, 40) == "1 x clip: $0.40"
