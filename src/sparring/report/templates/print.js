
// Paper has no folds and no scrollbars. So folds open for printing, and a table that is too wide is made smaller.
function preparePrinting() {
  const ROOM = 660; // pixels inside a card, on A4 with the margins of print.css
  let opened = [];

  function fitTables() {
    for (const table of document.querySelectorAll(".scroll > table")) {
      table.style.removeProperty("--fit");
      table.style.width = "min-content";
      const narrowest = table.offsetWidth;
      table.style.width = "";
      table.style.setProperty("--fit", Math.min(1, ROOM / narrowest));
    }
  }

  addEventListener("beforeprint", () => {
    opened = [...document.querySelectorAll("details:not([open], #viewer *), #episode .fold:not([open])")];
    for (const fold of opened) fold.open = true;
    fitTables();
  });
  addEventListener("afterprint", () => opened.forEach((fold) => (fold.open = false)));
  // Again once the styles for print apply, as a phone's are narrower. Not every browser tells of that.
  matchMedia("print").addEventListener("change", (event) => event.matches && fitTables());
}

preparePrinting();
