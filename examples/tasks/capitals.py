def reward(reply: str, capital: str) -> dict[str, bool]:
    return {"correct": capital.lower() in reply.lower(), "brief": 0 < len(reply.split()) <= 3}
