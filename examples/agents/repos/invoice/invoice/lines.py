from invoice.money import format_cents


def line(name, quantity, cents_each):
    return f"{quantity} x {name}: {format_cents(quantity * cents_each)}"
