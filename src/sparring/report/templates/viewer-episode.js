
// One open episode: its heading, its task with the expected answer, and a card for each turn.
class EpisodeView {
  static PLAYER_COLOURS = 6;
  static SHORT_FIELD = 15; // characters, which a prompt may hold by chance
  static BAD = ["not passed", "lost", "missing data", "truncated"];
  static GOOD = ["passed", "won"];

  // `page` is the viewer, which knows the estimators and which signals count.
  constructor(episode, page, { paired }) {
    Object.assign(this, { episode, page });
    this.cards = episode.turns.map((turn, place) => {
      const signals = page.signalTags(episode.signals.filter(([, at]) => at === place));
      const header = [make("span", { className: "note" }, this.number(place)), this.who(episode.speakers[place]), ...signals];
      return new TurnCard(turn, header, episode.rewards[place], page.estimators.length > 0);
    });
    const map = this.creditMap();
    this.head = make("div", { className: "head" }, this.heading(), this.task(), paired ? LogText.fold("Credit by each estimator", map) : map);
  }

  static outcomeTag(outcome) {
    const tone = this.BAD.includes(outcome) ? "warn" : this.GOOD.includes(outcome) ? "good" : "";
    return make("span", { className: `tag outcome ${tone}` }, outcome);
  }

  // All its parts, from top to bottom.
  parts() {
    const turns = this.cards.map((card) => card.element), missing = this.episode.length - turns.length;
    if (missing) turns.splice(turns.length / 2, 0, make("p", { className: "note gap" }, `${missing.toLocaleString("en")} turns are left out.`));
    return [this.head, ...turns];
  }

  number(place) {
    const { turns, length } = this.episode;
    return place + 1 + (place < turns.length / 2 ? 0 : length - turns.length);
  }

  who(place) {
    const { agent, policy } = this.episode.players[place];
    const name = policy && this.page.hasPolicies && policy !== agent ? `${agent} (${policy})` : agent;
    return make("bdi", { className: `who player-${place % EpisodeView.PLAYER_COLOURS}` }, name);
  }

  heading() {
    const { episode } = this, names = [...new Set(["task", "group", ...this.page.varying, "update"])].filter((name) => episode[name]);
    const about = names.flatMap((name, place) => [place ? ` · ${name} ` : `${name} `, make("bdi", {}, episode[name])]);
    const players = episode.players.map((player, place) => {
      const peers = player.peers > 1 && `, against a mean of ${written(player.mean)} in its group of ${player.peers}`;
      const outcome = episode.failed ? [] : [" got ", make("b", {}, written(player.return)), make("span", { className: "note" }, peers)];
      return make("p", {}, this.who(place), outcome);
    });
    const title = ["Episode ", make("bdi", {}, episode.episode), " ", EpisodeView.outcomeTag(this.page.player(episode).outcome), " "];
    return [
      make("h3", {}, title, make("span", { className: "note" }, about)),
      make("div", { className: "players" }, players),
      episode.failed && make("p", { className: "alarm" }, "This episode failed. It is missing data, so it gets no credit."),
    ];
  }

  // Where no field is named as the answer, it is among those that the agent was not told.
  task() {
    const { fields, metrics, expected, turns, speakers, lead } = this.episode;
    const box = (className, title, content) => make("div", { className }, make("span", { className: "role" }, title), content);
    const listed = (pairs) => make("dl", { className: "pairs" }, pairs.flatMap(([name, value]) => [make("dt", {}, make("bdi", {}, name)), make("dd", {}, LogText.block(value))]));
    const last = turns.findLast((_, place) => speakers[place] === lead)?.reply;
    const none = last?.calls ? "None. Its last turn called a tool." : "None.";
    const answer = last?.calls || !last?.text ? make("p", { className: "note" }, none) : LogText.block(last.text);
    const told = ([, value]) => value.length > EpisodeView.SHORT_FIELD && turns[0].seen?.some(({ text }) => text?.includes(value));
    const wanted = expected ? fields.filter(([, value]) => value === expected) : fields.filter((field) => !told(field));
    const others = fields.filter((field) => !wanted.includes(field) || (expected && wanted.length > 1));
    const right = expected ? box("expected", "Expected", LogText.block(expected)) : box("expected", "From the task", listed(wanted));
    const figure = (text) => (text.trim() && Number.isFinite(Number(text)) ? written(Number(text)) : text);
    const figures = metrics.map(([name, value]) => make("span", { title: value }, make("bdi", {}, name), " ", make("b", {}, figure(value))));
    return [
      (expected || wanted.length > 0) && make("div", { className: "answers" }, box("answer", "Answer", answer), right),
      others.length > 0 && box("fields", "The task's fields", listed(others)),
      figures.length > 0 && box("metrics", "Reward parts and metrics", make("p", {}, figures)),
    ];
  }

  // Every estimator against every turn. A cell leads to its turn under its estimator.
  creditMap() {
    const { episode, page } = this;
    if (episode.failed || !page.estimators.length) return null;
    const head = episode.speakers.map((player, place) =>
      make("th", { scope: "col" }, make("span", { className: `who player-${player % EpisodeView.PLAYER_COLOURS}` }, this.number(place))),
    );
    this.rows = page.estimators.map(({ name, scale }, index) => {
      const cells = episode.advantages[index].map((value, place) => {
        const onclick = () => (page.change("estimator", name), this.cards[place].element.scrollIntoView({ block: "nearest" }));
        return shade(make("td", { className: "shade", onclick }, signed(value)), value, scale);
      });
      return make("tr", {}, make("th", { scope: "row" }, name), cells);
    });
    return make("div", { className: "scroll" }, make("table", { className: "map" }, make("tr", {}, make("th", { scope: "row" }, "turn"), head), this.rows));
  }

  paint(index) {
    this.cards.forEach((card, place) => card.paint(this.page.estimators[index], this.episode.advantages[index][place]));
    this.rows?.forEach((row, place) => row.classList.toggle("chosen", place === index));
  }
}
