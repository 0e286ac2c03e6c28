"""A scripted customer and a scripted agent. Each reads only its view."""

import json
import re

from sparring.errors import SparringError
from sparring.games.interface import View
from sparring.games.tasks.cast import END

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
