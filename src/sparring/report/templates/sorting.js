
// A heading of a table.sortable sorts by its column: upwards, then downwards, then as at first.
// The address holds that as sort-ID=3 for the third column, or as sort-ID=-3.
function makeSortable(table, index) {
  const [head, ...rows] = table.rows, name = `sort-${table.id || index + 1}`;
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const groups = [[]]; // a row that spans the table heads those below it, which stay there
  for (const row of rows) row.cells[0].colSpan > 1 ? groups.push([row], []) : groups.at(-1).push(row);

  function sorted(group, column, sign) {
    const cells = new Map(group.map((row) => [row, row.cells[column] ? figures.cell(row.cells[column]) : {}]));
    const numeric = [...cells.values()].some((cell) => "value" in cell);
    const key = (row) => (numeric ? cells.get(row).value : cells.get(row).text || undefined);
    const known = group.filter((row) => key(row) !== undefined);
    known.sort((a, b) => sign * (numeric ? key(a) - key(b) : byName(key(a), key(b))));
    return [...known, ...group.filter((row) => key(row) === undefined)];
  }

  for (const heading of head.querySelectorAll("th")) {
    const own = heading.cellIndex + 1;
    const onclick = () => address.set({ [name]: { [own]: -own, [-own]: "" }[address.get(name)] ?? own });
    heading.append(make("button", { type: "button", className: "sort", onclick }, [...heading.childNodes]));
  }
  let drawn = 0;
  address.watch(() => {
    const asked = Number(address.get(name)), order = head.cells[Math.abs(asked) - 1]?.matches("th") ? asked : 0, column = Math.abs(order) - 1;
    if (order === drawn) return;
    drawn = order;
    for (const heading of head.cells) heading.ariaSort = heading.cellIndex !== column ? null : order > 0 ? "ascending" : "descending";
    table.classList.toggle("sorted", order !== 0);
    rows[0]?.parentNode.append(...groups.flatMap((group) => (order ? sorted(group, column, Math.sign(order)) : group)));
  });
}

document.querySelectorAll("table.sortable").forEach(makeSortable);
