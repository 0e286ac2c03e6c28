"""Running episodes, batched and seeded. Calling this package calls its `play`."""

from sparring.core.callable_package import call_through
from sparring.play.command import play
from sparring.play.tabulation import Played

__all__ = ["Played", "play"]

call_through(__name__, play)
