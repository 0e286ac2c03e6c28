"""Writes this folder's made-up table, its questions, and scripted transcripts with an earlier agent's mistakes."""

import json
import random
from itertools import product
from pathlib import Path

HERE = Path(__file__).parent
NAMES = (
    "Ada Alan Alex Amy Anna Ben Carl Clara Dan Diana Emma Eric Eva Frank Grace Hans Helen Ian Iris Jack Jane Karl Kate "
    "Leo Lily Luke Maria Mark Mia Nina Noah Oscar Paul Rita Rose Sam Sara Tom Vera Will"
)
VALUES = {
    "name": NAMES.split()[::2],
    "team": ["Sales", "Design", "Finance", "Legal", "Support", "Research", "Marketing", "Security"],
    "city": ["Berlin", "London", "Madrid", "Paris", "Rome", "Tokyo", "Boston", "Sydney"],
    "age": range(28, 60, 2),
    "hired": range(2008, 2023),
}
PLACES = ("team", "city")
# Each kind of question: its wordings, the columns that it may be about, its query, and a mistake in that query.
KINDS = [
    (["How much does {} earn?"], ["name"], "salary =", "hired ="),
    (["How old is {}?"], ["name"], "age =", "hired ="),
    (["Where is {} based?"], ["name"], "city =", "team ="),
    (["Which department is {} in?"], ["name"], "team =", "city ="),
    (["When did {} join?", "When was {} hired?"], ["name"], "hired =", "age ="),
    (["How many people are older than {}?", "How many people are over {}?"], ["age"], "COUNT(*) >", "COUNT(*) <"),
    (["How many people are younger than {}?", "How many people are under {}?"], ["age"], "COUNT(*) <", "COUNT(*) >"),
    (["How many people joined before {}?", "How many were hired before {}?"], ["hired"], "COUNT(*) <", "COUNT(*) ="),
    (["What is the top pay in {}?", "What is the highest salary in {}?"], PLACES, "MAX(salary) =", "SUM(salary) ="),
    (["What is the lowest pay in {}?", "What is the lowest salary in {}?"], PLACES, "MIN(salary) =", "MAX(salary) ="),
    (["What is the payroll in {}?", "What is the total pay in {}?"], PLACES, "SUM(salary) =", "MAX(salary) ="),
    (["How old is the oldest in {}?", "What is the top age in {}?"], PLACES, "MAX(age) =", "MIN(age) ="),
    (["How old is the youngest in {}?", "What is the lowest age in {}?"], PLACES, "MIN(age) =", "MAX(age) ="),
]
TRANSCRIPTS, MISTAKEN, TESTS = 96, 0.4, 150


def staff(rng):
    teams, cities = (rng.sample(VALUES[place] * 5, 40) for place in PLACES)
    rows = [
        (name, team, city, rng.randrange(22, 65), rng.randrange(40, 99), rng.randrange(2005, 2025))
        for name, team, city in zip(NAMES.split(), teams, cities, strict=True)
    ]
    values = ",\n".join(map(str, rows))
    return f"CREATE TABLE staff (name, team, city, age, salary, hired);\nINSERT INTO staff VALUES\n{values};\n"


def questions():
    """Each with its right query and its mistaken one."""
    for wordings, columns, *queries in KINDS:
        for wording, column in product(wordings, columns):
            for value in VALUES[column]:
                written = [f"SELECT {a} FROM staff WHERE {column} {b} {value!r}" for a, b in map(str.split, queries)]
                yield wording.format(value), *written


def transcript(question, query):
    from agent import SYSTEM, TOOLS, sql

    call = {"id": "call_1", "type": "function", "function": {"name": "sql", "arguments": json.dumps({"query": query})}}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": sql(query)},
        {"role": "assistant", "content": sql(query)},
    ]
    return {"messages": messages, "tools": TOOLS}


def main():
    rng = random.Random(0)
    (HERE / "staff.sql").write_text(staff(rng))
    from agent import sql  # which reads that table

    asked = list(questions())
    rng.shuffle(asked)
    logged = [
        (question, wrong if rng.random() < MISTAKEN else right) for question, right, wrong in asked[-TRANSCRIPTS:]
    ]
    rows = [{"question": question, "answer": sql(query)} for question, query, _ in asked]
    files = {
        "test.jsonl": rows[:TESTS],
        "questions.jsonl": rows[TESTS:],
        "transcripts.jsonl": [transcript(*pair) for pair in logged],
    }
    for name, records in files.items():
        (HERE / name).write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
