"""The game interface, and our games."""

from sparring.games.interface import EnumerableGame, EnumerableState, Game, Outcome, State, View, load_game

__all__ = ["EnumerableGame", "EnumerableState", "Game", "Outcome", "State", "View", "load_game"]
