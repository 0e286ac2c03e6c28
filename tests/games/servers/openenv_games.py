"""Three environments on OpenEnv's own server, each under its own path. The argument is a socket's descriptor."""

import os
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field


class Move(Action):
    by: int = Field(ge=-3, le=3)


class Position(Observation):
    at: int
    goal: int


class Say(Action):
    message: str = Field(description="What to say.")


class Heard(Observation):
    text: str


class Walk(Environment):
    """Each move costs 1, and reaching the goal pays 10."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, start=0):
        self.at, self.goal = start, 4 + seed % 5
        return Position(at=self.at, goal=self.goal, metadata={"hint": "HIDDEN"})

    def step(self, action):
        self.at += action.by
        done = self.at == self.goal
        return Position(at=self.at, goal=self.goal, done=done, reward=10 * done - 1)


class Password(Environment):
    state = State()

    def reset(self, seed=None):
        return Heard(text="Say please.")

    def step(self, action):
        if action.message == "raise":
            raise ValueError("no such word")
        if action.message == "exit":
            os._exit(1)
        return Heard(text="Thanks.", done=True, reward=action.message == "please")


class Adder(MCPEnvironment):
    """It pays for the call that brings its total to 5."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.total = FastMCP("adder"), 0

        @tools.tool
        def add(amount: int) -> str:
            """Add to the total."""
            self.total += amount
            return f"The total is {self.total}."

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action):
        observation = await super().step_async(action)
        observation.done, observation.reward = self.total == 5, float(self.total == 5)
        return observation

    def _step_impl(self, action, **_):
        raise TypeError(action)


app = FastAPI()
app.mount("/walk", create_app(Walk, Move, Position, max_concurrent_envs=64))
app.mount("/password", create_app(Password, Say, Heard))
app.mount("/adder", create_app(Adder, CallToolAction, CallToolObservation, max_concurrent_envs=8))
uvicorn.run(app, fd=int(sys.argv[1]), log_level="error")
