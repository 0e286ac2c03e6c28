"""A text-to-SQL agent on OpenAI's client. It knows nothing of Sparring."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from openai import OpenAI

STAFF = Path(__file__).with_name("staff.sql").read_text()
SYSTEM = "Answer with one value, from the SQLite table staff(name, team, city, age, salary, hired)."
SQL = {
    "name": "sql",
    "description": "Run a query.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
}
TOOLS = [{"type": "function", "function": SQL}]


def sql(query):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(STAFF)
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # so that no query opens a file
        try:
            rows = database.execute(query).fetchmany(3)
        except sqlite3.Error as error:
            return f"Error: {error}"
    return "\n".join(", ".join(map(str, row)) for row in rows) or "No rows."


def run(question, base_url, api_key):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    for _ in range(3):
        reply = client.chat.completions.create(model="staff", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            query = json.loads(call.function.arguments).get("query")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": sql(str(query))})
    return "I do not know."
