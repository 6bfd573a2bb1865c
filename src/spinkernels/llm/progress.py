"""Showing how far a long job has got, and the time left."""

import sys
import time
from contextlib import suppress

_LINE = "{desc:<9}{percentage:3.0f}% after {elapsed}, about {remaining} left"
_LINES_IN_A_LOG = 10


class Progress:
    """A bar on a terminal, and a few plain lines in a log."""

    def __init__(self, is_shown: bool) -> None:
        # Every chat imports this module, and tqdm would add a twentieth to its start.
        from tqdm import tqdm

        self._logs, self._done = is_shown and not sys.stderr.isatty(), 0.0
        self._start = time.monotonic()
        is_hidden, layout = self._logs or not is_shown, f"{_LINE} |{{bar}}|"
        self._bar = tqdm(total=1.0, bar_format=layout, disable=is_hidden, smoothing=0, leave=False)

    def advance(self, phase: str, share: float) -> None:
        before, self._done = self._done, min(self._done + share, 1)
        self._bar.set_description_str(phase, refresh=not share)
        self._bar.update(self._done - before)
        if self._logs and int(before * _LINES_IN_A_LOG) < int(self._done * _LINES_IN_A_LOG):
            elapsed = time.monotonic() - self._start
            line = self._bar.format_meter(self._done, 1, elapsed, prefix=phase, bar_format=_LINE)
            # A reader that has left, or a full log, is no reason to lose the work.
            with suppress(OSError):
                print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
