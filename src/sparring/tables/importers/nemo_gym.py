"""NeMo Gym's rollouts: a request to OpenAI's Responses API, all the items that followed, and a reward."""

import pyarrow as pa

from sparring.tables import cells
from sparring.tables.importers.base import Log, explained, field, numbered, unread, values, with_defaults
from sparring.tables.importers.chat import as_steps, conversations, replies, with_system

_REQUEST = "responses_create_params"


def convert(table: pa.Table) -> Log:
    requests, responses = values(table, _REQUEST), values(table, "response")
    items = pa.table(
        {
            f"{_REQUEST}.input": cells.array([field(request, "input") for request in requests]),
            "response.output": cells.array([field(response, "output") for response in responses]),
        }
    )
    inputs = conversations(items, f"{_REQUEST}.input", "user")
    prompts = [with_system(own, field(request, "instructions")) for own, request in zip(inputs, requests, strict=True)]
    indexed = "_ng_task_index" in table.column_names
    errors = [field(response, "error", "message") for response in responses]
    table = with_defaults(
        table,
        group=values(table, "_ng_task_index") if indexed else numbered(prompts),
        tools=[field(request, "tools") for request in requests],
        truncated=[field(response, "incomplete_details") is not None for response in responses],
        failed=[error is not None for error in errors],
        error=errors,
    )
    read = (_REQUEST, "tools", "agent_ref", "_ng_task_index", "_ng_rollout_index")
    table = explained(table, *unread(table, read), values(table, "_ng_task_index"))
    steps = map(replies, prompts, conversations(items, "response.output"))
    notes = [] if indexed else ["Episodes with the same input are a group."]
    return Log("NeMo Gym", as_steps(table, steps, [_REQUEST, "response"]), notes)
