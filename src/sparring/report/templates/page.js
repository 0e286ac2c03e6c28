
// Text only ever enters the page as a text node, and the page's policy refuses any string as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function dataOf(element) {
  return JSON.parse(element.querySelector(":scope > script").textContent);
}

// The address's `section` names the heading to scroll to, once the other scripts have drawn their parts.
function linkSections() {
  const headings = new Map([...document.querySelectorAll("h2")].map((h) => [h.textContent.toLowerCase().replaceAll(" ", "-"), h]));
  for (const [section, heading] of headings) {
    const onclick = (event) => (event.preventDefault(), address.set({ section }), heading.scrollIntoView());
    document.querySelector("nav div").append(make("a", { href: `#section=${section}`, onclick }, heading.textContent));
  }
  const scroll = () => headings.get(address.get("section"))?.scrollIntoView();
  addEventListener("DOMContentLoaded", scroll);
  addEventListener("hashchange", scroll);
}

// The legend gives each line's value at the pointer, or where the arrow keys have led, or else at the end.
// A finger hides what it points at, so its reading stays when it lifts.
function makeReadable(figure) {
  const lines = dataOf(figure).readings, plot = figure.querySelector(".plot"), cursor = figure.querySelector(".cursor");
  const stops = [...new Map(lines.flat().map(([x, update]) => [x, update]))].sort((a, b) => a[0] - b[0]);
  const nearest = (points, x) => points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
  let place;

  function read(index, marked = true) {
    place = Math.max(0, Math.min(index, stops.length - 1));
    const [x, update] = stops[place];
    figure.classList.toggle("reading", marked);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${x}%`);
    figure.querySelector(".legend .note").textContent = `${figure.dataset.unit} ${update}`;
    figure.querySelectorAll(".legend b").forEach((value, line) => {
      const [, own, text] = nearest(lines[line], x);
      value.textContent = own === update ? text : `${text} at ${own}`;
    });
  }

  if (!stops.length) return;
  read(Infinity, false);
  for (const pointing of ["pointerdown", "pointermove"]) {
    plot.addEventListener(pointing, (event) => {
      const box = plot.firstElementChild.getBoundingClientRect();
      read(stops.indexOf(nearest(stops, (100 * (event.clientX - box.left)) / box.width)));
    });
  }
  plot.addEventListener("keydown", (event) => {
    const target = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: Infinity }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    read(target);
  });
  plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && read(Infinity, false));
  plot.addEventListener("blur", () => read(Infinity, false));
}

// Each label takes the first free place beside its point. One that finds none shows when its point is picked.
function placeLabels(figure) {
  const frame = figure.getBoundingClientRect(), labels = [...figure.querySelectorAll(".point text")];
  const taken = [...figure.querySelectorAll(".point rect, svg > text")].map((mark) => mark.getBoundingClientRect());
  const touch = (a, b) => a.left - 2 < b.right && b.left - 2 < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  const places = [4, -8, 16].flatMap((dy) => [[8, dy, "start"], [-8, dy, "end"]]);
  places.splice(2, 0, [0, -9, "middle"], [0, 17, "middle"]);

  function fits(label, [dx, dy, anchor]) {
    for (const [name, value] of Object.entries({ dx, dy, "text-anchor": anchor })) label.setAttribute(name, value);
    const box = label.getBoundingClientRect();
    return box.left > frame.left && box.right < frame.right && !taken.some((other) => touch(box, other)) && taken.push(box);
  }

  for (const label of labels) label.classList.toggle("crowded", !places.some((place) => fits(label, place)));
}

// The point nearest to the pointer, or where the arrow keys have led, is named below the chart with its figures.
function makePickable(figure) {
  const points = [...figure.querySelectorAll(".point")], plot = figure.querySelector(".plot");
  let place = -1;

  function pick(index) {
    place = Math.max(0, Math.min(index, points.length - 1));
    points.forEach((point, own) => point.classList.toggle("picked", own === place));
    figure.querySelector("output").textContent = points[place].dataset.reading;
  }

  for (const pointing of ["pointerdown", "pointermove"]) {
    plot.addEventListener(pointing, (event) => {
      const boxes = points.map((point) => point.querySelector("rect").getBoundingClientRect());
      const gaps = boxes.map((box) => Math.hypot(box.x + box.width / 2 - event.clientX, box.y + box.height / 2 - event.clientY));
      pick(gaps.indexOf(Math.min(...gaps)));
    });
  }
  plot.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) event.preventDefault(), pick(place + step);
  });
}

linkSections();
document.querySelectorAll(".scatter").forEach(makePickable);
document.querySelectorAll(".curves").forEach(makeReadable);
for (const figure of document.querySelectorAll(".scatter")) new ResizeObserver(() => placeLabels(figure)).observe(figure);
