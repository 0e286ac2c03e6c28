"""The shop's database, its tools, and the tickets that customers bring."""

import re
from copy import deepcopy
from random import Random
from typing import Any

Orders = dict[int, dict[str, Any]]

POLICY = (
    "You work at a shop's support desk. Ask the customer for their email, find the order, and do only what they ask. "
    "Only a pending order can be cancelled or sent to a new address. Only an order that was delivered at most 30 days "
    "ago can be refunded. If a request is not allowed, record that with decline_request. Then tell the customer."
)
REQUESTS = {
    "cancel": "I would like to cancel my order for the {item}.",
    "address": "I would like the {item} sent to a different address.",
    "refund": "I would like a refund for the {item}.",
}
_ITEMS = ("backpack", "blender", "camera", "chair", "helmet", "jacket", "kettle", "keyboard", "lamp", "tent")
_STREETS = ("Ash Lane", "Birch Road", "Cedar Street", "Elm Avenue", "Maple Drive", "Oak Way")
_CUSTOMERS, _ORDERS_EACH = 4, 3
_REFUND_DAYS = 30


class Desk:
    """No tool enforces the policy. That is the agent's job."""

    def __init__(self, orders: Orders) -> None:
        self.orders = orders

    def find_orders(self, email: str) -> list[dict[str, Any]]:
        """List a customer's orders."""
        own = [{"order": n, **order} for n, order in self.orders.items() if order["email"] == email.strip().lower()]
        if not own:
            raise LookupError("No customer has that email.")
        return [{key: value for key, value in order.items() if key != "email"} for order in own]

    def cancel_order(self, order: int) -> str:
        """Cancel an order."""
        return self._update(order, status="cancelled")

    def change_address(self, order: int, address: str) -> str:
        """Send an order to a new address."""
        return self._update(order, address=address)

    def refund_order(self, order: int) -> str:
        """Refund an order."""
        return self._update(order, status="refunded")

    def decline_request(self, order: int) -> str:
        """Record that the request about this order is not allowed."""
        return self._update(order, declined=True)

    def _update(self, order: int, **changes: Any) -> str:
        if order not in self.orders:
            raise LookupError("No order has that number.")
        self.orders[order] |= changes
        return "Done."


def reward(state: Desk, wanted: Orders) -> bool:
    """Whether the database ended as it should. An address may differ in case and punctuation."""

    def tidy(orders: Orders) -> Orders:
        return {n: order | {"address": re.findall(r"\w+", order["address"].lower())} for n, order in orders.items()}

    return tidy(state.orders) == tidy(wanted)


def make_ticket(seed: int) -> dict[str, Any]:
    """A shop, a customer's request about one order, and the database as it should end."""
    chance = Random(seed)
    numbers = iter(chance.sample(range(1000, 10_000), _CUSTOMERS * _ORDERS_EACH))
    new_address, *homes = (f"{n} {chance.choice(_STREETS)}" for n in chance.sample(range(1, 100), _CUSTOMERS + 1))
    orders: Orders = {
        next(numbers): {"email": f"buyer{customer}@example.com", "item": item, "address": home}
        for customer, home in zip(chance.sample(range(100, 1000), _CUSTOMERS), homes, strict=True)
        for item in chance.sample(_ITEMS, _ORDERS_EACH)
    }
    number, request, allowed = chance.choice(list(orders)), chance.choice(list(REQUESTS)), chance.random() < 2 / 3
    for other, order in orders.items():
        progress = _progress(chance)
        while other == number and _is_allowed(request, progress) != allowed:
            progress = _progress(chance)
        order |= progress
    done = {"cancel": {"status": "cancelled"}, "address": {"address": new_address}, "refund": {"status": "refunded"}}
    wanted = deepcopy(orders)
    wanted[number] |= done[request] if allowed else {"declined": True}
    return {
        "prompt": REQUESTS[request].format(item=orders[number]["item"]),
        "email": orders[number]["email"],
        "details": f' The new address is "{new_address}".' if request == "address" else "",
        "orders": orders,
        "wanted": wanted,
    }


def _progress(chance: Random) -> dict[str, Any]:
    status = chance.choice(["pending", "shipped", "delivered", "delivered"])
    return {"status": status} | ({"days_since_delivery": chance.randint(1, 60)} if status == "delivered" else {})


def _is_allowed(request: str, order: dict[str, Any]) -> bool:
    if request == "refund":
        return order["status"] == "delivered" and order["days_since_delivery"] <= _REFUND_DAYS
    return order["status"] == "pending"
