
// A figure as an SVG file that stands alone: black on white, in points, with attributes in place of styles.
const figureAsSvg = (() => {
  const { FONT, HUES, PLOTS, widthOf, plain, along, tint, shown } = layout;
  const MARGIN = 8, LINE = 13, PAD = 6, FAINT = "#555555", RULE = "#dddddd";
  const round = (value) => (typeof value === "number" ? +value.toFixed(2) : value);

  function node(tag, attributes, ...children) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, round(value));
    element.append(...children.flat(Infinity).filter(Boolean));
    return element;
  }

  const text = (x, y, content, anchor = "start", more = {}) => node("text", { x, y, "text-anchor": anchor, ...more }, plain(content));
  const line = (x1, y1, x2, y2, stroke, more = {}) => node("line", { x1, y1, x2, y2, stroke, "stroke-width": 0.5, ...more });
  const box = (x, y, width, height, fill) => node("rect", { x, y, width, height, fill });
  const moved = (x, y, ...children) => node("g", { transform: `translate(${round(x)} ${round(y)})` }, children);
  const turned = (x, y, content, anchor) => text(0, 0, content, anchor, { transform: `translate(${round(x)} ${round(y)}) rotate(-90)` });
  const widest = (texts) => Math.max(0, ...texts.map((own) => widthOf(plain(own))));
  const hue = (index) => `#${HUES[index % HUES.length]}`;
  const dashes = (index) => (index < HUES.length ? {} : { "stroke-dasharray": "4 2" });
  const mark = (x, y, index) => (index ? box(x - 2.5, y - 2.5, 5, 5, hue(index)) : node("circle", { cx: x, cy: y, r: 2.5, fill: hue(index) }));

  function wrapped(content, width, size = FONT) {
    const lines = [""];
    for (const word of plain(content).match(/\S{1,24} ?/gu) ?? []) {
      if (lines.at(-1) && widthOf(lines.at(-1) + word.trimEnd(), size) > width) lines.push("");
      lines[lines.length - 1] += word;
    }
    return lines.map((own) => own.trimEnd()).filter(Boolean);
  }

  // Each kind of figure gives {width, height, parts}.
  function chart(figure) {
    const { x, y, series } = figure, [width, height] = PLOTS[figure.kind];
    const across = (value) => width * along(x, value), down = (value) => height * (1 - along(y, value));
    const left = widest(y.ticks.map(([, label]) => label)) + LINE + PAD, whole = left + width + 2 * PAD;
    const frame = [
      y.ticks.map(([at, label]) => [line(0, down(at), width, down(at), at ? RULE : "#999999"), text(-4, down(at) + 3, label, "end")]),
      x.ticks.map(([at, label]) => [line(across(at), height, across(at), height + 3, "black"), text(across(at), height + LINE, label, "middle")]),
      line(0, 0, 0, height, "black"), line(0, height, width, height, "black"),
      text(width / 2, height + 2 * LINE, x.label, "middle"), turned(FONT - left, height / 2, plain(y.label, 36), "middle"),
    ];
    const marks = { curves, scatter }[figure.kind](figure, across, down), key = legend(figure, whole - left);
    const top = height + 2 * LINE + PAD;
    return { width: whole, height: top + key.height, parts: moved(left, 4, frame, marks, moved(0, top, key.parts)) };
  }

  function curves({ series }, across, down) {
    const path = (points, end) => points.map((point) => `${round(across(point[0]))},${round(down(point[end]))}`).join(" ");
    const bands = series.map(({ points }, index) => {
      const bounded = points.filter((point) => point[2] !== null && point[3] !== null);
      return bounded.length && node("polygon", { points: `${path(bounded, 3)} ${path(bounded.reverse(), 2)}`, fill: hue(index), "fill-opacity": 0.18 });
    });
    const lines = series.map(({ points }, index) => [
      node("polyline", { points: path(points, 1), fill: "none", stroke: hue(index), "stroke-width": 1.2, "stroke-linejoin": "round", ...dashes(index) }),
      points.length <= 25 && points.map(([u, v]) => node("circle", { cx: across(u), cy: down(v), r: 1.6, fill: hue(index) })),
    ]);
    return [bands, lines];
  }

  function scatter(figure, across, down) {
    const points = figure.series.map(({ points }, index) => points.map(([u, v, low, high, left, right]) => [
      low !== null && line(across(u), down(low), across(u), down(high), hue(index), { opacity: 0.5 }),
      left !== null && line(across(left), down(v), across(right), down(v), hue(index), { opacity: 0.5 }),
      mark(across(u), down(v), index),
    ]));
    const names = layout.labels(figure).map(({ x, y, dx, dy, leader, text: name }) => [
      leader && line(x, y, x + leader[0], y + leader[1], FAINT, { "stroke-width": 0.25 }),
      text(x + dx, y + dy + 2.4, name, "middle", { "font-size": FONT - 2 }),
    ]);
    const joins = figure.line.slice(1).map(([u, v], at) => line(across(figure.line[at][0]), down(figure.line[at][1]), across(u), down(v), hue(0), { "stroke-dasharray": "3 2" }));
    return [joins, points, names];
  }

  function legend({ kind, series }, width) {
    let x = 0, y = 0;
    const parts = series.map(({ name }, index) => {
      const lines = wrapped(plain(name, 160), width - 20), room = widest(lines) + 28;
      if (x && x + room > width) (x = 0), (y += LINE);
      const sample = kind === "curves" ? line(0, 5, 14, 5, hue(index), { "stroke-width": 1.5, ...dashes(index) }) : mark(9, 5, index);
      const entry = moved(x, y, sample, lines.map((own, at) => text(18, 8 + at * LINE, own)));
      x += lines.length > 1 ? width : room;
      y += Math.max(0, lines.length - 1) * LINE;
      return entry;
    });
    return { height: y + LINE + 4, parts };
  }

  // A column with an axis is followed by its dots and intervals.
  function table({ columns, rows }) {
    const DRAWN = 150;
    const lines = [columns.map((column) => column.name), ...rows.map((row) => row.map(shown))].map((row) => row.map((own) => wrapped(own, 220)));
    const tops = [0];
    for (const row of lines) tops.push(tops.at(-1) + 3 + LINE * Math.max(1, ...row.map((own) => own.length)));
    const height = tops.at(-1), parts = [];
    let x = 0;
    columns.forEach(({ numeric, axis }, at) => {
      const width = widest(lines.flatMap((row) => row[at])) + 2 * PAD, place = numeric ? x + width - PAD : x + PAD;
      rows.forEach((row, down) => "shade" in row[at] && parts.push(box(x, tops[down + 1], width, tops[down + 2] - tops[down + 1], `#${tint(row[at].shade)}`)));
      parts.push(lines.map((row, down) => row[at].map((own, more) => text(place, tops[down] + 11 + more * LINE, own, numeric ? "end" : "start"))));
      x += width;
      if (!axis) return;
      const left = x + 2 * PAD, across = (value) => left + DRAWN * along(axis, value);
      parts.push(axis.ticks.map(([tick, label]) => [
        line(across(tick), tops[1], across(tick), height, tick ? RULE : "#999999"), text(across(tick), 11, label, "middle", { "font-size": FONT - 2, fill: FAINT }),
      ]));
      parts.push(rows.map((row, down) => {
        const { value, low, high } = row[at], y = tops[down + 1] + 8;
        return [
          low !== undefined && line(across(low), y, across(high), y, hue(0), { "stroke-width": 1.5, opacity: 0.6 }),
          value !== undefined && mark(across(value), y, 0),
        ];
      }));
      x += DRAWN + 4 * PAD;
    });
    const rules = [[0, 0.8], [tops[1], 0.5], [height, 0.8]].map(([y, thick]) => line(0, y, x, y, "black", { "stroke-width": thick }));
    return { width: x, height, parts: [parts, rules] };
  }

  function map(figure) {
    const cells = figure.rows.map((row) => row.slice(1)), across = figure.columns.slice(1).map((column) => plain(column.name, 60));
    const down = figure.rows.map(([head]) => plain(head.text, 60));
    const width = widest(cells.flat().flatMap((cell) => [cell.text, cell.aside])) + PAD, height = cells.flat().some((cell) => cell.aside) ? 2 * LINE : LINE + 3;
    const upright = widest(across) > width, left = widest(down) + PAD, top = upright ? widest(across) + PAD : LINE;
    const heads = [
      across.map((name, at) => (upright ? turned(left + (at + 0.5) * width + 3, top - 4, name) : text(left + (at + 0.5) * width, top - 4, name, "middle"))),
      down.map((name, at) => text(left - 4, top + (at + 0.5) * height + 3, name, "end")),
    ];
    const grid = cells.map((row, j) => row.map((cell, i) => cell.text && moved(left + i * width, top + j * height,
      box(0.5, 0.5, width - 1, height - 1, `#${tint(cell.shade ?? 0)}`), text(width / 2, 11, cell.text, "middle"),
      cell.aside && text(width / 2, 21, cell.aside, "middle", { "font-size": FONT - 2 }),
    )));
    const { shades, ends } = layout.key(figure), start = widest(ends.slice(0, 1).filter(Boolean)) + 4, bottom = top + down.length * height + PAD;
    const key = shades.length && moved(0, bottom,
      text(0, 8, ends[0]), shades.map((shade, at) => box(start + 12 * at, 0, 12, 10, `#${tint(shade)}`)), text(start + 12 * shades.length + 4, 8, ends[1]),
    );
    return { width: left + across.length * width, height: bottom + LINE, parts: [heads, grid, key] };
  }

  return (figure) => {
    const body = { curves: chart, scatter: chart, table, map }[figure.kind](figure), inner = Math.max(body.width, 220);
    const title = wrapped(figure.title, inner, FONT + 2), note = wrapped(figure.note, inner, FONT - 1);
    const top = title.length * LINE + PAD, below = top + body.height + 2;
    const [width, height] = [inner, below + note.length * (LINE - 2)].map((size) => Math.ceil(size + 2 * MARGIN));
    const svg = node("svg", { width: `${width}pt`, height: `${height}pt`, viewBox: `0 0 ${width} ${height}`, "font-family": "Helvetica, Arial, Liberation Sans, sans-serif", "font-size": FONT },
      node("title", {}, plain(figure.title)), node("desc", {}, plain(figure.source)), box(0, 0, width, height, "white"),
      moved(MARGIN, MARGIN,
        title.map((own, at) => text(0, FONT + at * LINE, own, "start", { "font-size": FONT + 1, "font-weight": "bold" })),
        moved(0, top, body.parts),
        note.map((own, at) => text(0, below + FONT + at * (LINE - 2), own, "start", { "font-size": FONT - 1, fill: FAINT })),
      ),
    );
    return `<?xml version="1.0" encoding="UTF-8"?>\n${new XMLSerializer().serializeToString(svg)}\n`;
  };
})();
