
// The one model of a figure, which each format of download is written from. All have `kind`, `title` and `note`.
//   curves, scatter: axes `x` and `y`, and `series` of {name, points}. A point is [x, y, low, high], to which a scatter
//     adds [x's low, x's high, name], and has a `line` of [x, y], which may be empty. Python writes these (see charts.py).
//   table, map: `columns` of {name, numeric, axis}, and `rows` of cells. They are read off the page as it stands.
//     A cell is {text, aside, value, low, high, shade}. A column with an axis is also drawn, as dots with intervals.
const figures = (() => {
  const NUMBER = /^[-+]?(\d[\d,]*\.?\d*|\.\d+)(e[-+]?\d+)?%?$/;
  const ASIDES = "small, .tag, .note:not(.margin)";
  const words = (node) => node?.textContent.replace(/\s+/g, " ").trim() ?? "";

  function without(element, selector) {
    const copy = element.cloneNode(true);
    for (const part of copy.querySelectorAll(selector)) part.remove();
    return copy;
  }

  function exact(element) {
    const data = (element.matches("[data-value]") ? element : element.querySelector("[data-value]"))?.dataset ?? {};
    return Object.fromEntries(["value", "low", "high"].filter((name) => Number.isFinite(+data[name])).map((name) => [name, +data[name]]));
  }

  function cell(element) {
    const main = element.querySelector("pre")?.textContent ?? words(without(element, `svg, ${ASIDES}`));
    const asides = [...element.querySelectorAll(ASIDES)].map(words).join(" ").trim();
    const found = { text: main || asides, aside: main ? asides : "", ...exact(element) };
    if (element.matches("th")) found.text = element.dataset.name ?? found.text; // where the page has room only for a part
    const digits = found.text.replace("\u2212", "-");
    if (element.matches("td.number, .map td") && NUMBER.test(digits)) {
      found.value ??= Number(digits.replace(/[,%]/g, "") + (digits.endsWith("%") ? "e-2" : ""));
    }
    const shade = element.className.match(/\bshade(-?\d)/);
    return shade ? { ...found, shade: shade[1] / 5 } : found;
  }

  // A drawn column belongs to the nearest one on its left that has the same numbers, and lends it their intervals.
  function joinDrawn(columns, rows, drawn) {
    const same = (a, b) => b.value === undefined || a.value === b.value;
    const left = columns.slice(0, drawn).map((column, index) => (column.numeric ? index : -1)).filter((index) => index >= 0);
    const own = left.findLast((index) => rows.every((row) => same(row[index], row[drawn]))) ?? left.at(-1);
    if (own === undefined) return;
    columns[own].axis = columns[drawn].axis;
    for (const row of rows) Object.assign(row[own], { ...row[drawn], text: row[own].text, aside: row[own].aside });
  }

  function table(element) {
    const all = [...element.rows], headed = all.length && !all[0].querySelector("[scope=row]");
    const body = all.slice(headed ? 1 : 0), width = Math.max(0, ...all.map((row) => row.cells.length));
    const isHeading = (row) => row.cells[0].colSpan > 1, rows = [], groups = [];
    let group = "";
    for (const row of body.filter((row) => !row.hidden)) {
      if (isHeading(row)) group = words(row);
      else rows.push(Array.from({ length: width }, (_, at) => (row.cells[at] ? cell(row.cells[at]) : { text: "", aside: "" }))), groups.push(group);
    }
    const columns = Array.from({ length: width }, (_, at) => {
      const head = headed ? all[0].cells[at] : undefined;
      return {
        name: head ? cell(head).text : "",
        numeric: rows.some((row) => "value" in row[at]),
        drawn: all.some((row) => row.cells[at]?.matches(".range")),
        axis: JSON.parse(head?.dataset.axis ?? "null"),
      };
    });
    columns.forEach((column, at) => column.axis && column.drawn && joinDrawn(columns, rows, at));
    const kept = (list) => list.filter((_, at) => !columns[at].drawn);
    const found = { kind: element.matches(".map") ? "map" : "table", columns: kept(columns), rows: rows.map(kept) };
    if (group) found.columns.push({ name: "Group" }), found.rows.forEach((row, at) => row.push({ text: groups[at], aside: "" }));
    const hidden = body.some((row) => row.hidden) ? "Only the rows that match a search." : "";
    return { ...found, title: titleOf(element), note: `${noteOf(element)} ${hidden}`.trim() };
  }

  function titleOf(element) {
    if (element.matches("figure")) return dataOf(element).figure.title;
    const caption = element.caption && words(without(element.caption, ".note"));
    return element.dataset.title || caption || words(element.closest("section")?.querySelector("h2"));
  }

  // What the page says of a table: in its caption, in the notes beside its card, or else under the heading.
  function noteOf(element) {
    const card = element.closest(".card");
    const around = [card.previousElementSibling, card.nextElementSibling].filter((other) => other?.matches("p.note"));
    const places = [card.querySelectorAll("caption .note"), around, element.caption ? [] : card.parentNode.querySelectorAll(":scope > h2 + p.note")];
    const note = element.dataset.note ?? [...(places.find((notes) => notes.length) ?? [])].map(words).join(" ");
    return note.replace(/^with /, "With ").replace(/(?<=[\p{L}\d%])$/u, ".");
  }

  // A file leaves its page behind, so it names the page as its `source`.
  function of(element) {
    return { ...(element.matches("figure") ? dataOf(element).figure : table(element)), source: words(document.querySelector("h1")) };
  }

  return { of, cell, titleOf };
})();
