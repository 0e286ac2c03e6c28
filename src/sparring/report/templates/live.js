
// A page that `report --watch` keeps current reloads itself, as it may not ask whether its file has changed.
// The address holds the view. What it does not hold, the places scrolled to and the open folds, waits in the history.
function restorePlace() {
  const place = history.state?.place;
  if (!place) return;
  history.replaceState(null, "");
  document.querySelectorAll("details").forEach((fold, index) => (fold.open = place.folds[index] ?? fold.open));
  document.querySelectorAll(".scroll, [tabindex]").forEach((box, index) => box.scrollTo(...(place.boxes[index] ?? [0, 0])));
  document.querySelectorAll(place.focusable)[place.focus]?.focus({ preventScroll: true });
  scrollTo(...place.page);
  history.scrollRestoration = "auto";
}

function reloadInPlace() {
  const all = (selector) => [...document.querySelectorAll(selector)], focusable = "a, button, input, select, summary, [tabindex]";
  const place = {
    page: [scrollX, scrollY],
    folds: all("details").map((fold) => fold.open),
    boxes: all(".scroll, [tabindex]").map((box) => [box.scrollLeft, box.scrollTop]),
    focusable,
    focus: all(focusable).indexOf(document.activeElement),
  };
  history.scrollRestoration = "manual";
  history.replaceState({ place }, "");
  location.reload();
}

function keepCurrent(notice) {
  const SECONDS = 10, pause = notice.querySelector("input");
  let quiet = 0;
  const inUse = () => document.hidden || !getSelection().isCollapsed || document.activeElement.matches("textarea, input:not([type=radio], [type=checkbox])");
  for (const use of ["keydown", "pointerdown", "wheel", "touchmove"]) addEventListener(use, () => (quiet = 0), { capture: true, passive: true });
  const ticking = setInterval(() => {
    if (++quiet < SECONDS || pause.checked || inUse()) return;
    clearInterval(ticking);
    reloadInPlace();
  }, 1000);
}

addEventListener("load", () => {
  restorePlace();
  const notice = document.querySelector(".live");
  if (notice && Date.now() / 1000 < notice.dataset.until) keepCurrent(notice);
  else notice?.replaceChildren("This page is no longer kept current.");
});
