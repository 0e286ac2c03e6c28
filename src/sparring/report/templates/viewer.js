
// The episode viewer. Its controls write to the address, and `draw` shows what the address holds.
class Viewer {
  static STRIP_TURNS = 40;

  constructor(section) {
    Object.assign(this, dataOf(section));
    this.form = section.querySelector("form");
    this.list = section.querySelector("#episodes");
    this.detail = section.querySelector("#episode");
    this.filters = new EpisodeFilters(this, section.querySelector(".filters"));
    this.sideBySide = new SideBySide(this);
    this.narrowing = ["search", ...Object.keys(this.filters.valuesOf)];
    this.hasPolicies = new Set(this.episodes.flatMap((episode) => episode.players.map((player) => player.policy))).size > 1;
    this.varying = ["split", "game", "update"].filter((name) => new Set(this.episodes.map((episode) => episode[name])).size > 1);
    this.usual = Math.max(0, this.estimators.findIndex((estimator) => estimator.scale));
    this.drawn = {};
    for (const episode of this.episodes) {
      for (const turn of episode.turns) TurnCard.layOut(turn);
      for (const field of episode.fields) field[1] = LogText.indented(field[1]);
      episode.expected = LogText.indented(episode.expected);
    }
    this.addSwitches();
    this.listen();
    address.watch(() => this.draw());
  }

  listen() {
    this.form.addEventListener("input", ({ target }) => {
      if (target.type === "checkbox") this.change("ignore", this.switches.filter((box) => !box.checked).map((box) => box.name).join() || "none");
      else if (target.name) this.change(target.name, target.value);
    });
    this.form.addEventListener("submit", (event) => event.preventDefault());
    this.form.querySelector("#unfilter").onclick = () => this.go(Object.fromEntries(this.narrowing.map((name) => [name, ""])));
    this.list.addEventListener("keydown", (event) => this.onKey(event));
    // On a phone the controls and the list would fill the screen that a link to an episode leads to.
    const arrive = () => address.get("section") === "episodes" && address.get("episode") && this.reveal();
    for (const event of ["DOMContentLoaded", "hashchange"]) addEventListener(event, arrive);
  }

  addSwitches() {
    const kinds = [...new Set(this.episodes.flatMap((episode) => Object.keys(episode.points)))].sort();
    this.switches = kinds.map((name) => make("input", { type: "checkbox", name }));
    const labels = this.switches.map((box) => make("label", { title: this.muted.includes(box.name) ? "It looks like normal play here." : "" }, box, box.name));
    Object.assign(this.form.querySelector(".kinds"), { hidden: !kinds.length }).append(...labels);
  }

  // Without `section`, or Back would scroll to its heading again.
  go(changes, options) {
    address.set({ ...changes, section: "" }, options);
  }

  // A new estimator keeps the episode open, so that the reader sees its credit move. All else opens the first.
  change(name, value) {
    const open = name === "estimator" ? { episode: this.current?.key ?? address.get("episode") } : { episode: "", beside: "" };
    const typing = name === "search" && Boolean(value && address.get("search"));
    this.go({ ...open, [name]: value, ...(name === "field" && { value: "" }) }, { replace: typing });
  }

  player(episode) {
    return this.filters.player(episode) ?? episode.players[episode.lead];
  }

  draw() {
    const { search, order } = this.form.elements, named = this.estimators.findIndex(({ name }) => name === address.get("estimator"));
    this.estimator = named < 0 ? this.usual : named;
    this.ignored = address.get("ignore") ? address.get("ignore").split(",") : this.muted;
    for (const box of this.switches) box.checked = !this.ignored.includes(box.name);
    if (search.value !== address.get("search")) search.value = address.get("search");
    order.selectedIndex = Math.max(0, [...order.options].findIndex(({ value }) => value === address.get("order")));
    const narrowed = [...this.narrowing, "ignore"].map((name) => address.get(name));
    if (this.isNew("list", narrowed, order.value, order.value === "advantage" && this.estimator)) this.drawList();
    if (this.isNew("episode", narrowed, address.get("episode") || this.shown[0]?.key, address.get("beside"))) this.drawEpisode();
    for (const [episode, option] of this.options) option.ariaSelected = String(episode === this.current);
    this.list.setAttribute("aria-activedescendant", this.options.get(this.current)?.id ?? "");
    if (this.estimators.length) this.paint();
    this.showInList(); // last, as it lays the page out, after which new colours would fade in
  }

  // A part is drawn again only if what it shows has changed, so that its folds stay open.
  isNew(part, ...inputs) {
    const before = this.drawn[part];
    return before !== (this.drawn[part] = JSON.stringify(inputs));
  }

  quality(episode) {
    const points = Object.entries(episode.points).filter(([kind]) => !this.ignored.includes(kind));
    return Math.max(0, Math.min(100, points.reduce((sum, [, more]) => sum + more, 50)));
  }

  drawList() {
    const largest = (episode, estimator) => Math.max(0, ...(episode.advantages[estimator] ?? []).map(Math.abs));
    const lowest = (episode) => this.player(episode).return ?? Number.MAX_VALUE;
    const rank = {
      failures: lowest,
      worth: (episode) => this.quality(episode),
      advantage: (episode) => -largest(episode, this.estimator),
      lowest,
      highest: (episode) => -(this.player(episode).return ?? -Number.MAX_VALUE),
      longest: (episode) => -episode.length,
    }[this.form.elements.order.value];
    // Ties do not go by the chosen estimator, so that choosing another leaves the order alone.
    const tie = (episode) => (this.evaluation ? this.quality(episode) : -largest(episode, this.usual));
    this.filters.read();
    this.search = new EpisodeSearch(address.get("search"));
    this.shown = this.episodes.filter((episode) => this.filters.fits(episode) && this.search.holds(episode));
    this.shown.sort((a, b) => rank(a) - rank(b) || tie(a) - tie(b) || EpisodeFilters.inOrder(a.key, b.key));
    this.options = new Map(this.shown.map((episode, place) => [episode, this.option(episode, place)]));
    this.list.replaceChildren(...this.options.values());
    this.search.mark(this.list);
    this.list.scrollTop = 0;
    this.form.querySelector("#count").textContent = `${this.shown.length} of ${this.episodes.length}`;
    this.form.querySelector("#unfilter").hidden = !this.narrowing.some((name) => address.get(name));
  }

  signalTags(signals) {
    const counts = new Map();
    for (const [name] of signals) if (!this.ignored.includes(this.kinds[name])) counts.set(name, (counts.get(name) ?? 0) + 1);
    const className = (name) => (this.kinds[name] === "satisfaction" ? "tag" : "tag warn");
    return [...counts].map(([name, count]) => make("span", { className: className(name) }, count > 1 ? `${name} ×${count}` : name));
  }

  option(episode, place) {
    const who = (player) => (episode.players.length === 1 && this.hasPolicies && player.policy) || player.agent;
    const returns = episode.failed ? [] : episode.players.map((player) => make("span", {}, make("bdi", {}, who(player)), `: ${written(player.return)}`));
    const about = [episode.task && ["task ", make("bdi", {}, episode.task)], this.varying.includes("update") && [`update ${episode.update}`]].filter(Boolean);
    const cells = episode.turns.slice(-Viewer.STRIP_TURNS).map(() => make("i", { className: "shade" }));
    return make(
      "div",
      { id: `episode-${place}`, role: "option", onclick: () => (this.open(episode), this.reveal()) },
      make("div", { className: "line" }, make("b", {}, "Episode ", make("bdi", {}, episode.episode)), EpisodeView.outcomeTag(this.player(episode).outcome)),
      make("div", { className: "about note" }, about.map((parts) => make("span", {}, parts)), make("div", { className: "returns", title: "Returns" }, returns)),
      this.estimators.length > 0 && make("div", { className: "strip" }, cells),
      make("div", { className: "tags" }, this.signalTags(episode.signals)),
    );
  }

  open(episode, options) {
    this.go({ episode: episode.key, beside: "" }, options);
  }

  // Scrolls the page, unless the episode's beginning is well in sight.
  reveal() {
    const { top } = this.detail.getBoundingClientRect();
    if (top < 0 || top > 0.6 * innerHeight) this.detail.scrollIntoView();
  }

  // Scrolls only the list, where `scrollIntoView` would move the page too.
  showInList() {
    const { list } = this, option = this.options.get(this.current);
    if (option) list.scrollTop = Math.min(option.offsetTop, Math.max(list.scrollTop, option.offsetTop + option.offsetHeight - list.clientHeight));
  }

  onKey(event) {
    const place = this.shown.indexOf(this.current);
    const target = { ArrowDown: place + 1, ArrowUp: place - 1, Home: 0, End: this.shown.length - 1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    if (this.shown[target]) this.open(this.shown[target], { replace: event.repeat });
    if (this.detail.getBoundingClientRect().top < 0) this.reveal();
  }

  drawEpisode() {
    const [key, besideKey] = [address.get("episode"), address.get("beside")], focus = this.detail.querySelector(":focus")?.id;
    const find = (wanted) => this.episodes.find((episode) => episode.key === wanted);
    this.current = key ? find(key) : this.shown[0];
    const beside = this.current && find(besideKey) !== this.current ? find(besideKey) : undefined;
    const absent = [key, besideKey].filter((wanted) => wanted && !find(wanted));
    const notes = absent.map((wanted) =>
      make("p", { className: "alarm" }, `The link names an episode that is not on this page: ${wanted.slice(0, 100)}. A page shows a sample, and of a run only some updates.`),
    );
    if (!this.current && !key) notes.push(make("p", { className: "note gap" }, "No episode fits these filters."));
    this.views = [this.current, beside].filter(Boolean).map((episode) => new EpisodeView(episode, this, { paired: Boolean(beside) }));
    const parts = beside ? this.sideBySide.parts(this.views) : (this.views[0]?.parts() ?? []);
    this.detail.replaceChildren(...[...notes, this.current && this.sideBySide.chooser(this.current, beside), ...parts].filter(Boolean));
    this.search.mark(this.detail);
    if (focus) document.getElementById(focus)?.focus({ preventScroll: true });
  }

  paint() {
    const { meaning, scale } = this.estimators[this.estimator];
    this.form.querySelectorAll("[name=estimator]")[this.estimator].checked = true;
    this.form.querySelector("#meaning").textContent = meaning + (scale ? "" : " Here every advantage is 0.");
    this.form.querySelector(".key").hidden = !scale;
    this.form.querySelector("#least").textContent = `advantage ${signed(-scale)}`;
    this.form.querySelector("#most").textContent = signed(scale);
    for (const [episode, option] of this.options) {
      const values = episode.advantages[this.estimator].slice(-Viewer.STRIP_TURNS);
      option.querySelectorAll(".shade").forEach((cell, place) => shade(cell, values[place], scale));
    }
    for (const view of this.views) view.paint(this.estimator);
  }
}

for (const section of document.querySelectorAll("#viewer")) new Viewer(section);
