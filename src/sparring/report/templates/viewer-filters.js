
// The viewer's menus. Each has the name that its choice has in the address.
class EpisodeFilters {
  static LONGEST_VALUE = 60;
  static inOrder = new Intl.Collator("en", { numeric: true }).compare;

  constructor({ episodes, noValue }, box) {
    const named = (name) => (episode) => [episode[name]], of = (name) => (episode) => episode.players.map((player) => player[name]);
    this.episodes = episodes;
    this.valuesOf = {
      outcome: (episode) => [this.player(episode)?.outcome, episode.truncated && "truncated"],
      task: named("task"),
      field: (episode) => episode.slices.map(([name]) => name),
      value: (episode) => {
        const values = episode.slices.filter(([name]) => name === this.chosen.field).map(([, value]) => value);
        return values.length || !this.chosen.field ? values : [noValue];
      },
      signal: (episode) => episode.signals.map(([name]) => name),
      agent: of("agent"),
      policy: of("policy"),
      game: named("game"),
      split: named("split"),
      update: named("update"),
      group: named("group"),
    };
    this.menus = Object.keys(this.valuesOf).map((name) => make("select", { name, ariaLabel: name }));
    box.append(...this.menus);
  }

  // Of the players that the filters name, the one that the episode is about, or else the first.
  player({ players, lead }) {
    return [players[lead], ...players].find((player) => ["agent", "policy"].every((name) => ["", player[name]].includes(this.chosen[name])));
  }

  fits(episode) {
    const holds = ([name, value]) => !value || name === "field" || this.valuesOf[name](episode).includes(value);
    return Object.entries(this.chosen).every(holds) && this.player(episode);
  }

  // A value that no episode has is shown as chosen all the same, so that the menus explain an empty list.
  read() {
    this.chosen = Object.fromEntries(this.menus.map(({ name }) => [name, address.get(name)]));
    if (!this.chosen.field) this.chosen.value = "";
    for (const menu of this.menus) {
      const { name } = menu, values = [...new Set([...this.episodes.flatMap(this.valuesOf[name]), this.chosen[name]])].filter(Boolean);
      values.sort(EpisodeFilters.inOrder);
      const options = values.map((value) => make("option", { value }, value.slice(0, EpisodeFilters.LONGEST_VALUE)));
      menu.replaceChildren(make("option", { value: "" }, `Any ${name}`), ...options);
      menu.value = this.chosen[name];
      const idle = values.length < (["signal", "field", "value"].includes(name) ? 1 : 2) || (name === "group" && values.length === this.episodes.length);
      menu.hidden = idle && !menu.value;
    }
  }
}
