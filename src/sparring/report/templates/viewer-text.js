
// How the viewer writes numbers and texts. What comes from a log stands in a pre or a bdi, which is where search looks.

function written(value) {
  if (value === null) return "–";
  const size = Math.abs(value);
  if (size && (size < 0.001 || size >= 1e7)) return value.toExponential(1).replace("-", "−");
  return String(size < 100 ? Number(value.toPrecision(3)) : Math.round(value)).replace("-", "−");
}

function signed(value) {
  if (value === null) return written(value);
  if (Math.abs(value) < 1e-9) return "0";
  const size = Math.abs(value);
  return (value > 0 ? "+" : "−") + (size >= 0.01 && size < 10 ? size.toFixed(2) : written(size));
}

function shade(element, value, scale) {
  element.style.setProperty("--shade", Math.max(-1, Math.min(1, value / scale || 0)));
  element.classList.toggle("below", value < 0);
  return element;
}

class LogText {
  static LONG = { characters: 1500, lines: 24 };
  static JSON_LINE = 44;
  static JSON_DEPTH = 12;

  // A long text shows its beginning, as a box that scrolls would trap the wheel or the finger.
  static block(text, className = "") {
    if (!text) return null;
    const pre = make("pre", { className }, text.replace(/^\n+/, "")), lines = text.split("\n").length;
    if (text.length <= this.LONG.characters && lines <= this.LONG.lines) return pre;
    const size = lines > this.LONG.lines ? `${lines.toLocaleString("en")} lines` : `${text.length.toLocaleString("en")} characters`;
    return make("div", { className: "long" }, pre, make("details", {}, make("summary", {}, `All ${size}`)));
  }

  static fold(title, ...content) {
    return content.some(Boolean) && make("details", { className: "fold" }, make("summary", {}, title), ...content);
  }

  // JSON is laid out piece by piece, since parsing and writing it again would round long numbers and reorder keys.
  static indented(text) {
    if (!/^\s*[[{]/.test(text)) return text;
    try {
      JSON.parse(text);
    } catch {
      return text;
    }
    const open = [{ items: [""] }];
    for (const piece of text.match(/"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{},:]|[^\s[\]{},:"]+/g)) {
      if ("[{".includes(piece)) open.push({ bracket: piece, items: [""] });
      else if (piece === ",") open.at(-1).items.push("");
      else {
        const more = "]}".includes(piece) ? this.bracketed(open.pop(), piece) : piece === ":" ? ": " : piece;
        open.at(-1).items.push(open.at(-1).items.pop() + (piece[0] === '"' ? JSON.stringify(JSON.parse(piece)) : more));
      }
      if (open.length > this.JSON_DEPTH) return text;
    }
    return open[0].items[0];
  }

  static bracketed({ bracket, items }, closing) {
    const line = bracket + items.join(", ") + closing;
    const flat = line.length <= this.JSON_LINE || (bracket === "[" && items.every((item) => /^[-\d]/.test(item)));
    return flat ? line : `${bracket}\n  ${items.join(",\n").replaceAll("\n", "\n  ")}\n${closing}`;
  }
}
