"""Users' text, and amounts of time and work, as they are shown."""

_UNITS = ("days", 86400), ("h", 3600), ("min", 60)


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot break a line or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    unit, size = next((pair for pair in _UNITS if seconds >= 1.5 * pair[1]), ("s", 1))
    amount = max(seconds, 0) / size
    return f"{amount:,.{int(amount < 9.95)}f} {unit}"


def outlook(calls: float | None, seconds: float | None) -> str:
    """Such as "about 340 more evaluations, 12 min"; empty if none are known to be left."""
    if not calls:
        return ""
    count = max(float(f"{calls:.2g}"), 1)
    words = f"about {count:,.0f} more evaluation{'s' * (count >= 1.5)}"
    return words if seconds is None else f"{words}, {duration(seconds)}"
