"""The user's own file, with only the tuned values changed.

Each change is tried as a small edit of the text, in every place and style that could be right, and is kept
only if the file then reads as exactly the launch that was wanted. So one method serves every kind of file,
and none can come out meaning something else.
"""

import itertools
import json
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from autotune.errors import InputError
from autotune.launch.flags import SHORT_FLAGS, render_flag
from autotune.launch.launch import Launch

_VALUE = (
    r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\"(?:[^"\\]|\\[^"])*\\"|\$\(\(.*?\)\)|[^\s'",\]\\)]|,(?=\w)|(?<=\w)\)(?=\S))+"""
)
_MORE_NUMBERS = r"""(?:(?:[ \t]+|,\s*|\n\s*- )["']?\d+["']?(?![\w>]))*"""
_MOST_ATTEMPTS = 600

Read = Callable[[str], Launch]
"""A function from a file's text to the launch that it holds."""


def rewrite_source(raw: str, read: Read, args: dict[str, Any], env: dict[str, str | None]) -> str:
    """The file's text with these flags and variables set. None removes one."""
    text = as_read(raw)
    launch = read(text)
    # Removals first: a flag may exclude the one that replaces it.
    for name, value in sorted(args.items(), key=lambda item: item[1] is not None):
        wanted = launch.but(args={k: v for k, v in (launch.args | {name: value}).items() if v is not None})
        text, launch = (
            _first_that_reads_as(wanted, _flag_edits(text, launch, name, value), read, f"--{name}"),
            wanted,
        )
    for name, given in env.items():
        wanted = launch.but(env={k: v for k, v in (launch.env | {name: given}).items() if v is not None})
        text, launch = (_first_that_reads_as(wanted, _variable_edits(text, name, given), read, name), wanted)
    return "\ufeff" * raw.startswith("\ufeff") + (text.replace("\n", "\r\n") if "\r\n" in raw else text)


def as_read(raw: str) -> str:
    return raw.removeprefix("\ufeff").replace("\r\n", "\n")


def _first_that_reads_as(wanted: Launch, edits: Iterator[str], read: Read, what: str) -> str:
    for text in itertools.islice(edits, _MOST_ATTEMPTS):
        try:
            launch = read(text)
        except InputError:
            continue
        if (launch.model, launch.args, launch.env, launch.command) == (
            wanted.model,
            wanted.args,
            wanted.env,
            wanted.command,
        ):
            return text
    raise InputError(
        f"The launch file has no place where {what} can safely be changed. Use --format shell, yaml or compose."
    )


def _spellings(name: str) -> str:
    shorts = [f"-{short}" for short, full in SHORT_FLAGS.items() if full == name]
    return "(?<![\\w-])(?:" + "|".join(["--(?:no[-_])?" + name.replace("-", "[-_]"), *shorts]) + ")(?![\\w-])"


def _quotings(word: str) -> list[str]:
    """The word as a shell, YAML, or a shell inside double quotes would need it."""
    quoted = shlex.quote(word)
    return list(dict.fromkeys([quoted, json.dumps(word), quoted.replace('"', '\\"')]))


def _flag_edits(text: str, launch: Launch, name: str, value: Any) -> Iterator[str]:
    yield text
    words = [] if value is None else render_flag(name, value)
    if len(words) == 2:
        # The value alone, wherever it stands after its flag. Quotes that it had are kept.
        gap = r"""(?:=|["']?(?:[ \t]+|[ \t]*\\\n\s*|,\s*|[ \t]*\n\s*-[ \t]+))"""
        for match in re.finditer(f"{_spellings(name)}{gap}({_VALUE})", text):
            quote = match[1][0] if match[1][0] in "'\"" else ""
            for spelled in [quote + words[1] + quote, *_quotings(words[1])]:
                yield text[: match.start(1)] + spelled + text[match.end(1) :]
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        for match in re.finditer(rf"^ *{name.replace('-', '[-_]')}: +({_VALUE})", text, re.MULTILINE):
            yield text[: match.start(1)] + str(value) + text[match.end(1) :]
    for base in _removals(text, name) if name in launch.args else [text]:
        yield from _insertions(base, launch.model, name, value) if words else [base]
    if words:
        # The last mention of a flag wins, so one that cannot be edited can still be overruled.
        yield from _insertions(text, launch.model, name, value)


def _removals(text: str, name: str) -> Iterator[str]:
    flag = f"""["']?{_spellings(name)}(?:\\.[\\w.]+)?"""
    inline = f"{flag}(?:(?:=| +)(?!-[A-Za-z-]|[#>&|]){_VALUE}{_MORE_NUMBERS})?"
    patterns = [
        rf"^ *(?:no-)?{name.replace('-', '[-_]')}:.*\n(?:(?: +\S|- ).*\n)*",
        rf"^[ \t]*- +{flag}.*\n(?:[ \t]*- +(?![\"']?-[A-Za-z-]).*\n)*",
        rf"^[ \t]*{inline}[ \t]*\\\n",
        rf"[ \t]*\\\n[ \t]*{inline}(?=[ \t]*(?:[#>&|;].*)?$)",
        rf"^[ \t]*{inline}[ \t]*\n",
        rf",\s*{flag}(?:=[^\"']*)?[\"']?(?:,\s*(?![\"']?-[A-Za-z-]){_VALUE})*",
        rf"[ \t]*(?<![\"']){inline}",
    ]
    ended = text if text.endswith("\n") else text + "\n"
    for pattern in patterns:
        matches = list(re.finditer(pattern, ended, re.MULTILINE))
        yield from (ended[: match.start()] + ended[match.end() :] for match in reversed(matches))
        if len(matches) > 1:
            yield re.sub(pattern, "", ended, flags=re.MULTILINE)


def _insertions(text: str, model: str, name: str, value: Any) -> Iterator[str]:
    flag, *values = words = render_flag(name, value)
    if re.search(r"^model:", text, re.MULTILINE):
        spelled = json.dumps(value is False or value).strip('"' if re.fullmatch(r"\w{4,}|fp8", str(value)) else "")
        yield f"{text.rstrip()}\n{flag[2:]}: {spelled}\n"
    # After the last flag, or failing that an earlier one, or the model.
    any_flag = rf"(?<![\w-])--?[A-Za-z][\w.-]*(?:(?:=| +)(?!-[A-Za-z-]|[#&|]|\d?>){_VALUE}{_MORE_NUMBERS})?"
    anchor = rf"{any_flag}|{re.escape(model)}|\$\{{?\w*MODEL\w*\}}?\"?"
    for match in reversed(list(re.finditer(anchor, text))):
        start, end = text.rfind("\n", 0, match.start()) + 1, match.end()
        before = text[start : match.start()]
        if before.lstrip().startswith("#"):
            continue
        if item := re.fullmatch(r"""([ \t]*- +)["']?""", before):
            # In a YAML list, go past the flag's own values.
            rest = re.compile(rf""".*(?:\n{item[1]}(?!["']?-[A-Za-z-]).*)*""").match(text, end)
            lines = [word if word == flag else f"'{word}'" if '"' in word else json.dumps(word) for word in words]
            end = rest.end() if rest else end
            yield text[:end] + "".join(f"\n{item[1]}{line}" for line in lines) + text[end:]
        elif re.search(r"""[\[,]\s*["']?$""", text[: match.start()]) and (close := text.find("]", end)) > 0:
            yield (text[:close].rstrip(", \n") + "".join(f", {json.dumps(word)}" for word in words) + text[close:])
        gaps = [f"\n{before}", f" \\\n{before}"] if not before.strip() else []
        if text[:start].endswith("\\\n"):
            gaps = gaps[1:]
        for gap, style in itertools.product([*gaps, " "], range(3)):
            spelled = " ".join([flag, *((_quotings(word) * 3)[style] for word in values)])
            yield text[:end] + gap + spelled + text[end:]


def _variable_edits(text: str, name: str, value: str | None) -> Iterator[str]:
    yield text
    if value is None:
        for pattern in (
            rf"^.*\b{name}\b.*\n(?: *value:.*\n)?",
            rf"(?:(?:-e|--env)[ =])?[\"']?\b{name}={_VALUE}[\"']? ?",
        ):
            yield from (text[: m.start()] + text[m.end() :] for m in re.finditer(pattern, text, re.MULTILINE))
        return
    for match in re.finditer(rf"\b{name}(?:=|: +|\s+value: +)({_VALUE})", text):
        yield from (text[: match.start(1)] + spelled + text[match.end(1) :] for spelled in _quotings(value)[::-1])
    assignment, quoted = f"{name}={shlex.quote(value)}", json.dumps(value)
    places = [
        (r"\b(?:docker|podman) run", f" -e {assignment}"),
        (r"^\[(?:Service|Container)\]", f"\nEnvironment={assignment}"),
        (r"^ *environment:.*(?=\n( +)-)", f"\n\t- {name}={value}"),
        (r"^ *environment:.*(?=\n( +))", f"\n\t{name}: {quoted}"),
        (r"^ *env:.*(?=\n( +)-)", f"\n\t- name: {name}\n\t  value: {quoted}"),
        (r"^( +)image:.*", f"\n\tenvironment:\n\t  {name}: {quoted}"),
        (r"^( +)image:.*", f"\n\tenv:\n\t  - name: {name}\n\t    value: {quoted}"),
        (r"^(?=([ \t]*)[^#\n]*(?:vllm|VLLM))", f"\texport {assignment}\n"),
        (r"\A(?:#.*\n)*", f"export {assignment}\n"),
    ]
    for pattern, addition in places:
        for match in reversed(list(re.finditer(pattern, text, re.MULTILINE))):
            yield (
                text[: match.end()] + addition.replace("\t", match[1] if match.re.groups else "") + text[match.end() :]
            )
