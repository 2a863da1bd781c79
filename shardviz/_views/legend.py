"""How devices are coloured and named within one view."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardviz._core import words
from shardviz._core.placement import DeviceMesh

# Light enough for dark labels, so that one set of colours serves both themes.
PALETTE = (
    *("#7fb1e3", "#f9ab5c", "#86ca78", "#c9a0dc", "#76d3cb", "#f2d45f", "#f28e8e", "#c8a688"),
    *("#bcd8f5", "#fdd5a8", "#c4e8b4", "#e6cdf0", "#bdece6", "#b9bd5a", "#f9c4d8", "#a3a6f0"),
)
NEUTRAL = "#c3c8d0"
INK = "#1b1e24"
_HEAT_RAMP = ((253, 244, 222), (251, 200, 140), (238, 122, 92))
_MAX_STRIPES = 4


def heat_color(share: float) -> str:
    """A colour from pale at 0 to hot at 1."""
    position = min(max(share, 0), 1) * (len(_HEAT_RAMP) - 1)
    step = min(int(position), len(_HEAT_RAMP) - 2)
    pairs = zip(_HEAT_RAMP[step], _HEAT_RAMP[step + 1], strict=True)
    return _hex([low + (high - low) * (position - step) for low, high in pairs])


def _hex(channels: Sequence[float]) -> str:
    return "#" + "".join(f"{round(channel):02x}" for channel in channels)


@lru_cache(maxsize=4096)
def _coordinate_color(hue: float, shade: float) -> str:
    rgb = colorsys.hls_to_rgb((0.58 + 0.85 * hue) % 1, 0.86 - 0.2 * shade, 0.62)
    return _hex([255 * channel for channel in rgb])


def device_label(ids: Sequence[int], most: int = 4) -> str:
    """Sorted ids as "0,4", "0–3" or "0,8,…,248"."""
    first, last = ids[0], ids[-1]
    if len(ids) <= 2 or (len(ids) <= most and last - first >= len(ids)):
        return ",".join(map(str, ids))
    step = ids[1] - first
    if step > 1 and list(ids) == list(range(first, last + 1, step)):
        return f"{first},{first + step},…,{last}"
    return words.ranges(ids, most=most)


class Legend:
    """Gives each device of a view a slot: its place in the main mesh, and then in the others."""

    def __init__(self, meshes: Sequence[DeviceMesh]) -> None:
        self.meshes = tuple(meshes)
        self._slots: dict[str, dict[int, int]] = {}
        self.size = 0
        for mesh in meshes:
            known = self._slots.setdefault(mesh.platform, {})
            new = [number for number in mesh.ids if number not in known] if known else mesh.ids
            known.update(zip(new, range(self.size, self.size + len(new)), strict=True))
            self.size += len(new)
        self.is_large = self.size > len(PALETTE)
        split = [size for _, size in meshes[0].axes if size > 1] if meshes else []
        self._row_length = split[-1] if split else 1
        self._colors = {} if self.is_large else self._palette_colors()

    def _palette_colors(self) -> dict[tuple[str, int], str]:
        devices = sorted((platform, n) for platform, known in self._slots.items() for n in known)
        # By id where that is possible, so that a device keeps its colour from view to view.
        if len(self._slots) == 1 and devices[-1][1] < len(PALETTE):
            return {device: PALETTE[device[1]] for device in devices}
        return dict(zip(devices, PALETTE, strict=False))

    def color(self, platform: str, number: int) -> str:
        """Past 16 devices, the last mesh axis sets the hue and the others the shade."""
        if not self.is_large:
            return self._colors[platform, number]
        row, column = divmod(self._slots[platform][number], self._row_length)
        last_row = (self.size - 1) // self._row_length
        return _coordinate_color(column / self._row_length, row / last_row if last_row else 0.7)

    def stripes(self, platform: str, ids: Sequence[int]) -> tuple[str, ...]:
        shown = ids[:: -(-len(ids) // _MAX_STRIPES)]
        return tuple(self.color(platform, number) for number in shown)

    def slots(self, platform: str, ids: Sequence[int]) -> str:
        """The devices as the script reads them: "3", or "0+2*1+32*8" for a block of the mesh.

        That is a first slot, then how many steps of what size along each axis. A set that is no
        such block is written as several, parted by spaces.
        """
        slots = np.array(sorted(map(self._slots[platform].__getitem__, ids)))
        steps = _steps(slots)
        if steps is not None:
            return f"{slots[0]}{steps}"
        runs = words.runs(slots.tolist())
        return " ".join(f"{first}+{last - first + 1}*1" for first, last in runs)


def _steps(slots: NDArray[np.int64]) -> str | None:
    if len(slots) == 1:
        return ""
    gaps = np.diff(slots)
    count = int(np.argmax(np.append(gaps, 0) != gaps[0])) + 1
    if len(slots) % count or (np.diff(slots.reshape(-1, count)) != gaps[0]).any():
        return None
    outer = _steps(slots[::count])
    return None if outer is None else f"+{count}*{gaps[0]}{outer}"
