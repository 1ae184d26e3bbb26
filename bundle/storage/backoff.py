"""When to try a failed request again, and when to give up."""

import random
import time

_ATTEMPTS = 9
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 4.0
# No attempt starts later than this after the last progress, or stalls would add up to minutes.
_PATIENCE = 60.0
# Hubs count requests in windows of five minutes.
_MOST_ASKED_WAIT = 330.0

# The functions of `random` would advance the sequence that the user may have seeded.
_chance = random.SystemRandom()


class Setback(Exception):
    """A failure that another attempt may not meet. `wait` is what the server asked for."""

    def __init__(self, cause: str, wait: float = 0, attempts: int | None = None) -> None:
        super().__init__(cause)
        self.wait, self.attempts = wait, attempts


class Backoff:
    """Counts the failures of one request since it last made progress."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Note that some bytes have arrived."""
        self._failures, self._asked, self._since = 0, 0.0, time.monotonic()

    def wait(self, setback: Setback) -> bool:
        """Sleep until the next attempt is due, or give False if there is to be none."""
        self._failures += 1
        spent = time.monotonic() - self._since - self._asked
        self._asked += setback.wait
        attempts = setback.attempts or _ATTEMPTS
        if self._failures >= attempts or spent >= _PATIENCE or self._asked > _MOST_ASKED_WAIT:
            return False
        time.sleep(setback.wait + pause(self._failures))
        return True


def pause(failures: int) -> float:
    """Seconds that double with each failure, and vary so that threads do not return together."""
    longest = min(_FIRST_WAIT * 2.0 ** min(failures - 1, 20), _LONGEST_WAIT)
    return _chance.uniform(longest / 2, longest)
