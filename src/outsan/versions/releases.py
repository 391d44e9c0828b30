"""The table of transformers releases, and what to install for each. It needs the standard library alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from outsan.errors import OutsanTypeError, OutsanValueError


class Release(NamedTuple):
    """The last patch of a minor release, an accelerate that fits it, and the day the next came out."""

    transformers: str
    accelerate: str
    superseded: str | None


RELEASES = (
    Release("4.37.2", "0.26.1", "2024-02-21"),
    Release("4.38.2", "0.27.2", "2024-03-21"),
    Release("4.39.3", "0.28.0", "2024-04-18"),
    Release("4.40.2", "0.29.3", "2024-05-17"),
    Release("4.41.2", "0.30.1", "2024-06-27"),
    Release("4.42.4", "0.31.0", "2024-07-23"),
    Release("4.43.4", "0.32.1", "2024-08-06"),
    Release("4.44.2", "0.33.0", "2024-09-25"),
    Release("4.45.2", "0.34.2", "2024-10-24"),
    Release("4.46.3", "1.0.1", "2024-12-05"),
    Release("4.47.1", "1.2.1", "2025-01-10"),
    Release("4.48.3", "1.3.0", "2025-02-17"),
    Release("4.49.0", "1.4.0", "2025-03-21"),
    Release("4.50.3", "1.5.2", "2025-04-05"),
    Release("4.51.3", "1.6.0", "2025-05-20"),
    Release("4.52.4", "1.7.0", "2025-06-26"),
    Release("4.53.3", "1.8.1", "2025-07-25"),
    Release("4.54.1", "1.9.0", "2025-08-05"),
    Release("4.55.4", "1.10.0", "2025-08-29"),
    Release("4.56.2", "1.10.1", "2025-10-03"),
    Release("4.57.6", "1.11.0", "2026-01-26"),
    Release("5.0.0", "1.12.0", "2026-02-05"),
    Release("5.1.0", "1.12.0", "2026-02-16"),
    Release("5.2.0", "1.12.0", "2026-03-04"),
    Release("5.3.0", "1.13.0", "2026-03-27"),
    Release("5.4.0", "1.13.0", "2026-04-02"),
    Release("5.5.4", "1.13.0", "2026-04-22"),
    Release("5.6.2", "1.13.0", "2026-04-28"),
    Release("5.7.0", "1.13.0", "2026-05-05"),
    Release("5.8.1", "1.13.0", "2026-05-20"),
    Release("5.9.0", "1.13.0", "2026-06-03"),
    Release("5.10.4", "1.13.0", "2026-06-10"),
    Release("5.11.0", "1.14.0", "2026-06-12"),
    Release("5.12.1", "1.14.0", "2026-07-03"),
    Release("5.13.1", "1.14.0", "2026-07-15"),
    Release("5.14.1", "1.14.0", "2026-08-10"),
    Release("5.15.1", "1.14.0", "2026-08-26"),
    Release("5.16.1", "1.14.0", "2026-09-09"),
    Release("5.17.0", "1.15.0", "2026-09-30"),
    Release("5.18.0", "1.15.0", "2026-10-06"),
    Release("5.19.0", "1.15.0", "2026-10-15"),
    Release("5.20.2", "1.15.0", "2026-10-26"),
    Release("5.21.1", "1.15.0", "2026-10-29"),
    Release("5.22.2", "1.15.0", "2026-11-13"),
    Release("5.23.0", "1.16.0", "2026-11-21"),
    Release("5.24.1", "1.16.0", "2026-12-01"),
    Release("5.25.1", "1.16.0", "2026-12-04"),
    Release("5.26.0", "1.16.0", "2026-12-07"),
    Release("5.27.1", "1.16.0", None),
)


def pins(version: str) -> list[str]:
    """The requirements that install a release of transformers with an accelerate that fits it.

    Args:
        version: `"4.47.0"` is that patch. `"4.47"` is the patch in outsan's table, or the newest patch of a
            release that is newer than the table.

    Returns:
        Requirements for pip or uv, such as `["transformers==4.47.1", "accelerate==1.2.1"]`.
    """
    release = lookup(version)
    is_minor = version.count(".") == 1
    if release is None:
        wanted = f"{version}.*" if is_minor else version
        return [f"transformers=={wanted}", f"accelerate>={RELEASES[-1].accelerate}"]
    # transformers took up NumPy 2 in 4.43, and accelerate in 0.34.
    numpy = ["numpy<2"] if numbers(release.accelerate) < (0, 34) else []
    patch = release.transformers if is_minor else version
    return [f"transformers=={patch}", f"accelerate=={release.accelerate}", *numpy]


def pinned(version: str) -> str:
    """The version that `pins` installs, as far as the table knows it."""
    return pins(version)[0].removeprefix("transformers==").removesuffix(".*")


def lookup(version: str) -> Release | None:
    """The table's row for the minor release of `version`, or None if that is newer than the table."""
    if not isinstance(version, str):
        raise OutsanTypeError(
            f"The version is {version!r}. Pass a string, such as '4.50': as a number, 4.50 is 4.5."
        )
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+((a|b|rc|\.post|\.dev)[0-9]+)?)?", version):
        raise OutsanValueError(f"{version!r} is not a version of transformers. Write it as 4.47 or 4.47.1.")
    minor = numbers(version)[:2]
    if minor > numbers(RELEASES[-1].transformers)[:2]:
        return None
    for release in RELEASES:
        if numbers(release.transformers)[:2] == minor:
            return release
    if minor < numbers(RELEASES[0].transformers)[:2]:
        raise OutsanValueError(f"transformers {version} is too old: outsan supports 4.37 and later.")
    raise OutsanValueError(f"There is no transformers {version}. Name a release, such as 4.57 or 5.0.")


def between(start: str, end: str) -> list[str]:
    """The last patch of each minor release strictly between those of two versions, from `start` to `end`."""
    low, high = sorted([numbers(start)[:2], numbers(end)[:2]])
    found = [each.transformers for each in RELEASES if low < numbers(each.transformers)[:2] < high]
    major, last = numbers(RELEASES[-1].transformers)[:2]
    if high[0] == major:  # Minor releases are numbered without gaps, so these exist too.
        found += [f"{major}.{minor}" for minor in range(last + 1, high[1]) if low < (major, minor)]
    return found if numbers(start) < numbers(end) else found[::-1]


def numbers(version: str) -> tuple[int, ...]:
    """The major, minor and patch numbers of a version, by which it sorts."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:3]))
