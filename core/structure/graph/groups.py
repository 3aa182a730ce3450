"""Channels that must be kept or removed together, and how they lie along an axis of a tensor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from slimgate.core.structure.sites import Role

MOST_COPIES = 64  # One group may repeat so often along an axis.
_MOST_CUTS = 32  # Channels that are tied to themselves with a shift would fall apart into single ones.


class Member(NamedTuple):
    role: Role
    layer: str
    start: int
    length: int


@dataclass(eq=False)
class Group:
    """Named after the first layer that writes it. Wherever it lies, its `size` units share that stretch equally."""

    name: str
    size: int
    age: tuple[float, ...] = (math.inf,)
    summed: bool = False
    attention_macs: int = 0  # These are for one sample.
    pinned: str | None = None  # Why they must all stay.
    members: list[Member] = field(default_factory=list)
    # What it has become, with the share of each: another group, or two pieces.
    heirs: tuple[tuple["Group", Fraction], ...] = ()

    def layers(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def spread(self, length: int) -> Iterator["Part"]:
        if not self.heirs:
            yield Part(self, length)
        for heir, share in self.heirs:
            yield from heir.spread(int(share * length))

    def divide(self, share: Fraction) -> None:
        for number, (before, own) in enumerate([(Fraction(0), share), (share, 1 - share)]):
            members = [
                x._replace(start=x.start + int(before * x.length), length=int(own * x.length)) for x in self.members
            ]
            name, age, macs = self.name and f"{self.name}.part{number}", (*self.age, number), self.attention_macs
            piece = Group(name, int(own * self.size), age, self.summed, int(own * macs), self.pinned, members)
            self.heirs += ((piece, own),)

    def absorb(self, other: "Group") -> None:
        other.heirs = ((self, Fraction(1)),)
        self.members += other.members
        self.size = math.gcd(self.size, other.size)
        self.summed |= other.summed
        self.attention_macs += other.attention_macs
        self.pinned = self.pinned or other.pinned


class Part(NamedTuple):
    group: Group
    length: int  # Along the axis.


@dataclass(frozen=True)
class Flow:
    """The channels of a tensor: their axis, and the groups that lie along it. Its methods may divide and tie those."""

    axis: int
    first_parts: tuple[Part, ...]

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for group, length in self.first_parts for part in group.spread(length))

    @property
    def groups(self) -> list[Group]:
        return [part.group for part in self.parts]

    @property
    def length(self) -> int:
        return sum(part.length for part in self.first_parts)

    def on(self, axis: int) -> "Flow":
        return Flow(axis, self.parts)

    def enrol(self, role: Role, layer: str) -> None:
        for (group, length), start in zip(self.parts, self._edges(), strict=False):
            group.members.append(Member(role, layer, start, length))

    def pin(self, reason: str) -> None:
        for group in self.groups:
            group.pinned = group.pinned or reason

    def scaled(self, factor: Fraction | int) -> "Flow | None":
        """Gives the flow with `factor` places for each that it has.

        Channels that come to share a place become one unit.
        """
        if any(length * factor % 1 for _, length in self.parts):
            return None
        parts = tuple(Part(group, int(length * factor)) for group, length in self.parts)
        for group, length in parts:
            group.size = math.gcd(group.size, length)
        return Flow(self.axis, parts)

    def between(self, start: int, stop: int) -> "Flow | None":
        if not (self._cut(start) and self._cut(stop)):
            return None
        return Flow(self.axis, tuple(x for x, at in zip(self.parts, self._edges(), strict=False) if start <= at < stop))

    def folded(self, copies: int) -> "Flow | None":
        """The first of so many equal stretches, which all keep the same channels from now on."""
        if copies > MOST_COPIES:
            return None
        step = self.length // copies
        first, *others = (self.between(start, start + step) for start in range(0, self.length, step))
        return first if first and all(other and first.tie(other) for other in others) else None

    def tie(self, other: "Flow") -> bool:
        if self.length != other.length:
            return False
        for _ in range(_MOST_CUTS):
            if not (unshared := {*self._edges()} ^ {*other._edges()}):
                for place in range(len(self.parts)):
                    kept, merged = sorted((self.groups[place], other.groups[place]), key=lambda group: group.age)
                    if kept is not merged:
                        kept.absorb(merged)
                return True
            if not (self._cut(min(unshared)) and other._cut(min(unshared))):
                break
        return False

    def _edges(self) -> list[int]:
        return list(accumulate((length for _, length in self.parts), initial=0))

    def _cut(self, at: int) -> bool:
        """False if that place lies inside a unit."""
        for (group, length), start in zip(self.parts, self._edges(), strict=False):
            if start < at < start + length:
                if (share := Fraction(at - start, length)) * group.size % 1:
                    return False
                group.divide(share)
        return True
