"""Small logs for the viewer's tests, with one in the format of each importer. Each text to be shown is in «»."""

import json


def played(name, group, *turns):
    """A turn is an agent, its action, its reward, and perhaps other columns."""
    blank = {"episode": name, "group": group, "observation": "go on", "invalid": False, "failed": False}
    return [blank | {"agent": agent, "action": move, "reward": pay} | dict(*more) for agent, move, pay, *more in turns]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content=None, **calls):
    """Each call is given as `id=(tool, arguments)`."""
    functions = {key: {"name": name, "arguments": json.dumps(arguments)} for key, (name, arguments) in calls.items()}
    return said("assistant", content, tool_calls=[{"id": key, "function": own} for key, own in functions.items()])


def result(key, content):
    return said("tool", content, tool_call_id=key)


def query(task, sql, answer, expected, topic):
    """A record of a chat log, with a task's fields and a part of its reward."""
    asked = [said("system", "Use the table staff."), said("user", f"Please answer question {task}.")]
    messages = [*asked, calling(c=("sql", {"query": sql})), result("c", f"[[{answer}]]"), said("assistant", answer)]
    fields = {"task_id": task, "answer": expected, "topic": topic, "tidy": 0.25}
    return {"messages": messages, "reward": float(answer == expected), **fields}


QUERIES = [
    query("q-age", "SELECT max(age)\nFROM staff", "61", "61", "ages"),
    query("q-age", "SELECT min(age)\nFROM staff", "23", "61", "ages"),
    query("q-pay", "SELECT sum(pay)", "900", "900", "wages"),
    query("q-top", "SELECT max(pay)", "70", "75", "wages"),
]
PROMPT = [said("system", "«rules»"), said("user", "«example»"), said("assistant", "«solved»"), said("user", "«task»")]
COMPLETION = [
    calling("«plan»", a=("find", {"what": "«first call»"}), b=("find", {"what": "«second call»"})),
    result("b", "«second result»"),
    result("a", '{"found": "«first result»"}'),
    said("user", "«interruption»"),
    said("assistant", "«answer»", reasoning_content="«thought»"),
    said("user", "«follow-up»"),
    said("user", "«and more»"),
    calling(c=("close", {"why": "«last call»"})),
    result("c", "«last result»"),
    said("user", "«farewell»"),
]
CHAT = PROMPT + COMPLETION
_RESPONSES = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "«thought»"}]},
    {"type": "function_call", "call_id": "a", "name": "find", "arguments": '{"what": "«call»"}'},
    {"type": "function_call_output", "call_id": "a", "output": "«result»"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "«answer»"}]},
]
_INSPECTED = [
    *(message | {"source": "input"} for message in PROMPT),
    said("assistant", "", tool_calls=[{"id": "a", "function": "find", "arguments": {"what": "«call»"}}]),
    said("tool", "", tool_call_id="a", function="find", error={"message": "«tool's error»"}),
    said("assistant", [{"type": "reasoning", "reasoning": "«thought»"}, {"type": "text", "text": "«answer»"}]),
]
_NODES = [
    {
        "message": message,
        "parent": place - 1 if place else None,
        "sampled": place > 3 and message["role"] == "assistant",
    }
    for place, message in enumerate(CHAT)
]
_SUMMARISED = [
    {"prompt": PROMPT, "completion": [said("assistant", "«first try»")]},
    {"prompt": [PROMPT[0], said("user", "«summary»")], "completion": [said("assistant", "«second try»")]},
]
IMPORTABLE = {
    "chat": [{"messages": CHAT, "reward": 1}, {"messages": [said("user", "«unanswered»")], "reward": 0}],
    "sharegpt": [{"conversations": [{"from": "human", "value": "«a»"}, {"from": "gpt", "value": "«b»"}], "reward": 1}],
    "nemo-gym": [{"responses_create_params": {"input": PROMPT}, "response": {"output": _RESPONSES}, "reward": 1}],
    "tau2": [
        {
            "task_id": "t",
            "messages": [said("assistant", "«greeting»"), PROMPT[-1], *COMPLETION],
            "termination_reason": "user_stop",
            "reward_info": {"reward": 1},
        }
    ],
    "inspect": [{"id": 1, "epoch": 1, "target": "«target»", "messages": _INSPECTED, "scores": {"f": {"value": "C"}}}],
    "verl": [{"input": "«prompt»", "output": "«reply»", "score": 1, "step": 1}],
    "trl": [{"step": 1, "prompt": PROMPT, "completion": COMPLETION, "right": 1.0, "advantage": 0.0}],
    "tau": [{"task_id": 1, "reward": 1, "traj": CHAT}],
    "traces": [{"task": {"key": "t"}, "traces": [{"nodes": _NODES, "rewards": {"won": {"score": 1}}}]}],
    "verifiers": [
        {"example_id": 0, "prompt": PROMPT, "completion": COMPLETION, "reward": 1},
        {"example_id": 1, "prompt": PROMPT, "completion": [], "trajectory": _SUMMARISED, "reward": 0},
    ],
    "preferences": [{"prompt": PROMPT, "chosen": COMPLETION, "rejected": [said("assistant", "«refusal»")]}] * 2,
}
