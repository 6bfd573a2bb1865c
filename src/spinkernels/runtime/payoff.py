"""Whether more threads are saving time at the moment.

Where another program has a core, a job waits whenever one of its threads is descheduled, or a
polling worker takes turns with the caller. Small jobs then take up to four times as long as on one
thread, so they stay on one for a while. Where the cores share no cache, some kinds of job lose
every time, however much the others save. Each of those rests on its own.
"""

import math

# Savings count up to this much, so that one hiccup on a quiet machine changes nothing.
_MOST_CREDIT_SECONDS = 0.02
_MOST_DEBT_SECONDS = 0.002
# A rest lasts this many times what was lost, so trying again costs little.
_REST_FACTOR = 50
_LONGEST_REST_SECONDS = 0.5
# A longer job outlasts the scheduler's turns, and the other threads take over the late one's share.
_LONGEST_AFFECTED_SECONDS = 0.01
# A time alone that was measured cold hides any loss. The first one is, and so is any that threads
# keep beating by more than their number. After this many runs for each thread against such a time,
# the job runs alone a few times, and the fastest counts.
_FIRST_DOUBTS_PER_THREAD, _DOUBTS_PER_THREAD, _RUNS_TO_MEASURE = 32, 256, 4
# Where its arrays lie moves a job's time by this factor, so a smaller speed-up is in doubt too.
_SURE_SPEEDUP = 1.3
# One kind of job rests once it has lost this often. Each win makes up for a few losses.
_MOST_LOSSES, _LOSSES_FOR_A_WIN = 64, 3
# Its rests keep growing, or one that comes in bursts would rest only between them. Once no loss is
# left to make up for, each win shrinks the next rest again.
_REST_GROWTH, _REST_SHRINKAGE = 2, 0.9


def _rest_after(lost_seconds: float) -> float:
    return min(lost_seconds * _REST_FACTOR, _LONGEST_REST_SECONDS)


class TimeAlone:
    """How long one kind of job takes on one thread, and whether threads keep losing to that.

    Until it has run so, the time is a guess.
    """

    __slots__ = (
        "_doubts",
        "_is_measured",
        "_is_warm",
        "_last_rest",
        "_losses",
        "rests_until",
        "runs_wanted",
        "seconds",
    )

    def __init__(self) -> None:
        self.seconds, self._is_measured, self._is_warm = math.inf, False, False
        self._doubts = self._losses = self.runs_wanted = 0
        self.rests_until = self._last_rest = 0.0

    def measured(self, seconds: float) -> None:
        if self.runs_wanted > 0:
            self.runs_wanted -= 1
            self.seconds = min(self.seconds, seconds)
        else:
            self.seconds = (3 * self.seconds + seconds) / 4 if self._is_measured else seconds
        self._is_measured = True

    def compare(self, threads: int, seconds: float, now: float) -> None:
        """These threads have just done the job in this time."""
        if seconds > self.seconds and self._is_warm:
            self._losses += 1
            if self._losses >= _MOST_LOSSES:
                lost = _MOST_LOSSES * (seconds - self.seconds)
                grown = min(self._last_rest * _REST_GROWTH, _LONGEST_REST_SECONDS)
                rest = max(_rest_after(lost), grown)
                self._losses, self._last_rest, self.rests_until = 0, rest, now + rest
        elif self._losses:
            self._losses = max(self._losses - _LOSSES_FOR_A_WIN, 0)
        else:
            self._last_rest *= _REST_SHRINKAGE
        is_undercut = threads * seconds < self.seconds
        if is_undercut and not self._is_measured:
            self.seconds = threads * seconds
        is_doubtful = is_undercut or seconds * _SURE_SPEEDUP > self.seconds or not self._is_warm
        if is_doubtful and threads * seconds < _LONGEST_AFFECTED_SECONDS:
            self._doubts += 1
            each = _DOUBTS_PER_THREAD if self._is_warm else _FIRST_DOUBTS_PER_THREAD
            if self._doubts >= threads * each:
                self._doubts, self.runs_wanted, self._is_warm = 0, _RUNS_TO_MEASURE, True


class Payoff:
    """It has no lock: a lost update only moves a rest, and no result depends on one."""

    def __init__(self) -> None:
        self._credit = self._rests_until = 0.0

    def should_run_alone(self, alone: TimeAlone, now: float) -> bool:
        is_resting = now < self._rests_until or now < alone.rests_until
        return (is_resting and alone.seconds < _LONGEST_AFFECTED_SECONDS) or alone.runs_wanted > 0

    def record(self, alone: TimeAlone, threads: int, seconds: float, now: float) -> None:
        """A job on several threads has just finished."""
        alone.compare(threads, seconds, now)
        credit = self._credit + alone.seconds - seconds
        if credit < -_MOST_DEBT_SECONDS:
            self._rests_until = now + _rest_after(-credit)
            credit = 0.0
        self._credit = credit if credit < _MOST_CREDIT_SECONDS else _MOST_CREDIT_SECONDS
