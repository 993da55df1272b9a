"""A plant nursery's orders, and the tools that act on them. It is for the agent to keep to the policy."""

FIELDS = ("email", "plant", "status", "days_since_delivery", "address")
ORDERS = {
    "N101": ("ines@example.com", "fig tree", "packing", None, "home"),
    "N102": ("ines@example.com", "rosemary", "packing", None, "home"),
    "N203": ("tomas@example.com", "lemon tree", "shipped", None, "home"),
    "N204": ("tomas@example.com", "fern", "packing", None, "home"),
    "N305": ("mei@example.com", "orchid", "delivered", 6, "work"),
    "N306": ("mei@example.com", "cactus", "delivered", 45, "home"),
    "N307": ("mei@example.com", "olive tree", "packing", None, "work"),
}


class Nursery:
    def __init__(self):
        self.orders = {key: dict(zip(FIELDS, row, strict=True)) for key, row in ORDERS.items()}

    def find_orders(self, email: str) -> dict | str:
        """Lists a customer's orders by their ids."""
        found = {key: order for key, order in self.orders.items() if order["email"] == email.strip().lower()}
        return found or "No order has this email address."

    def cancel(self, order_id: str) -> str:
        """Cancels an order and refunds it. This cannot be undone."""
        return self._set(order_id, "status", "cancelled")

    def change_address(self, order_id: str, address: str) -> str:
        """Sends an order to another of the customer's saved addresses.

        Args:
            order_id: Such as N123.
            address: Either home or work.
        """
        if (address := address.strip().lower()) not in ("home", "work"):
            return "The address must be home or work."
        return self._set(order_id, "address", address)

    def replace(self, order_id: str) -> str:
        """Sends a new plant, free of charge, for one that has died. This cannot be undone."""
        return self._set(order_id, "status", "replaced")

    def changes(self):
        """The fields that differ from how the day began, by order."""
        changed = {
            key: {
                name: order[name] for name, was in zip(FIELDS, ORDERS[key], strict=True) if order[name] != was
            }
            for key, order in self.orders.items()
        }
        return {key: fields for key, fields in changed.items() if fields}

    def _set(self, order_id, field, value):
        if (order := self.orders.get(order_id.strip().upper())) is None:
            return f"There is no order {order_id}."
        if order["status"] in ("cancelled", "replaced"):
            return f"This order has already been {order['status']}."
        order[field] = value
        return f"The order's {field} is now: {value}."
