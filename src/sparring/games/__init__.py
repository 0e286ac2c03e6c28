"""The game interface, our games, tasks without a class, and other libraries' environments."""

from sparring.games.array_game import ArrayGame
from sparring.games.base import Box, EnumerableGame, EnumerableState, Game, Outcome, State, View, load_game
from sparring.games.messages import Message, Tool, ToolCall, read_move

__all__ = [
    "ArrayGame",
    "Box",
    "EnumerableGame",
    "EnumerableState",
    "Game",
    "Message",
    "Outcome",
    "State",
    "Tool",
    "ToolCall",
    "View",
    "load_game",
    "read_move",
]
