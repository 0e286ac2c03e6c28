
// One turn: what its agent was told, its reply with each call's result, and the credit for it.
class TurnCard {
  static FOLDS = { system: "System prompt", rules: "Rules", tools: "Tools", examples: "Examples and earlier messages", prompt: "Prompt" };

  // `header` has the turn's number, its agent and its signals.
  constructor(turn, header, reward, credited) {
    this.turn = turn;
    const paid = reward ? make("span", { className: "paid" }, `reward ${written(reward)}`) : null;
    const said = make(
      "div",
      { className: "said" },
      make("div", { className: "tags" }, header, !credited && paid),
      turn.note && make("p", { className: "rewritten" }, turn.note),
      (turn.seen ?? []).map((message) => this.message(message)),
      turn.reply && this.reply(turn.reply),
      (turn.after ?? []).map((message) => this.message(message)),
      LogText.block(turn.error, "error"),
    );
    const meter = make("div", { className: "meter" }, make("i"));
    this.credit = credited && make("div", { className: "credit shade" }, make("b", { title: "Advantage" }), meter, paid);
    this.element = make("div", { className: "turn" }, said, this.credit);
  }

  // Done once to a turn's data, so that search finds the text as it is shown.
  static layOut(turn) {
    for (const message of [...(turn.seen ?? []), turn.reply ?? {}, ...(turn.after ?? [])]) {
      if (message.messages) this.layOut({ seen: message.messages });
      if (["tool", "tools"].includes(message.role)) message.text &&= LogText.indented(message.text);
      for (const call of message.calls ?? []) {
        for (const argument of call.arguments) argument[1] = LogText.indented(argument[1]);
        if (call.result) call.result = LogText.indented(call.result);
      }
    }
  }

  message(message) {
    const { role, text, messages, reasoning, calls } = message;
    if (role === "observation") return LogText.block(text, "observation");
    if (role === "gap") return make("p", { className: "note small" }, `… ${text} …`);
    if (Object.hasOwn(TurnCard.FOLDS, role)) {
      const content = messages?.map((inner) => (role === "prompt" ? this.labelled(inner) : this.message(inner)));
      return LogText.fold(TurnCard.FOLDS[role], ...(content ?? [text && make("pre", {}, text)]));
    }
    return this.labelled({ role, text, reasoning, calls, messages });
  }

  labelled({ role, text, reasoning, calls = [], messages = [] }) {
    const parts = [LogText.fold("Reasoning", reasoning && make("pre", {}, reasoning)), LogText.block(text)];
    return this.bubble(role, ...parts, ...calls.map((call) => this.call(call)), ...messages.map((inner) => this.labelled(inner)));
  }

  bubble(role, ...parts) {
    const bubble = make("div", { className: "message" }, make("span", { className: "role" }, role), parts);
    bubble.dataset.role = role;
    return bubble;
  }

  reply({ text, reasoning, whole, instead, calls = [] }) {
    const folded = (title, content) => LogText.fold(title, content && make("pre", { className: "reply" }, content));
    this.words = make("div", { className: "words" }, folded("Whole reply", whole), LogText.block(text, "action"));
    this.tokens = this.turn.tokens && this.tokenBlock(this.turn.tokens);
    const parts = [
      folded("Reasoning", reasoning),
      this.words,
      this.tokens,
      instead && make("p", { className: "note small" }, "Played in its place: ", make("bdi", {}, instead)),
      ...calls.map((call) => this.call(call)),
    ];
    return this.turn.chat ? this.bubble("assistant", ...parts) : make("div", { className: "move" }, parts);
  }

  call({ name, arguments: given, result }) {
    const pairs = given.flatMap(([key, value]) => [make("dt", {}, make("bdi", {}, key)), make("dd", {}, LogText.block(value || '""'))]);
    const label = (text) => make("span", { className: "role" }, text);
    const asked = make("div", {}, make("p", {}, label("call"), " ", make("bdi", { className: "tool" }, name)), make("dl", { className: "pairs" }, pairs));
    const answered = result !== undefined && make("div", { className: "result" }, label(result ? "result" : "empty result"), LogText.block(result));
    return make("div", { className: "call" }, asked, answered);
  }

  // Without the tokens' texts, each is a box in a row.
  tokenBlock({ texts, advantages, missing }) {
    const cells = Object.values(advantages)[0].map((_, place) => make("span", { className: "token shade" }, texts?.[place]));
    const block = make("pre", { className: texts ? "tokens" : "tokens blank" }, cells);
    if (missing) cells[cells.length / 2].before(`\n[… ${missing.toLocaleString("en")} tokens left out …]\n`);
    const note = !texts && make("p", { className: "note small" }, "A box for each token, as the table does not hold their texts.");
    return make("div", { hidden: true }, block, note);
  }

  paint(estimator, advantage) {
    shade(this.credit, advantage, estimator.scale).firstChild.textContent = signed(advantage);
    if (!this.tokens) return;
    const values = this.turn.tokens.advantages[estimator.name];
    this.tokens.hidden = !values;
    this.words.hidden = Boolean(values && this.turn.tokens.texts);
    if (!values) return;
    this.tokens.querySelectorAll(".token").forEach((cell, place) => {
      shade(cell, values[place], estimator.scale).title = signed(values[place] ?? null);
    });
  }
}
