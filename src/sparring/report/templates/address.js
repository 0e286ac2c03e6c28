"use strict";

// The view lives in the address, as #name=value&..., so that a link, Back, Forward and a reload all show the same.
// A control only writes there, and each part of the page draws itself from what it reads there.
const address = {
  watchers: [],

  get(name) {
    return new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
  },

  // An empty value removes its name. With `replace`, as while typing, Back skips this view.
  set(changes, { replace = false } = {}) {
    const view = new URLSearchParams(location.hash.slice(1)), before = String(view);
    for (const [name, value] of Object.entries(changes)) value === "" ? view.delete(name) : view.set(name, value);
    if (String(view) === before) return;
    history[replace ? "replaceState" : "pushState"](null, "", `#${view}`);
    this.changed();
  },

  // Calls `draw` now, and whenever the view changes.
  watch(draw) {
    this.watchers.push(draw);
    draw();
  },

  changed() {
    for (const draw of this.watchers) draw();
  },
};

addEventListener("hashchange", () => address.changed());
