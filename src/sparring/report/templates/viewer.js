
const STRIP_TURNS = 40;
const PLAYER_COLOURS = 6;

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

function tag(text, warning) {
  return make("span", { className: warning ? "tag warn" : "tag" }, text);
}

class Viewer {
  constructor(section) {
    Object.assign(this, dataOf(section));
    this.form = section.querySelector("form");
    this.list = section.querySelector("#episodes");
    this.detail = section.querySelector("#episode");
    this.episodes.forEach((episode, index) => (episode.option = this.option(episode, index)));
    this.addFilters();
    this.addSwitches();
    this.radios = [...this.form.querySelectorAll("[name=estimator]")];
    const first = this.radios[Math.max(0, this.estimators.findIndex((estimator) => estimator.scale))];
    if (first) first.checked = true;
    // A new estimator leaves the order alone, so that the reader sees the credit move in the same episodes.
    this.form.addEventListener("input", (event) => (event.target.name === "estimator" ? this.paint() : this.arrange()));
    this.form.addEventListener("submit", (event) => event.preventDefault());
    this.list.addEventListener("keydown", (event) => this.onKey(event));
    this.arrange();
  }

  get estimator() {
    return this.radios.findIndex((radio) => radio.checked);
  }

  advantages(episode) {
    return episode.advantages[this.estimator] ?? episode.turns.map(() => null);
  }

  addFilters() {
    this.filters = {
      signal: (episode) => episode.signals.map(([name]) => name),
      agent: (episode) => episode.players.map((player) => player.agent),
      policy: (episode) => episode.players.map((player) => player.policy),
      ...Object.fromEntries(["game", "update", "group"].map((name) => [name, (episode) => [episode[name]]])),
    };
    for (const [name, valuesOf] of Object.entries(this.filters)) {
      const values = [...new Set(this.episodes.flatMap(valuesOf))].filter(Boolean);
      values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
      const options = values.map((value) => make("option", { value }, value));
      const hidden = values.length < (name === "signal" ? 1 : 2) || (name === "group" && values.length === this.episodes.length);
      const select = make("select", { name, hidden, ariaLabel: name }, make("option", { value: "" }, `Any ${name}`), options);
      this.form.querySelector(".filters").append(select);
    }
  }

  addSwitches() {
    const kinds = new Set(this.episodes.flatMap((episode) => Object.keys(episode.points)));
    const switches = this.form.querySelector(".kinds");
    switches.hidden = !kinds.size;
    for (const name of [...kinds].sort()) {
      const checked = !this.muted.includes(name), title = checked ? "" : "It looks like normal play here.";
      switches.append(make("label", { title }, make("input", { type: "checkbox", name, checked }), name));
    }
  }

  counts(kind) {
    return this.form.elements[kind].checked;
  }

  quality(episode) {
    const points = Object.entries(episode.points).filter(([kind]) => this.counts(kind));
    return Math.max(0, Math.min(100, points.reduce((sum, [, more]) => sum + more, 50)));
  }

  // Of the players that the filters name, the first.
  player(episode) {
    const fits = (player) => ["agent", "policy"].every((name) => ["", player[name]].includes(this.form.elements[name].value));
    return episode.players.find(fits);
  }

  matches(episode) {
    const wanted = this.form.elements.search.value.trim().toLowerCase();
    const holds = (text) => typeof text === "string" && text.toLowerCase().includes(wanted);
    const chosen = ([name, valuesOf]) => ["", ...valuesOf(episode)].includes(this.form.elements[name].value);
    const found = !wanted || [episode, ...episode.turns].some((part) => Object.values(part).some(holds));
    return found && Object.entries(this.filters).every(chosen) && this.player(episode);
  }

  arrange() {
    const largest = (episode) => Math.max(...this.advantages(episode).map(Math.abs));
    const rank = {
      worth: (episode) => this.quality(episode),
      advantage: () => 0,
      lowest: (episode) => this.player(episode).return ?? Number.MAX_VALUE,
      highest: (episode) => -(this.player(episode).return ?? -Number.MAX_VALUE),
      longest: (episode) => -episode.length,
    }[this.form.elements.order.value];
    this.shown = this.episodes.filter((episode) => this.matches(episode));
    this.shown.sort((a, b) => rank(a) - rank(b) || largest(b) - largest(a));
    for (const episode of this.shown) episode.option.lastChild.replaceChildren(...this.tags(episode.signals));
    this.list.replaceChildren(...this.shown.map((episode) => episode.option));
    this.list.scrollTop = 0;
    this.form.querySelector("#count").textContent = `${this.shown.length} of ${this.episodes.length}`;
    this.open(this.shown[0]);
    this.paint();
  }

  tags(signals) {
    const counts = new Map();
    for (const [name] of signals) if (this.counts(this.kinds[name])) counts.set(name, (counts.get(name) ?? 0) + 1);
    return [...counts].map(([name, count]) => tag(count > 1 ? `${name} ×${count}` : name, this.kinds[name] !== "satisfaction"));
  }

  option(episode, index) {
    const returns = episode.failed ? [] : episode.players.map((player) => make("span", {}, make("bdi", {}, player.agent), `: ${written(player.return)}`));
    const update = this.episodes.some((other) => other.update !== episode.update) && `update ${episode.update}`;
    const cells = episode.turns.slice(-STRIP_TURNS).map(() => make("i", { className: "shade" }));
    return make(
      "div",
      { id: `episode-${index}`, role: "option", ariaSelected: "false", onclick: () => this.open(episode) },
      make("div", { className: "line" }, make("b", {}, `Episode ${episode.episode}`), update && make("small", { className: "note" }, update)),
      make("div", { className: "returns note", title: "Returns" }, returns),
      make("div", { className: "strip" }, cells),
      make("div", { className: "tags" }),
    );
  }

  onKey(event) {
    const place = this.shown.indexOf(this.current);
    const target = { ArrowDown: place + 1, ArrowUp: place - 1, Home: 0, End: this.shown.length - 1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    if (!this.shown[target]) return;
    this.open(this.shown[target]);
    this.current.option.scrollIntoView({ block: "nearest" });
  }

  open(episode) {
    if (this.current) this.current.option.ariaSelected = "false";
    this.current = episode;
    this.list.setAttribute("aria-activedescendant", episode?.option.id ?? "");
    if (!episode) return this.detail.replaceChildren(make("p", { className: "note gap" }, "No episode fits these filters."));
    episode.option.ariaSelected = "true";
    const turns = episode.turns.map((_, place) => this.turn(episode, place)), missing = episode.length - turns.length;
    const parts = [...this.heading(episode), this.comparison(episode, turns), ...turns];
    this.detail.replaceChildren(...parts);
    if (missing) turns[turns.length / 2].before(make("p", { className: "note gap" }, `${missing.toLocaleString("en")} turns are left out.`));
    this.detail.scrollTop = 0;
    this.paintTurns();
  }

  heading(episode) {
    const about = ["game", "task", "group", "update"].filter((name) => episode[name]).map((name) => `${name} ${episode[name]}`);
    const players = episode.players.map((player, place) => {
      const peers = player.peers > 1 && `, against a mean of ${written(player.mean)} in its group of ${player.peers}`;
      const outcome = episode.failed ? [] : [" got ", make("b", {}, written(player.return)), make("span", { className: "note" }, peers)];
      return make("p", {}, this.who(episode, place), outcome);
    });
    return [
      make("h3", {}, `Episode ${episode.episode} `, make("span", { className: "note" }, about.join(" · "))),
      make("div", { className: "players" }, players),
      ...(episode.failed ? [make("p", { className: "alarm" }, "This episode failed. It is missing data, so it gets no credit.")] : []),
    ];
  }

  who(episode, place) {
    const { agent, policy } = episode.players[place];
    const name = policy && !this.form.elements.policy.hidden && policy !== agent ? `${agent} (${policy})` : agent;
    return make("bdi", { className: `who player-${place % PLAYER_COLOURS}` }, name);
  }

  number(episode, place) {
    return place + 1 + (place < episode.turns.length / 2 ? 0 : episode.length - episode.turns.length);
  }

  // Every estimator against every turn. A cell leads to its turn under its estimator.
  comparison(episode, turns) {
    const head = episode.turns.map((turn, place) =>
      make("th", { scope: "col" }, make("span", { className: `who player-${turn.player % PLAYER_COLOURS}` }, this.number(episode, place))),
    );
    const rows = this.estimators.map(({ name, scale }, index) => {
      const cells = episode.advantages[index].map((value, place) => {
        const onclick = () => (this.radios[index].click(), turns[place].scrollIntoView({ block: "nearest" }));
        return shade(make("td", { className: "shade", onclick }, signed(value)), value, scale);
      });
      return make("tr", {}, make("th", { scope: "row" }, name), cells);
    });
    const table = make("table", { className: "map" }, make("tr", {}, make("th", { scope: "row" }, "turn"), head), rows);
    return make("div", { className: "scroll", hidden: episode.failed }, table);
  }

  turn(episode, place) {
    const turn = episode.turns[place], reward = episode.rewards[place];
    const block = (className, text) => text && make("pre", { className }, text.replace(/^\n+/, ""));
    const folded = (title, text) => text && make("details", {}, make("summary", {}, title), block("reply", text));
    const signals = this.tags(episode.signals.filter(([, at]) => at === place));
    const said = make(
      "div",
      {},
      make("div", { className: "tags" }, make("span", { className: "note" }, this.number(episode, place)), this.who(episode, turn.player), signals),
      folded("Before this turn", turn.before),
      block("observation", turn.observation),
      folded("Reasoning", turn.reasoning),
      turn.action && folded("Whole reply", turn.response),
      block("action", turn.action ?? turn.response),
      block("observation after", turn.after),
      block("error", turn.error),
    );
    const credit = [make("b", { title: "Advantage" }), make("div", { className: "meter" }, make("i")), reward ? make("span", {}, `reward ${written(reward)}`) : null];
    return make("div", { className: "turn" }, said, make("div", { className: "credit shade" }, credit));
  }

  paint() {
    const { meaning = "", scale = 0 } = this.estimators[this.estimator] ?? {};
    this.form.querySelector("#meaning").textContent = meaning + (scale ? "" : " Here every advantage is 0.");
    this.form.querySelector(".key").hidden = !scale;
    this.form.querySelector("#least").textContent = `advantage ${signed(-scale)}`;
    this.form.querySelector("#most").textContent = signed(scale);
    for (const episode of this.shown) {
      const values = this.advantages(episode).slice(-STRIP_TURNS);
      episode.option.querySelectorAll(".shade").forEach((cell, place) => shade(cell, values[place], scale));
    }
    if (this.current) this.paintTurns();
  }

  paintTurns() {
    const values = this.advantages(this.current), scale = this.estimators[this.estimator]?.scale;
    this.detail.querySelectorAll(".credit").forEach((credit, place) => {
      shade(credit, values[place], scale).firstChild.textContent = signed(values[place]);
    });
    this.detail.querySelectorAll(".map tr").forEach((row, place) => row.classList.toggle("chosen", place === this.estimator + 1));
  }
}

for (const section of document.querySelectorAll("#viewer")) new Viewer(section);
