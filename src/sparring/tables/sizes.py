"""Holds the rows of a table to the limits on their size and nesting."""

import pyarrow as pa

from sparring.core.limits import MB, NESTING, RECORD_MB


def check_rows(table: pa.Table) -> None:
    """Halves whatever is over the limit, so that a large table of small rows takes a few steps."""
    # The bytes of these are shared between rows, and each slice would count them all.
    own = [i for i, x in enumerate(table.schema.types) if not (pa.types.is_dictionary(x) or "_view" in str(x))]
    table, most, spans = table.select(own), RECORD_MB.value * MB, [(0, len(table))]
    while spans:
        start, count = spans.pop()
        if count and table.slice(start, count).nbytes > most:
            if count == 1:
                raise RECORD_MB.refusal(f"Row {start + 1} has")
            spans += [(start + count // 2, count - count // 2), (start, count // 2)]


def check_schema(schema: pa.Schema) -> None:
    """A row counts as one level, as it does in JSON Lines."""
    for field in schema:
        types, levels = [field.type], 1
        while types := [x.field(i).type for x in types for i in range(x.num_fields)]:
            levels += 1
        NESTING.check(levels, f"The column {field.name!r} has")
