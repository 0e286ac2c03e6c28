"""The game interface, our games, tasks without a class, and other libraries' environments."""

from sparring.games.array_game import ArrayGame
from sparring.games.base import (
    Box,
    EnumerableGame,
    EnumerableState,
    Game,
    GameInfo,
    Outcome,
    State,
    View,
    check_actions,
    load_game,
)
from sparring.games.layout import Layout, layout_of
from sparring.games.messages import Message, Tool, ToolCall, read_move
from sparring.games.wrappers.base import GameWrapper, StateWrapper

__all__ = [
    "ArrayGame",
    "Box",
    "EnumerableGame",
    "EnumerableState",
    "Game",
    "GameInfo",
    "GameWrapper",
    "Layout",
    "Message",
    "Outcome",
    "State",
    "StateWrapper",
    "Tool",
    "ToolCall",
    "View",
    "check_actions",
    "layout_of",
    "load_game",
    "read_move",
]
