
// A figure as a LaTeX float to \input: booktabs for a table, and pgfplots for a chart.
const figureAsLatex = (() => {
  const { HUES, PLOTS, plain, along, tint, shown } = layout, tex = String.raw;
  const LONG = 40; // a table with more rows runs over pages, and a column with more characters wraps
  const SYMBOLS = {
    "\\": tex`\textbackslash{}`, "^": tex`\textasciicircum{}`, "~": tex`\textasciitilde{}`, "`": tex`\textasciigrave{}`, '"': tex`\texttt{\char34}`,
    "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "±": tex`$\pm$`, "×": tex`$\times$`, "\u2212": "$-$", "·": tex`$\cdot$`,
    "≤": tex`$\leq$`, "≥": tex`$\geq$`, "→": tex`$\to$`, "°": tex`$^\circ$`, "…": tex`\dots{}`, "–": "--", "—": "---", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}",
    ...Object.fromEntries([..."{}$&#%_"].map((c) => [c, `\\${c}`])),
    ...Object.fromEntries([..."αβγδεηθκλμνπρστφψωΔΣ"].map((c, at) => [
      c, `$\\${"alpha beta gamma delta epsilon eta theta kappa lambda mu nu pi rho sigma tau phi psi omega Delta Sigma".split(" ")[at]}$`,
    ])),
  };
  const KNOWN_LETTER = /^([ßæÆøØłŁœŒ]|[a-zA-Z][\u0300-\u0303\u0308]|[cszeCSZE]\u030c|[aA]\u030a|[cC]\u0327)$/;
  const OTHER_LETTERS = [
    "% XeLaTeX and LuaLaTeX set any character that the font has. pdfLaTeX cannot, and gives its number.",
    tex`\providecommand{\sparringchar}[2]{\ifdefined\Umathcode#1\else{[U+#2]}\fi}`,
  ];

  function escaped(text) {
    const character = (c) => SYMBOLS[c] ?? (c <= "~" || (/^[\u00c0-\u017e]$/.test(c) && KNOWN_LETTER.test(c.normalize("NFD")) && !/[ĨĩŨũŴŵŶŷ]/.test(c))
      ? c : tex`\sparringchar{${c}}{${c.codePointAt(0).toString(16).toUpperCase()}}`);
    return [...plain(text.normalize()).replace(/-(?=-)/g, "-\0")].map((c) => (c === "\0" ? "{}" : character(c))).join("");
  }

  const signed = (text) => escaped(text.replace(/(?<![\w-])-(?=\d)/g, "\u2212"));
  const number = (value) => +value.toPrecision(7);
  const colour = (index) => `sparring${index % HUES.length}`;
  const coordinates = (pairs) => `coordinates {${pairs.map((pair) => `(${pair.map(number)})`).join(" ")}};`;

  // pgfplots has no axis that is logarithmic on both sides of 0, so on such a one a value is given as its place.
  const placed = (axis, value) => (axis.scale === "symlog" ? along(axis, value) : axis.scale === "log" ? Math.max(value, axis.low) : value);

  function axisOptions(name, axis) {
    const ticks = axis.ticks.map(([at]) => number(placed(axis, at))), labels = axis.ticks.map(([, label]) => `{${signed(label)}}`);
    return [
      `${name}label={${escaped(plain(axis.label, 36))}}, ${name}min=${number(placed(axis, axis.low))}, ${name}max=${number(placed(axis, axis.high))},`,
      `${axis.scale === "log" ? `${name}mode=log, ` : ""}${name}tick={${ticks}}, ${name}ticklabels={${labels}},`,
    ];
  }

  function chart(figure) {
    const [width, height] = PLOTS[figure.kind], longest = Math.max(0, ...figure.series.map(({ name }) => layout.widthOf(name)));
    const at = (x, y) => [placed(figure.x, x), placed(figure.y, y)];
    const options = [
      tex`width=${width}pt, height=${height}pt, scale only axis, axis lines*=left, ymajorgrids, grid style={black!12}, scaled ticks=false, font=\small,`,
      ...axisOptions("x", figure.x), ...axisOptions("y", figure.y),
      `legend columns=${Math.max(1, Math.min(4, Math.floor(width / (longest + 35))))}, legend cell align=left,`,
      tex`legend style={at={(0.5,0)}, yshift=-30pt, anchor=north, draw=none, font=\footnotesize, /tikz/every even column/.append style={column sep=8pt}},`,
    ];
    return {
      packages: ["pgfplots"],
      float: "figure",
      lines: [
        ...HUES.slice(0, figure.series.length).map((hue, index) => tex`\definecolor{${colour(index)}}{HTML}{${hue.toUpperCase()}}`),
        tex`\begin{tikzpicture}`, tex`\begin{axis}[`, ...options.map((option) => `  ${option}`), "]",
        ...{ curves, scatter }[figure.kind](figure, at), tex`\end{axis}`, tex`\end{tikzpicture}`,
      ],
    };
  }

  const entry = (name) => tex`\addlegendentry{${escaped(plain(name, 70))}}`;

  function curves({ series }, at) {
    return series.flatMap(({ name, points }, index) => {
      const bounded = points.filter((point) => point[2] !== null && point[3] !== null);
      const band = [...bounded.map(([x, , , high]) => at(x, high)), ...bounded.map(([x, , low]) => at(x, low)).reverse()];
      const style = `${colour(index)}, thick${index < HUES.length ? "" : ", dashed"}${points.length <= 25 ? ", mark=*, mark size=1pt" : ""}`;
      return [
        ...(band.length ? [tex`\addplot[draw=none, fill=${colour(index)}, fill opacity=0.18, forget plot] ${coordinates(band)}`] : []),
        tex`\addplot[${style}] ${coordinates(points.map(([x, y]) => at(x, y)))}`, entry(name),
      ];
    });
  }

  function scatter(figure, at) {
    const place = (x, y) => `(axis cs:${at(x, y).map(number)})`, shift = (dx, dy) => `++(${dx.toFixed(1)}pt,${(-dy).toFixed(1)}pt)`;
    const groups = figure.series.flatMap(({ name, points }, index) => (points.length ? [
      ...points.flatMap(([x, y, low, high, left, right]) => [low !== null && [place(x, low), place(x, high)], left !== null && [place(left, y), place(right, y)]])
        .filter(Boolean).map((ends) => tex`\draw[${colour(index)}, opacity=0.5] ${ends.join(" -- ")};`),
      tex`\addplot[${colour(index)}, only marks, mark=${index ? "square*" : "*"}] ${coordinates(points.map(([x, y]) => at(x, y)))}`, entry(name),
    ] : []));
    const names = layout.labels(figure).flatMap(({ point: [x, y], dx, dy, leader, text }) => [
      ...(leader ? [tex`\draw[black!60, very thin] ${place(x, y)} -- ${shift(...leader)};`] : []),
      tex`\path ${place(x, y)} ${shift(dx, dy)} node[font=\scriptsize] {${escaped(text)}};`,
    ]);
    const joins = figure.line.length > 1 ? [tex`\draw[${colour(0)}, dashed] ${figure.line.map(([x, y]) => place(x, y)).join(" -- ")};`] : [];
    return [...joins, ...groups, ...names];
  }

  // An interval that the page only draws is written out, with the decimals of its value.
  function written(cell, { axis, numeric }, row) {
    const decimals = cell.text.match(/^[-+]?[\d,]+\.?(\d*)$/)?.[1].length, ends = () => [cell.low, cell.high].map((end) => end.toFixed(decimals));
    const drawnOnly = axis && "low" in cell && decimals !== undefined && !row.some(({ text }) => ends().every((end) => text.replaceAll(",", "").includes(end)));
    const text = shown(drawnOnly ? { ...cell, text: `${cell.text} [${ends().join(", ")}]` } : cell);
    return ("shade" in cell ? tex`\cellcolor[HTML]{${tint(cell.shade).toUpperCase()}}` : "") + (numeric ? signed(text) : escaped(text));
  }

  function table(figure) {
    const { kind, columns, rows } = figure, isMap = kind === "map";
    const wraps = (at) => !isMap && rows.some((row) => row[at].text.length > LONG);
    const aligned = columns.map(({ numeric }, at) => (isMap && at ? "c" : numeric ? "r" : wraps(at) ? tex`>{\raggedright\arraybackslash}p{0.35\linewidth}` : "l")).join("");
    const upright = isMap && columns.map(({ name }) => name).join("  ").length > LONG;
    const heads = columns.map(({ name }) => (upright ? tex`\rotatebox{90}{${escaped(name)}}` : escaped(name)));
    const head = [tex`\toprule`, tex`${heads.join(" & ")} \\`, tex`\midrule`];
    const body = rows.map((row) => tex`${row.map((cell, at) => written(cell, columns[at], row)).join(" & ")} \\`);
    const packages = ["booktabs", ...(aligned.includes("p{") ? ["array"] : []), ...(rows.flat().some((cell) => "shade" in cell) ? ["xcolor", "colortbl"] : [])];
    if (rows.length > LONG && !isMap) {
      const start = [tex`\begingroup\footnotesize\setlength{\tabcolsep}{3pt}`, tex`\begin{longtable}{${aligned}}`, tex`${caption(figure)} \\`];
      const lines = [...start, ...head, tex`\endfirsthead`, ...head, tex`\endhead`, ...body, tex`\bottomrule`, tex`\end{longtable}`, tex`\endgroup`];
      return { packages: [...packages, "longtable"], lines };
    }
    const { shades, ends } = layout.key(figure), swatches = shades.map((shade) => tex`\textcolor[HTML]{${tint(shade).toUpperCase()}}{\rule{1em}{1.5ex}}`);
    const lines = [
      tex`\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%`,
      tex`\begin{tabular}{${aligned}}`, ...head, ...body, tex`\bottomrule`, tex`\end{tabular}}`,
      ...(isMap && shades.length ? [tex`\par\smallskip{\footnotesize ${signed(ends[0])} ${swatches.join("")} ${signed(ends[1])}}`] : []),
    ];
    return { packages: [...packages, "graphicx"], float: "table", lines };
  }

  const caption = ({ title, note }) => tex`\caption{${escaped(`${title.replace(/(?<![.?!])$/, ".")} ${note}`.trim())}}`;

  return (figure) => {
    const { packages, float, lines } = { curves: chart, scatter: chart, table, map: table }[figure.kind](figure);
    const captioned = float === "table" ? [caption(figure), tex`\smallskip`, ...lines] : [...lines, caption(figure)];
    const body = float ? [tex`\begin{${float}}[htbp]`, tex`\centering`, ...captioned, tex`\end{${float}}`] : lines;
    const needs = tex`\usepackage{${packages}}` + (float === "figure" ? tex` \pgfplotsset{compat=1.16}` : "");
    const letters = body.some((line) => line.includes("\\sparringchar{")) ? OTHER_LETTERS : [];
    return `${[`% From Sparring's report: ${plain(figure.source)}`, `% Needs: ${needs}`, ...letters, ...body].join("\n")}\n`;
  };
})();
