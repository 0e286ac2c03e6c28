
// A figure as CSV: one observation in each row, with every digit, and an interval's ends in columns of their own.
const figureAsCsv = (() => {
  // A spreadsheet would run such text as a formula. The apostrophe is the one that tables/delimited.py writes and reads.
  function field(value) {
    if (typeof value !== "string") return value ?? "";
    const text = value.replace(/^(?= *[-=+@\t\r'])/, "'").replaceAll("\0", "\ufffd");
    return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  }

  const snake = (name) => name.toLowerCase().replaceAll(" ", "_");

  function curves({ x, series }) {
    const rows = series.flatMap((line) => line.points.map((point) => [line.name, ...point, line.averaged]));
    return [["series", x.label, "value", "low", "high", "points_averaged"], ...rows];
  }

  function scatter({ x, y, series }) {
    const withEnds = (axis) => ["", "_low", "_high"].map((end) => snake(axis.label) + end);
    const rows = series.flatMap((group) => group.points.map(([u, v, low, high, left, right, name]) => [name, group.name, u, left, right, v, low, high]));
    return [["name", "series", ...withEnds(x), ...withEnds(y)], ...rows];
  }

  // A column of numbers holds nothing else. Words such as "not identified" go to a column of notes beside it.
  function table({ columns, rows }) {
    const fields = columns.flatMap(({ name, numeric }, at) => {
      const cells = rows.map((row) => row[at]);
      const notes = cells.map((cell) => (numeric && !("value" in cell) ? layout.shown(cell) : cell.aside));
      const ends = cells.some((cell) => "low" in cell) ? ["low", "high"] : [];
      const twins = columns.slice(0, at).filter((other) => other.name === name).length;
      const own = name ? name + (twins ? ` ${twins + 1}` : "") : `column ${at + 1}`;
      return [
        [own, ...cells.map((cell) => (numeric ? cell.value : cell.text))],
        ...ends.map((end) => [`${own} ${end}`, ...cells.map((cell) => cell[end])]),
        ...(notes.some(Boolean) ? [[`${own} note`, ...notes]] : []),
      ];
    });
    return fields[0].map((_, at) => fields.map((column) => column[at]));
  }

  function map({ columns, rows }) {
    const pairs = rows.flatMap(([head, ...cells]) => cells.map((cell, at) => [head, { text: columns[at + 1].name }, cell]));
    const names = [{ name: "row" }, { name: "column" }, { name: "value", numeric: true }];
    return table({ columns: names, rows: pairs.filter(([, , cell]) => cell.text).map(([head, ...rest]) => [{ text: head.text }, ...rest]) });
  }

  return (figure) => ({ curves, scatter, table, map })[figure.kind](figure).map((row) => `${row.map(field).join(",")}\r\n`).join("");
})();
