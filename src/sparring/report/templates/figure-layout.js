
// What a figure's SVG and its LaTeX share: sizes in points, colours, and the places of labels.
const layout = (() => {
  const FONT = 9;
  const HUES = ["1f6fc4", "e07612", "009e73", "cc79a7", "56c4e9", "c4ae1b", "8a6fd6", "5b6573"]; // as in page.css
  const PLOTS = { curves: [290, 170], scatter: [290, 270] };

  // An estimate that errs on the wide side. A measure would depend on the device's fonts, and so would the file.
  function widthOf(text, size = FONT) {
    const em = (c) => (/[ijlt.,:;!|'()[\] -]/.test(c) ? 0.36 : /[mwMW%@…]/.test(c) ? 1 : /[A-Z±+=<>#&^~]/.test(c) ? 0.78 : c < "\u2e80" ? 0.63 : 1.1);
    return size * [...text].reduce((sum, c) => sum + em(c), 0);
  }

  // On one line, without its middle if it is long, and without what neither XML nor TeX can hold.
  function plain(text, most = Infinity) {
    const all = [...text.replace(/\s+/g, " ").replace(/[\p{Cc}\p{Cs}\ufffe\uffff]/gu, "\ufffd")];
    return all.length > most ? `${all.slice(0, most / 2).join("")}…${all.slice(-most / 2).join("")}` : all.join("");
  }

  // From 0 to 1 along an axis. What is out of range lies on the edge.
  function along(axis, value) {
    const warp = { linear: (x) => x, log: Math.log10, symlog: (x) => Math.asinh((2 * x) / axis.small) }[axis.scale];
    return Math.max(0, Math.min(1, (warp(value) - warp(axis.low)) / (warp(axis.high) - warp(axis.low))));
  }

  // From orange at -1, over pale grey, to blue at 1.
  function tint(shade) {
    const hue = HUES[shade < 0 ? 1 : 0], part = 0.62 * Math.abs(shade);
    return [0, 2, 4].map((at) => Math.round(243 + part * (parseInt(hue.substr(at, 2), 16) - 243)).toString(16).padStart(2, "0")).join("");
  }

  // A map's legend: its shades in order, and the values that the two outermost stand for.
  function key({ rows }) {
    const cells = rows.flat().filter((cell) => "shade" in cell && "value" in cell).sort((a, b) => a.shade - b.shade || a.value - b.value);
    const ends = [cells[0], cells.at(-1)].map((cell) => cell?.text.split(" ")[0]);
    return { shades: [...new Set(cells.map((cell) => cell.shade))], ends };
  }

  // Each point of a scatter is named, at the nearest free place. `dx` and `dy` lead from it to the middle of its label.
  // The places lie as on a clock that starts on the right. Those that are clear of the point's own bars come first.
  function labels(figure) {
    const [width, height] = PLOTS.scatter;
    const points = figure.series.flatMap((series) => series.points).map((point) => ({
      point, text: plain(point[6], 40), x: width * along(figure.x, point[0]), y: height * (1 - along(figure.y, point[1])),
    }));
    const taken = points.map(({ x, y }) => ({ x, y, w: 3, h: 3 }));
    const inside = (box) => box.x > box.w && box.x < width - box.w && box.y > box.h && box.y < height - box.h;
    const free = (box) => inside(box) && taken.every((other) => Math.abs(box.x - other.x) >= box.w + other.w || Math.abs(box.y - other.y) >= box.h + other.h);
    return points.map((own) => {
      const w = widthOf(own.text, FONT - 2) / 2 + 1, h = 4;
      const places = Array.from({ length: 40 }, (_, ring) => [11, 7, 1, 5, 10, 8, 2, 4, 0, 6, 9, 3].map((hour) => {
        const reach = 4 + 5 * ring, [cos, sin] = [Math.cos, Math.sin].map((f) => +f((hour * Math.PI) / 6).toFixed(3));
        const tip = [reach * cos, reach * sin];
        return { tip, far: ring > 0, w, h, x: own.x + tip[0] + w * Math.sign(cos), y: own.y + tip[1] + h * Math.sign(sin) };
      })).flat();
      const place = places.find(free) ?? places[0];
      taken.push(place);
      return { ...own, dx: place.x - own.x, dy: place.y - own.y, leader: place.far && place.tip };
    });
  }

  // On paper a table has its asides in brackets.
  const shown = (cell) => (cell.aside ? `${cell.text} (${cell.aside})` : cell.text);

  return { FONT, HUES, PLOTS, widthOf, plain, along, tint, key, labels, shown };
})();
