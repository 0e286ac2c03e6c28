def correct(reply: str, answer: str) -> bool:
    return reply.strip().rstrip(".") == answer
