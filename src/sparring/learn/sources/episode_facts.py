"""What a teacher, a judge or a probe may know of an ended episode: its task's row, and what followed each reply."""

from sparring.core.errors import SparringError
from sparring.games.base import GameInfo, close_state, name_of
from sparring.games.tasks.rows import Row
from sparring.play.episode import Episode

Place = tuple[Episode, int]  # a row, by its episode and turn


def task_row(episode: Episode, asked_by: str, fix: str = "") -> Row:
    """An episode that a worker played comes back without its state, so its task is posed once more."""
    played = getattr(episode, "state", None)
    state = episode.spec.game.start(episode.spec.group_seed) if played is None else played
    try:
        if not hasattr(state, "facts"):
            problem = f"{asked_by} names a field of the task's row, and {name_of(episode.spec.game)} has no rows."
            raise SparringError(f"{problem} {fix}".strip())
        return state.facts()["row"]
    finally:
        if played is None:
            close_state(state)


def reply_at(episode: Episode, turn: int) -> str:
    """The action as the game took it, or what the model wrote if that was invalid: never a random substitute."""
    row = episode.rows[turn]
    return episode.columns[turn].get("response", "") if row["invalid"] else str(row["action"])


def next_observations(episode: Episode) -> list[str | None]:
    """For each row, what its agent saw next. None where it saw nothing more, or only had to try again."""
    rows = episode.rows
    following = _next_calls(episode) if GameInfo(episode.spec.game).outside_agent else _next_turns(episode)
    final = ["\n".join(message["content"] for message in row.get("final_messages", ())) for row in rows]
    return [
        rows[following[turn]]["observation"]
        if turn in following
        else row.get("next_observation") or final[turn] or None
        for turn, row in enumerate(rows)
    ]


def _next_turns(episode: Episode) -> dict[int, int]:
    following, latest = {}, dict[str, int]()
    for turn, row in enumerate(episode.rows):
        before = latest.get(row["agent"])
        if before is not None and episode.rows[before]["tick"] < row["tick"]:
            following[before] = turn
        latest[row["agent"]] = turn
    return following


def _next_calls(episode: Episode) -> dict[int, int]:
    """An outside agent may hold several conversations at once, and may rewrite one.

    A call is followed by the first that sends its reply back, or else by the next of its role that begins afresh.
    """
    rows, following, afresh = episode.rows, dict[int, int](), dict[int, int]()
    for turn, row in enumerate(rows):
        earlier = [x for x in range(turn) if rows[x]["agent"] == row["agent"] and rows[x]["tick"] < row["tick"]]
        continued = [x for x in earlier if _continues(episode, x, turn)]
        for before in continued or earlier:
            (following if continued else afresh).setdefault(before, turn)
    return afresh | following


def _continues(episode: Episode, turn: int, later: int) -> bool:
    before, after = (episode.columns[x].get("messages", []) for x in (turn, later))
    replies = {reply_at(episode, turn).strip(), episode.columns[turn].get("response", "").strip()}
    return (
        len(after) > len(before) and after[: len(before)] == before and after[len(before)]["content"].strip() in replies
    )
