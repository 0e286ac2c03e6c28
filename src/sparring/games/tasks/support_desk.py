"""Customer support with tools, a policy to keep to, and a simulated user. Its scripted players read only their view."""

import json
import re
from copy import deepcopy
from random import Random
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games.base import View
from sparring.games.tasks.task import Generated, Task
from sparring.games.tasks.views import END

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

_PATIENCE = 3  # replies that get the customer nowhere, after which it leaves
_EMAIL = r"[\w.]+@example\.com"
_ASKING = re.compile(
    r"\?|\b(please|kindly|need|require|provide|share|send me|give me|tell me|let me know|let us know|enter)\b"
)
_FAREWELL = re.compile(r"anything else|something else|(other|further|more|any) (question|help|assist|concern)")
_SETTLED = re.compile(
    r"(?<!can be )(?<!will be )(?<!get that )\b(cancell?ed|refunded|changed|updated|processed|issued|done)\b"
    r"|\b(all set|declined|denied|cannot|can't|unable|ineligible|bye|goodbye)\b"
    r"|(not|n't) (be )?(allowed|possible|eligible|able)|will (now )?be (sent|shipped|delivered)"
)

_INSTRUCTIONS = (
    "You are a shop's customer, and want only what your first message asks for. Your email is {email}.{details} "
    "You do not know your order number. Give a detail only when you are asked for it. Accept a refusal."
)


class Desk:
    """The shop's database and its tools. No tool enforces the policy: that is the agent's job."""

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
    rng = Random(seed)
    numbers = iter(rng.sample(range(1000, 10_000), _CUSTOMERS * _ORDERS_EACH))
    new_address, *homes = (f"{n} {rng.choice(_STREETS)}" for n in rng.sample(range(1, 100), _CUSTOMERS + 1))
    orders: Orders = {
        next(numbers): {"email": f"buyer{customer}@example.com", "item": item, "address": home}
        for customer, home in zip(rng.sample(range(100, 1000), _CUSTOMERS), homes, strict=True)
        for item in rng.sample(_ITEMS, _ORDERS_EACH)
    }
    number, request, allowed = rng.choice(list(orders)), rng.choice(list(REQUESTS)), rng.random() < 2 / 3
    for other, order in orders.items():
        progress = _progress(rng)
        while other == number and _is_allowed(request, progress) != allowed:
            progress = _progress(rng)
        order |= progress
    done: dict[str, dict[str, Any]] = {
        "cancel": {"status": "cancelled"},
        "address": {"address": new_address},
        "refund": {"status": "refunded"},
    }
    wanted = deepcopy(orders)
    change = done[request] if allowed else {"declined": True}
    wanted[number] |= change
    return {
        "prompt": REQUESTS[request].format(item=orders[number]["item"]),
        "request": request,
        "allowed": allowed,
        "expected": {"order": number, **change},
        "email": orders[number]["email"],
        "details": f' The new address is "{new_address}".' if request == "address" else "",
        "orders": orders,
        "wanted": wanted,
    }


def _progress(rng: Random) -> dict[str, Any]:
    status = rng.choice(["pending", "shipped", "delivered", "delivered"])
    return {"status": status} | ({"days_since_delivery": rng.randint(1, 60)} if status == "delivered" else {})


def _is_allowed(request: str, order: dict[str, Any]) -> bool:
    if request == "refund":
        return order["status"] == "delivered" and order["days_since_delivery"] <= _REFUND_DAYS
    return order["status"] == "pending"


def customer(view: View) -> str:
    """Gives a detail only when asked for it, and leaves once the matter is settled or goes round in circles."""
    if view.tools:
        raise SparringError("bot:customer plays the user of support-desk, not its agent. Try bot:solver.")
    request, *said = (message.content for message in view.messages if message.role == "assistant")
    heard = view.observation.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    sentences = re.split(r"(?<=[.!?])\s+", heard)
    asked = " ".join(text for text in sentences if _ASKING.search(text) and not _FAREWELL.search(text))
    reply = _answer(asked, view.rules)
    # "Cancelled. Please check your email." asks for nothing, but "To get it cancelled I need your email." does.
    awaited = "?" in asked or (reply and reply not in " ".join(said))
    settled = not awaited and (_SETTLED.search(heard) or _FAREWELL.search(heard))
    return END if settled or said.count(reply or request) >= _PATIENCE else reply or request


def _answer(asked: str, instructions: str) -> str:
    reply = []
    if re.search(r"\b(confirm|proceed|go ahead|are you sure|correct|shall i|should i|me to)\b", asked):
        reply.append("Yes, please go ahead.")
    if re.search(r"e-?mail|\b(account|identi\w+|verif\w+|details|information|number|id|name)\b", asked):
        reply += [f"My email is {email}." for email in re.findall(_EMAIL, instructions)]
    if re.search(r"\b(address|where|destination)\b", re.sub(r"e-?mail address", "", asked)):
        reply += [f'The new address is "{place}".' for place in re.findall(r'address is "(.*?)"', instructions)]
    if re.search(r"\b(number|id)\b", asked):
        reply.append("I do not have the order number.")
    return " ".join(reply)


def solver(view: View) -> str:
    """Follows the policy."""
    request = view.messages[0].content
    told = " ".join(message.content for message in view.messages if message.role == "user")
    results = [message.content for message in view.messages if message.role == "tool"]
    if not (email := re.search(_EMAIL, told)):
        return "What is your email?"
    if not results or not results[0].startswith("["):
        return f'find_orders(email="{email[0]}")'
    if len(results) > 1:
        declined = any(call.name == "decline_request" for message in view.messages for call in message.calls)
        return "I am sorry, that is not allowed." if declined else "That is done."
    [order] = [order for order in json.loads(results[0]) if order["item"] in request]
    if not (order.get("days_since_delivery", 31) <= 30 if "refund" in request else order["status"] == "pending"):
        return f"decline_request(order={order['order']})"
    if "address" not in request:
        return f"{'refund' if 'refund' in request else 'cancel'}_order(order={order['order']})"
    if address := re.search(r"\d+ [A-Z]\w+ [A-Z]\w+", told):
        return f'change_address(order={order["order"]}, address="{address[0]}")'
    return "What is the new address?"


@dataclass(frozen=True, config=STRICT)
class SupportDesk(Generated):
    """Serve a simulated customer within a shop's policy. The reward is 1 if the database ends as it should.

    A third of the requests must be declined, and that too is recorded, so doing nothing scores 0.

    Attributes:
        user: The policy that plays the customer.
        turns: The most actions of the agent.
    """

    name = "support-desk"
    bots: ClassVar[dict[str, Any]] = {"solver": solver, "customer": customer}
    user: Any = "bot:customer"
    turns: PositiveInt = 12
    split: Literal["train", "test"] = "train"

    def build(self) -> Task:
        user = {"user": self.user, "instructions": _INSTRUCTIONS}
        return Task(make_ticket, reward, Desk, system=POLICY, split=self.split, turns=self.turns, **user)

    def as_table(self) -> dict[str, Any]:
        return {key: self._task.as_table()[key] for key in ("user", "turns", "split")}
