"""Recent rates."""

from collections import deque

_WINDOW = 3.0
_SPACING = 0.25


class Meter:
    """Counts, and knows the rate over the last few seconds or the last two events if longer."""

    def __init__(self, now: float) -> None:
        self.total = 0
        self._points = deque([(now, 0)])

    def add(self, amount: int, now: float) -> None:
        self.total += amount
        if now - self._points[-1][0] >= _SPACING:
            self._points.append((now, self.total))
            while len(self._points) > 3 and now - self._points[1][0] > _WINDOW:
                self._points.popleft()

    def rate(self, now: float) -> float:
        then, total = self._points[0]
        for point in list(self._points)[1:-2]:
            if now - point[0] > _WINDOW:
                then, total = point
        if len(self._points) > 1:
            gap = self._points[-1][0] - self._points[-2][0]
            if now - self._points[-1][0] > max(_WINDOW, 3 * gap):
                return 0.0
        return (self.total - total) / (now - then) if now > then else 0.0
