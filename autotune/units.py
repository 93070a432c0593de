"""Sizes and durations as people type and read them."""

import re

GIB = 2**30

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = r"(\d+(?:\.\d+)?)\s*(ms|sec|min|[smhd])\s*"


def parse_seconds(text: str) -> float:
    """Read `90s`, `250ms`, `8h` or `1h30m`. A bare number could mean any of them, so it is refused."""
    typed = text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION})+", typed):
        raise ValueError(f"{text!r} is not a duration; give a unit, as in 250ms, 90s, 45m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION, typed))


def parse_count(value: object) -> int:
    """Read a number as vLLM does: `32k` is 32,000 and `32K` is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(value).strip())
    if not match or not (match[2] or float(match[1]).is_integer()):
        raise ValueError(f"{value!r} is not a count; write it as 32768, 32K (32,768) or 32k (32,000)")
    number, suffix = match.groups()
    power = " kmgt".index(suffix.lower() or " ")
    return int(float(number) * (1024 if suffix.isupper() else 1000) ** power)


def parse_bytes(text: str) -> int:
    """Read `512MiB`, `1.5G` (both binary) or `2GB` (decimal)."""
    if text.strip() == "0":
        return 0
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])(ib|i|b|)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; give a unit, as in 512MiB or 1.5GiB")
    number, prefix, ending = match.groups()
    return int(float(number) * (1000 if ending == "b" else 1024) ** " kmgt".index(prefix))


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_budget(seconds: float) -> str:
    """The duration as it would be typed after --budget."""
    hours, rest = divmod(round(seconds), 3600)
    return "".join(f"{count}{unit}" for count, unit in zip((hours, *divmod(rest, 60)), "hms", strict=True) if count)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def format_figure(figure: float) -> str:
    return f"{figure:,.{0 if figure >= 100 else 1}f}"
