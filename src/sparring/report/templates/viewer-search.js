
// Finds a text in an episode's data, and marks it in what was drawn from them.
class EpisodeSearch {
  static MOST_MARKS = 2000;
  static OURS = ["role", "note", "key", "slices", "outcome", "signals", "points", "advantages"];

  constructor(wanted) {
    const escaped = wanted.trim().replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
    this.pattern = escaped ? new RegExp(escaped, "giu") : null;
  }

  holds(part) {
    if (!this.pattern) return true;
    if (typeof part === "string") return part.search(this.pattern) >= 0;
    if (!part || typeof part !== "object") return false;
    return Object.entries(part).some(([name, inner]) => !EpisodeSearch.OURS.includes(name) && this.holds(inner));
  }

  mark(root) {
    let left = this.pattern ? EpisodeSearch.MOST_MARKS : 0;
    for (const element of left ? root.querySelectorAll("pre, bdi") : []) {
      const hits = [...element.textContent.matchAll(this.pattern)].slice(0, Math.max(left, 1));
      if (!hits.length) continue;
      left -= hits.length;
      this.wrap(element, hits.map((hit) => [hit.index, hit.index + hit[0].length]));
      this.unfold(element);
    }
  }

  // A hit may run over several tokens, each of which is a text node.
  wrap(element, hits) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), nodes = [];
    for (let start = 0; walker.nextNode(); start += walker.currentNode.length) nodes.push([walker.currentNode, start]);
    for (const [node, start] of nodes) {
      for (const [from, to] of hits.filter(([from, to]) => from < start + node.length && to > start).reverse()) {
        const range = new Range();
        range.setStart(node, Math.max(from - start, 0));
        range.setEnd(node, Math.min(to - start, node.length));
        range.surroundContents(make("mark"));
      }
    }
  }

  unfold(element) {
    for (let box = element.parentElement; box; box = box.parentElement) {
      const fold = box.matches(".long") ? box.lastChild : box;
      if (fold.matches("details")) fold.open = true;
    }
  }
}
