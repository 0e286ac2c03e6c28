
// Two episodes side by side, turn against turn, and the controls that choose the second.
class SideBySide {
  constructor(page) {
    this.page = page;
  }

  // The tries of its task, or else of its group. Those that differ most from it come first.
  partners(episode) {
    const { page } = this, own = page.player(episode);
    const shared = episode.task ? ["game", "split", "task"] : ["game", "group", "update"];
    const tries = page.episodes.filter((other) => other !== episode && shared.every((name) => other[name] === episode[name]));
    const gap = (other) => (other.failed ? -1 : Math.abs(page.player(other).return - own.return));
    const stranger = (other) => page.player(other).policy !== own.policy || other.update !== episode.update;
    return tries.sort((a, b) => gap(b) - gap(a) || stranger(b) - stranger(a));
  }

  label(episode, beside) {
    const { outcome, policy } = this.page.player(episode);
    const differing = ["split", "task", "update"].filter((name) => episode[name] && episode[name] !== beside[name]);
    const about = [outcome, this.page.hasPolicies && policy, ...differing.map((name) => `${name} ${episode[name]}`)];
    return `Episode ${episode.episode}: ${about.filter(Boolean).join(", ")}`;
  }

  chooser(episode, beside) {
    if (this.page.episodes.length < 2) return null;
    const choose = (key) => this.page.go({ episode: episode.key, beside: key }), partners = this.partners(episode);
    const others = this.page.episodes.filter((other) => other !== episode && !partners.includes(other));
    const group = (label, episodes) =>
      episodes.length > 0 && make("optgroup", { label }, episodes.map((other) => make("option", { value: other.key }, this.label(other, episode))));
    const options = [make("option", { value: "" }, "No other episode"), group(`The same ${episode.task ? "task" : "group"}`, partners), group("Others", others)];
    const select = make("select", { id: "beside", onchange: () => choose(select.value) }, options);
    select.value = beside?.key ?? "";
    const [text, key] = beside ? ["Show one", ""] : ["Compare with another try", partners[0]?.key];
    const button = key !== undefined && make("button", { type: "button", id: "compare", onclick: () => choose(key) }, text);
    return make("div", { className: "chooser small" }, button, make("label", { htmlFor: "beside", className: "note" }, "Beside"), select);
  }

  // What a turn first differs in, in the order in which it happened. Reasoning counts as part of the reply.
  difference(episodes, place) {
    const [first, second] = episodes.map(({ turns, speakers, players, rewards }) => {
      const { seen, reply = {}, after, error } = turns[place] ?? {}, { calls = [], ...words } = reply;
      return {
        "one episode has ended": !turns[place],
        "who acts": players[speakers[place]]?.agent,
        "what the agent was told": seen?.filter(({ role }) => !["rules", "prompt"].includes(role)), // each policy has these in its own form
        "the reply": [words, calls.map((call) => [call.name, call.arguments])],
        "a tool's result": calls.map((call) => call.result),
        "what followed": [after, error],
        "the reward": rewards[place],
      };
    });
    return Object.keys(first).find((name) => JSON.stringify(first[name]) !== JSON.stringify(second[name]));
  }

  parts(views) {
    const episodes = views.map((view) => view.episode), places = [...Array(Math.max(...views.map((view) => view.cards.length))).keys()];
    const parting = places.find((place) => this.difference(episodes, place));
    const rows = places.map((place) => {
      const same = !(place >= parting), className = `pair ${same ? "same" : place === parting ? "parting" : ""}`;
      return make("div", { className }, views.map((view) => this.half(view, place)));
    });
    const whole = episodes.every((episode) => episode.length === episode.turns.length);
    let verdict = [`No turn ${whole ? "" : "that is shown "}differs.`];
    if (parting !== undefined) {
      const number = Math.min(...views.filter((view) => view.cards[parting]).map((view) => view.number(parting)));
      rows[parting].prepend(make("p", { className: "first-difference" }, `First difference: ${this.difference(episodes, parting)}`));
      verdict = ["They first differ in ", make("button", { type: "button", onclick: () => rows[parting].scrollIntoView() }, `turn ${number}`)];
    }
    return [make("div", { className: "pair heads" }, views.map((view) => view.head)), make("p", { id: "verdict" }, verdict), ...rows];
  }

  half({ episode, cards }, place) {
    const name = make("p", { className: "whose note small" }, this.label(episode, episode));
    const missing = place === cards.length / 2 && episode.length - cards.length;
    const gap = missing > 0 && make("p", { className: "note gap" }, `${missing.toLocaleString("en")} turns are left out.`);
    const ended = place === cards.length && make("p", { className: "note gap" }, "It has ended.");
    return make("div", { className: "half" }, place <= cards.length && name, gap, cards[place]?.element, ended);
  }
}
