def position(ordered, value):
    """The index of the first item that is not less than `value`."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] < value:
            low = middle
        else:
            high = middle
    return low
