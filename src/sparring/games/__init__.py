"""The game interface, our games, tasks without a class, and other libraries' environments."""

from sparring.core.registry import STRICT, describe
from sparring.games.array_game import ArrayGame
from sparring.games.base import Box, EnumerableGame, EnumerableState, Game, GameInfo, Outcome, State, View, load_game
from sparring.games.layout import Layout, layout_of
from sparring.games.base import Box, Entities, EnumerableGame, EnumerableState, Game, Outcome, State, View, load_game
from sparring.games.layout import layout_of
from sparring.games.messages import Message, Tool, ToolCall, read_move

__all__ = [
    "STRICT",
    "ArrayGame",
    "Box",
    "Entities",
    "EnumerableGame",
    "EnumerableState",
    "Game",
    "GameInfo",
    "Layout",
    "Message",
    "Outcome",
    "State",
    "Tool",
    "ToolCall",
    "View",
    "describe",
    "layout_of",
    "load_game",
    "read_move",
]
