
// A ranking's search, and the record of any two of its agents. The address holds `agents`, `first` and `second`.
function exploreRanking(section) {
  const { records, withRecords, payoffs, elo, nu, ...data } = dataOf(section);
  const agents = data.agents.map(([name, rank, group, rating, low, high], place) => ({ name, rank, group, rating, low, high, place }));
  const byName = new Map(agents.map((agent) => [agent.name, agent]));
  const rowOfPair = new Map(records.first.map((first, row) => [`${first} ${records.second[row]}`, row]));
  const search = document.querySelector("[name=agents]"), pickers = [...section.querySelectorAll(".pick select")];
  const card = section.querySelector("#record"), map = section.querySelector(".map");
  const written = (x) => x.toLocaleString("en", { maximumFractionDigits: 3 });
  const percent = (x) => `${(100 * x).toFixed(1)}%`;
  const counted = (count, noun) => `${written(count)} ${noun}${count === 1 ? "" : "s"}`;

  function stored(first, second) {
    const row = rowOfPair.get(`${first.place} ${second.place}`);
    return row === undefined ? null : Object.fromEntries(Object.entries(records).map(([name, column]) => [name, column[row]]));
  }

  // Games are stored from one side only.
  function recordOf(first, second) {
    const own = stored(first, second), other = payoffs ? null : stored(second, first);
    if (own || !other) return own;
    const [score, low, high] = [other.score, other.high, other.low].map((x) => (x == null ? null : 1 - x));
    return { ...other, score, low, high, wins: other.losses, losses: other.wins };
  }

  function figures(record) {
    const counts = record.wins == null ? { Games: record.games } : { Wins: record.wins, Draws: record.draws, Losses: record.losses };
    const shown = payoffs ? { Payoff: String(record.score) } : {
      ...Object.fromEntries(Object.entries(counts).map(([name, count]) => [name, written(count)])),
      "Share of the points": percent(record.score),
      "95% interval": record.low == null ? "none" : `${percent(record.low)} to ${percent(record.high)}`,
    };
    return make("dl", { className: "facts" }, Object.entries(shown).map(([name, x]) => make("div", {}, make("dt", {}, name), make("dd", {}, x))));
  }

  function verdict(first, second, record) {
    if (payoffs) return `That is what ${first.name} gets. A payoff table has no counts, so there is no interval.`;
    const ahead = record.low > 0.5 ? first : record.high != null && record.high < 0.5 ? second : null;
    const games = counted(record.games, "game");
    const told = ahead ? `${ahead.name} is clearly ahead in ${games}.` : `${games} cannot tell the two apart.`;
    return [
      record.low == null ? `The two played ${games}.` : told,
      record.tasks != null && record.tasks !== record.games ? `The interval is over ${counted(record.tasks, "task")}, as the games of one task or seed are not independent.` : "",
      record.wins == null ? "The source has only their points, so wins, draws and losses are not known." : "",
      record.wins != null && Math.abs(record.score - (record.wins + record.draws / 2) / record.games) > 1e-4 ? "The points count how much was won, and not only who won." : "",
    ].join(" ");
  }

  // As `Rated.expected_score`.
  function implied(first, second) {
    if (first.group !== second.group) return "No chain of games links the two, so their ratings cannot be compared either.";
    if (!elo) return payoffs ? "" : "These ratings are not on the Elo scale, so they imply no share of the points.";
    const share = (gap) => {
      const odds = 10 ** Math.max(-100, Math.min(gap / 800, 100));
      return percent((odds + nu) / (odds + 1 / odds + 2 * nu));
    };
    const bounded = [first.low, first.high, second.low, second.high].every((end) => end != null);
    const range = bounded ? `, or ${share(first.low - second.high)} to ${share(first.high - second.low)} at the far ends of their intervals` : "";
    return `The ratings imply ${share(first.rating - second.rating)} for ${first.name}${range}.`;
  }

  function described(names) {
    const [first, second] = names.map((name) => byName.get(name)), say = (text) => make("p", {}, text);
    if (!first || !second) return [say(`This ranking has no agent named ${names[first ? 1 : 0]}.`)];
    if (first === second) return [say("Pick two different agents.")];
    const record = recordOf(first, second), expected = make("p", { className: "note" }, implied(first, second));
    if (record) return [figures(record), say(verdict(first, second, record)), expected];
    if (Math.max(first.place, second.place) < withRecords) return [say(`${first.name} and ${second.name} never met in a game with a result.`), expected];
    return [say(`This page has the records among the first ${counted(withRecords, "agent")} only.`), expected];
  }

  function drawPair() {
    const names = pickers.map((picker, side) => (picker.value = address.get(picker.name) || agents[side].name));
    card.replaceChildren(...described(names));
    if (!map) return;
    const [row, column] = names.map((name) => byName.get(name)?.place + 1);
    for (const cell of map.querySelectorAll(".picked")) cell.classList.remove("picked");
    for (const [y, x] of [[row, column], [row, 0], [0, column]]) map.rows[y]?.cells[x]?.classList.add("picked");
  }

  // The map keeps all its columns, so that a hit is seen against everyone.
  function drawSearch() {
    const words = (search.value = address.get("agents")).toLowerCase().split(/\s+/).filter(Boolean);
    const found = new Set(agents.filter((agent) => words.every((word) => agent.name.toLowerCase().includes(word))));
    const lines = [...document.querySelectorAll("#ranking [data-place]")];
    for (const line of lines) line.hidden = !found.has(agents[line.dataset.place]);
    if (map) [...map.rows].slice(1).forEach((row, place) => (row.hidden = !found.has(agents[place])));
    document.querySelector("#ranking").classList.toggle("searched", words.length > 0);
    document.querySelector("#found").textContent = words.length ? `${written(found.size)} of ${counted(agents.length, "agent")}` : "";
    const further = words.length ? [...found].filter((agent) => agent.place >= lines.length) : [];
    const listed = further.slice(0, 50).map((agent) => `#${agent.rank} ${agent.name}: ${written(elo ? Math.round(agent.rating) : agent.rating)}`);
    if (further.length > listed.length) listed.push(`And ${written(further.length - listed.length)} more.`);
    document.querySelector("#further").replaceChildren(...listed.map((text) => make("li", {}, text)));
  }

  const alphabetical = agents.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  for (const picker of pickers) {
    for (const agent of alphabetical) picker.append(make("option", { value: agent.name }, `${agent.name} (#${agent.rank})`));
    picker.onchange = () => address.set(Object.fromEntries(pickers.map(({ name, value }) => [name, value])));
  }
  search.oninput = () => address.set({ agents: search.value }, { replace: Boolean(address.get("agents") && search.value) });
  map?.addEventListener("click", (event) => {
    const cell = event.target.closest("td"), first = agents[cell?.parentElement.rowIndex - 1], second = agents[cell?.cellIndex - 1];
    if (!first || !second || first === second) return;
    address.set({ first: first.name, second: second.name });
    card.parentElement.scrollIntoView({ block: "nearest" });
  });
  address.watch(drawPair);
  address.watch(drawSearch);
  // A link to a pair leads to its record, below the whole ranking. A reload keeps its place.
  const linked = performance.getEntriesByType("navigation")[0]?.type === "navigate" && !address.get("section");
  if (linked && pickers.some(({ name }) => address.get(name))) addEventListener("DOMContentLoaded", () => section.scrollIntoView());
}

document.querySelectorAll("#head-to-head").forEach(exploreRanking);
