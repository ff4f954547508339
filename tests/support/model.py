"""The buffer in plain Python and float64: lists of frames, and the rules of the manual."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

FIRST, LAST = 0, 2
SMALLEST = 2.0**-126


@dataclasses.dataclass(eq=False)
class Episode:
    """A stretch of frames of which each follows from the one before."""

    over: bool = False


@dataclasses.dataclass
class Frame:
    key: int
    id: int
    fields: dict
    priority: float
    episode: Episode
    place: int
    boundary: bool
    end: bool
    terminal: bool
    after_break: bool = False
    inherited: bool = False


@dataclasses.dataclass
class Model:
    batch_size: int
    max_length: int
    alpha: float = 0.6
    beta: float = 1.0
    epsilon: float = 1e-6
    windows: str = "n_step"
    normalize: str = "batch"
    new_priority: str = "max_seen"
    stratified: bool = True
    prioritization: str = "proportional"
    rerank_period: int | None = None
    min_priority: float = 1.0
    period: int = 1
    frame_stack: Any = None
    autoreset: str | None = None
    num_steps: int | None = None
    lockstep: bool = True

    def __post_init__(self):
        self.first_key, self.adds, self.num_steps = 0, [0], self.num_steps or 1
        self.broken = [False] * self.batch_size
        self.newest = [None] * self.batch_size
        self.stale = self.nonfinite = self.capped = 0
        self.cap = 2.0**125 / (self.batch_size * self.max_length)
        self.clear()

    def clear(self):
        self.rows = [[] for _ in range(self.batch_size)]
        self.first_key, self.adds = self.next_key, [0] * self.batch_size
        self.max_seen, self.sorted, self.updates = 1.0, [], 0

    @property
    def frames(self):
        return {frame.key: frame for lane in self.rows for frame in lane}

    def default_priority(self):
        if self.new_priority == "max_seen":
            return self.max_seen
        stored = [frame.priority for frame in self.not_ruled_out() if not frame.inherited]
        return max((p for p in stored if not self.is_capped(p)), default=1.0)

    def add(self, steps, priorities=None):
        """Both map environments to lists with an element for each step."""
        default = self.default_priority()
        for i, frames in steps.items():
            for time, fields in enumerate(frames):
                own = priorities is not None and self.accept(priorities[i][time])
                self.append(i, fields, abs(priorities[i][time]) if own else default)
                self.newest[i].inherited = not own and (
                    self.num_steps > 1 or self.windows == "transitions"
                )

    def append(self, i, fields, priority, boundary=False):
        key, last = self.first_key + self.adds[i] * self.batch_size + i, self.newest[i]
        self.newest[i] = Frame(
            key, self.adds[i], fields, priority, *self.place(i, fields, boundary)
        )
        self.newest[i].after_break = not last or self.broken[i]
        self.rows[i].append(self.newest[i])
        del self.rows[i][: -self.max_length]
        self.adds[i], self.broken[i] = self.adds[i] + 1, False

    def copy_from(self, source):
        for i, lane in enumerate(source.rows):
            for frame in lane:
                if frame is lane[0] or frame.after_break:
                    self.end_episodes([i])
                self.accept(frame.priority)
                self.append(i, frame.fields, frame.priority, frame.boundary)
            if lane and source.broken[i]:
                self.end_episodes([i])

    @property
    def next_key(self):
        return self.first_key + max(self.adds) * self.batch_size

    def place(self, lane, fields, boundary):
        last = self.newest[lane]
        if self.autoreset:
            first, terminal = False, fields["terminated"]
            end = terminal or fields["truncated"]
            boundary |= not end and bool(last and last.end and not last.episode.over)
        else:
            first, end = fields["step_type"] == FIRST, fields["next_step_type"] == LAST
            terminal, boundary = (
                end and not fields["discount"],
                fields["step_type"] == LAST and not end,
            )
        if last and not (first or last.episode.over or (last.end and not boundary)):
            episode, place = last.episode, last.place + 1
        else:
            self.end_episodes([lane])
            episode, place = Episode(), 0
        episode.over = end if self.autoreset == "same_step" else boundary
        return episode, place, boundary, end, terminal

    def end_episodes(self, rows):
        for lane in rows:
            self.broken[lane] = True
            if self.newest[lane]:
                self.newest[lane].episode.over = True

    def update(self, keys, errors):
        frames, winners = self.frames, {}
        for key, error in zip(keys, errors, strict=True):
            if key not in frames:
                self.stale += key != -1
            elif self.accept(error):
                winners[key] = max(winners.get(key, 0.0), abs(error))
        for key, priority in winners.items():
            frames[key].priority, frames[key].inherited = priority, False
        self.updates += 1
        if self.updates == self.rerank_period:
            self.rerank()

    def accept(self, error):
        if not math.isfinite(error):
            self.nonfinite += 1
        elif self.is_capped(abs(error)):
            self.capped += 1
        else:
            self.max_seen = max(self.max_seen, abs(error))
        return math.isfinite(error)

    def rerank(self):
        self.updates = 0
        self.sorted = [frame.priority for frame in self.not_ruled_out()]

    def not_ruled_out(self):
        """Returns the frames that start a window, or still may."""
        length = 2 if self.windows == "transitions" else self.num_steps
        return [w[0] for w in self.candidates(length) if len(w) < length or self.passes(w)]

    def raw_mass(self, priority):
        if self.prioritization == "rank":
            return (1 + sum(other > priority for other in self.sorted)) ** -self.alpha
        lap = self.prioritization == "lap"
        base = max(priority, self.min_priority) if lap else priority + self.epsilon
        return max(max(base, SMALLEST) ** self.alpha, SMALLEST) if base else 0.0

    def is_capped(self, priority):
        return self.raw_mass(priority) > self.cap

    def candidates(self, num_steps):
        return [
            lane[i : i + num_steps]
            for lane in self.rows
            for i, frame in enumerate(lane)
            if (frame.place if self.windows == "padded" else frame.id) % self.period == 0
        ]

    def passes(self, window):
        if self.windows == "any":
            return True
        own = [frame for frame in window if frame.episode is window[0].episode]
        if self.windows == "transitions":
            return window[0].terminal or (len(own) > 1 and not window[0].boundary)
        excused = self.windows == "padded" or (
            self.windows == "n_step" and any(f.terminal for f in own)
        )
        return not window[0].boundary and (excused or len(own) == len(window))

    def transition(self, key, n_step):
        """Returns the steps from a usable one on, and the frame after them or None."""
        usable, window = self.allowed(1), self.allowed(n_step + 1)[key]
        steps = list(itertools.takewhile(lambda frame: frame.key in usable, window[:n_step]))
        return steps, window[len(steps)] if window[len(steps) :] else None

    def has_frames(self, num_steps):
        if self.windows == "transitions":
            return any(self.rows)
        least = 1 if self.windows == "padded" and num_steps <= self.max_length else num_steps
        return max(map(len, self.rows)) >= least

    def allowed(self, num_steps):
        """Maps keys to windows. A padded one holds only its real frames."""
        if self.windows == "transitions":
            usable = {window[0].key for window in self.candidates(2) if self.passes(window)}
            windows = [w for w in self.candidates(num_steps) if w[0].key in usable]
            return {w[0].key: [f for f in w if f.episode is w[0].episode] for w in windows}
        padded = self.windows == "padded"
        return {
            window[0].key: [f for f in window if not padded or f.episode is window[0].episode]
            for window in self.candidates(num_steps)
            if len(window) == num_steps or (padded and window[0].episode.over)
            if self.passes(window) and self.has_frames(num_steps)
        }

    def masses(self, num_steps):
        masses = {key: self.raw_mass(w[0].priority) for key, w in self.allowed(num_steps).items()}
        return {key: min(mass, self.cap) for key, mass in masses.items() if mass}

    def probabilities(self, num_steps):
        masses = self.masses(num_steps)
        return {key: mass / sum(masses.values()) for key, mass in masses.items()}

    def weights(self, keys, num_steps, batched=True):
        probabilities, count = self.probabilities(num_steps), len(self.allowed(num_steps))
        beta = 0 if self.prioritization == "lap" else self.beta
        raw = {key: (count * p) ** -beta for key, p in probabilities.items()}
        weights = np.array([raw[key] for key in keys])
        if self.normalize == "buffer":
            return weights / max(raw.values())
        return weights / weights.max() if batched else weights
