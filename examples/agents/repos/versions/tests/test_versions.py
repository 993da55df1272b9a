from versions import newest


def test_parts_compare_as_numbers():
    assert newest(["1.9.0", "1.10.0"]) == "1.10.0"


def test_the_first_part_matters_most():
    assert newest(["2.0", "1.99"]) == "2.0"
