
// Puts buttons below a chart or table. It is read when one is pressed, so a file has the rows as they are then sorted.
function offerDownloads(element) {
  const formats = { SVG: ["svg", "image/svg+xml", figureAsSvg], CSV: ["csv", "text/csv", figureAsCsv], LaTeX: ["tex", "application/x-tex", figureAsLatex] };

  function save(suffix, type, write) {
    const figure = figures.of(element), href = URL.createObjectURL(new Blob([write(figure)], { type }));
    const words = [figure.source, figure.title].flatMap((text) => text.toLowerCase().match(/[\p{L}\p{N}]{1,20}/gu)?.slice(0, 8) ?? []);
    make("a", { href, download: `${[...words.join("-")].slice(0, 80).join("")}.${suffix}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000); // Safari reads it only after asking the user
  }

  const buttons = Object.entries(formats).map(([name, format]) => make("button", { type: "button", ariaLabel: `Download as ${name}`, onclick: () => save(...format) }, name));
  const group = make("div", { className: "downloads", role: "group", ariaLabel: figures.titleOf(element) }, buttons);
  element.matches("figure") ? element.append(group) : element.after(group);
}

// Once the other scripts have drawn their parts. A table in an episode is no figure, unless it has a title.
addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("figure.curves, figure.scatter, .card table:is([data-title], :has(> caption), :not(#viewer *))").forEach(offerDownloads);
});
