"""The commands whose effect follows from the file alone: bash's builtins, and a few programs such as `dirname`."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from autotune.launch.shell.conditions import status_of
from autotune.launch.shell.process import Process
from autotune.launch.shell.scanner import NAME
from autotune.launch.shell.state import Uncounted, Variable

CHANGING = {
    *("cd", "pushd", "popd", "set", "shift", "unset", "export", "declare", "typeset", "local", "readonly", "let"),
    *("read", "mapfile", "readarray", "getopts", "printf", "trap", "shopt", "enable", "wait", "kill"),
    *("exit", "return", "break", "continue", "exec", "eval", "source", ".", "command", "builtin"),
}
"""The builtins that can change the shell's state or its way through the script."""
_OPTIONS = {"errexit": "e", "nounset": "u", "allexport": "a", "noglob": "f", "pipefail": "pipefail"}
_IDLE_OPTIONS = ("x", "v", "m", "E", "T", "h", "H", "xtrace", "verbose", "monitor", "errtrace", "functrace", "history")
_IDLE_SHOPTS = ("extglob", "globstar", "dotglob", "huponexit", "checkwinsize", "histappend")


class Assigned(NamedTuple):
    """An argument of `export` and its kin, once it has been expanded."""

    name: str
    value: str | tuple[str, ...] | None
    appends: bool = False


class NoBuiltinError(Exception):
    """The command is a program, whose status and output are not known."""


def run_builtin(words: list[str], process: Process) -> int | None:
    """Run a builtin and return its exit status, or None if only really running it would tell."""
    state = process.state
    match words:
        case ["true" | ":" | "false" | "sleep", *_]:
            return int(words[0] == "false")
        case ["cd" | "pushd" | "popd", *rest]:
            return _change_folder(words[0], [word for word in rest if word not in ("--", "-L", "-P")], process)
        case ["set", *options]:
            _set(options, process)
        case ["shift", *count]:
            return _shift("".join(count) or "1", process)
        case ["unset", *names]:
            _unset(names, process)
        case ["let", *expressions] if expressions:
            value = [process.calculate(expression) for expression in expressions][-1]
            return status_of(None if value is None else bool(value))
        case ["getopts", _, name] if not state.parameters:
            process.assign(name, "?")
            process.assign("OPTIND", "1")
            return 1
        case ["printf", "-v", name, *rest]:
            name, text = _assigned(name, process).name, _formatted(rest)
            process.assign(name, process.unknown("printf sets this value") if text is None else text)
        case ["read" | "mapfile" | "readarray" | "getopts" | "wait", *rest]:
            _read(words[0], rest, process)
            return None
        case ["trap", *rest]:
            _trap([word for word in rest if word != "--"], process)
        case ["shopt", "-s", *names] | ["enable", *names] if not set(names) <= {*_IDLE_SHOPTS}:
            process.reading.refuse(process.line, f"this `{words[0]}` changes how bash reads the script. Remove it.")
        case ["exit" | "return" | "break" | "continue", *rest]:
            _jump(words[0], "".join(rest[:1]), process)
            return state.status
        case ["conda" | "mamba" | "micromamba", "activate", name]:
            activate_conda(state.conda_root, name, process)
        case ["deactivate"] | ["conda" | "mamba" | "micromamba", "deactivate"]:
            state.activate = ""
        case ["module", "load" | "add", *modules]:
            names_shown = process.reading.in_empty_environment(" ".join(modules)) or "some"
            process.reading.notice(
                process.line, f"the modules are not loaded: {names_shown}. Load them before autotune."
            )
            return None
        case _:
            process.print(_output(words, process))
    return 0


def declare(keyword: str, arguments: Sequence[str | Assigned], process: Process) -> int:
    """Run `export`, `declare`, `typeset`, `local` or `readonly`, and return its exit status."""
    state, reading = process.state, process.reading
    options = [word for word in arguments if isinstance(word, str) and word[:1] in ("-", "+")]
    on, off = ({letter for word in options if word[0] == sign for letter in word[1:]} for sign in "-+")
    if on & set("pfF"):
        process.print(process.unknown(f"{keyword} runs a command"))
        return 0
    if (on | off) - set("-agnrxAlu") or ("n" in on and keyword != "export"):
        reading.refuse(process.line, f"`{keyword} {' '.join(options)}` is not followed. Use plain variables.")
    if keyword == "local" and len(state.scopes) == 1:
        return 1
    for name, value, appends in (_assigned(word, process) for word in arguments if word not in options):
        is_local = keyword not in ("export", "readonly") and len(state.scopes) > 1
        if "g" in on and state.scope_of(name) is not state.scopes[0]:
            reading.refuse(process.line, f"{name} is both local and global here. Rename one of the two.")
        if is_local and "g" not in on and name not in state.scopes[-1]:
            outer = state.variable(name)
            state.scopes[-1][name] = Variable(None, outer.exported, readonly=outer.readonly)
        if value is not None:
            process.assign(name, value, appends)
        variable, scope = state.variable(name), state.scope_of(name)
        if name in scope or process.is_left_to_environment(name):
            unexports = "x" in off or "n" in on
            exported = not unexports and (keyword == "export" or "x" in on or variable.exported)
            opaque = variable.opaque or bool(on & set("Alu"))
            values = (process.unknown(f"`{keyword}` gives {name} an attribute"),) if opaque else variable.values
            readonly = variable.readonly or keyword == "readonly" or "r" in on
            array = variable.array or bool(on & set("aA") and keyword != "export")
            scope[name] = Variable(values, exported, array, readonly, opaque)
    return 0


def activate_conda(root: str, name: str, process: Process) -> None:
    prefix = name if "/" in name or not root else root if name == "base" else f"{root}/envs/{name}"
    process.state.activate = f"conda:{prefix}"


def _assigned(argument: str | Assigned, process: Process) -> Assigned:
    if isinstance(argument, Assigned):
        return argument
    name, equals, value = argument.partition("=")
    process.reading.known(argument if isinstance(argument, Uncounted) else name)
    if not re.fullmatch(NAME, name) or value.startswith("("):
        process.reading.refuse(process.line, f"{name[:60]!r} is no variable that can be set like this. Mend that.")
    return Assigned(name, value if equals else None)


def _unset(names: list[str], process: Process) -> None:
    state = process.state
    for name in (process.reading.known(name) for name in names if name[:1] != "-"):
        scope, (array, subscript, _) = state.scope_of(name), name.partition("[")
        if subscript:
            process.forget(array, f"an element of {array} is removed")
        elif "-f" in names or (name not in scope and name in state.functions and "-v" not in names):
            state.functions = {other: body for other, body in state.functions.items() if other != name}
        elif state.variable(name).readonly:
            process.reading.refuse(process.line, f"{name} is read-only, so bash fails here. Remove this `unset`.")
        elif scope is state.scopes[-1] or scope is state.scopes[0]:
            scope[name] = Variable(None)
        else:
            # Unsetting a caller's local variable shows the one that it hid.
            del scope[name]


def _set(words: list[str], process: Process) -> None:
    state, rest = process.state, list(words)
    while rest and re.fullmatch(r"[-+]\w+", rest[0]):
        sign, *letters = list(rest.pop(0))
        for option in (rest.pop(0) if letter == "o" and rest else letter for letter in letters):
            if (name := _OPTIONS.get(option, option)) in _OPTIONS.values():
                state.options = state.options | {name} if sign == "-" else state.options - {name}
            elif option not in _IDLE_OPTIONS:
                process.reading.refuse(process.line, "this option of `set` is not followed. Remove it.")
    if rest and rest[0] != "--" and ("\0" in rest[0][:1] or rest[0] in ("-", "+")):
        process.reading.refuse(process.line, "these arguments of `set` may be options. Put -- before them.")
    if rest:
        state.parameters = tuple(rest[rest[0] == "--" :])


def _shift(count: str, process: Process) -> int | None:
    state = process.state
    if not re.fullmatch("[0-9]{1,6}", count) or any(isinstance(w, Uncounted) for w in state.parameters[: int(count)]):
        state.parameters = (process.unknown("the arguments after this `shift` cannot be worked out"),)
        return None
    if int(count) > len(state.parameters):
        return 1
    state.parameters = state.parameters[int(count) :]
    return 0


def _jump(keyword: str, argument: str, process: Process) -> None:
    number = int(argument) if re.fullmatch("[0-9]{1,6}", argument) else None
    status = process.state.status if not argument else None if number is None else number % 256
    if keyword == "exit":
        process.jump(process.exits, status)
    elif keyword == "return" and process.returns is not None:
        process.jump(process.returns, status)
    elif keyword != "return" and process.loops and (number or not argument):
        process.jump(process.loops[-min(number or 1, len(process.loops))][keyword == "continue"], 0)
    else:
        process.reading.refuse(
            process.line, f"this `{keyword}` has no function or loop that it could leave. Mend that."
        )


def _read(command: str, words: list[str], process: Process) -> None:
    """Mark the variables that `read` or its kin sets as unknown. Any word may name one, except an option's value."""
    implied = {"read": ["REPLY"], "getopts": ["OPTARG", "OPTIND"], "wait": []}.get(command, ["MAPFILE"])
    after = zip(["", *words], words, strict=False)
    named = [word for before, word in after if not re.fullmatch(r"-\w*[dinNptu]", before) or command != "read"]
    for name in [*implied, *(named[1:2] if command == "getopts" else named * (command != "wait" or "-p" in words))]:
        if re.fullmatch(NAME, process.reading.known(name)) and (
            command[0] == "m" or "array" in command or "-a" in words
        ):
            process.assign(name, ())
        process.forget(name.partition("[")[0], f"{name} is read from input")


def _trap(words: list[str], process: Process) -> None:
    action, *names = words or [""]
    signals = {"EXIT" if name == "0" else name.upper().removeprefix("SIG") for name in names or [action]}
    if signals & {"DEBUG", "RETURN"} or "\0" in "".join(names):
        process.reading.refuse(process.line, "this trap runs between other commands, which is not followed. Remove it.")
    kept = {trap for trap in process.state.traps if trap[0] not in signals}
    process.state.traps = frozenset(kept | {(signal, action) for signal in signals if names and action.strip("-")})


def _change_folder(command: str, arguments: list[str], process: Process) -> int | None:
    state = process.state
    if process.scope.container:
        return None
    if command == "popd" and state.folders[1:] and not arguments:
        state.folders = state.folders[:-1]
        return 0
    if command == "cd" and not arguments:
        arguments = list(process.lookup("HOME") or ())
    is_plain = command != "popd" and len(arguments) == 1 and arguments[0][:1] not in ("-", "+")
    folder = process.path(arguments[0]) if is_plain else process.unknown(f"this `{command}` is not followed")
    state.folders = (*state.folders[: None if command == "pushd" else -1], folder)
    if command != "cd":
        process.print(process.unknown(f"{command} runs a command"))
    # One that is not here is still the launch's folder: it may be made first, or be on another machine.
    return 0 if "\0" not in folder and os.path.isdir(folder) else None


def _output(words: list[str], process: Process) -> str:
    unknown = process.unknown(f"{words[0]} prints what cannot be worked out")
    match words:
        case ["echo", *text]:
            options = ""
            while text and re.fullmatch("-[neE]+", text[0]):
                options += text.pop(0)
            line = " ".join(text)
            return unknown if "e" in options and "\\" in line else line + "\n" * ("n" not in options)
        case ["printf", *rest]:
            return unknown if (formatted := _formatted(rest)) is None else formatted
    if any("\0" in word for word in words):
        raise NoBuiltinError
    on_host = not process.scope.container and "\0" not in process.path(".")
    match [word for word in words if word != "--"]:
        case ["dirname", path] if path[:1] != "-":
            return (
                os.path.dirname(path.rstrip("/") or path[:1]).rstrip("/") or "/" * path.startswith("/") or "."
            ) + "\n"
        case ["basename", path, *suffix] if path[:1] != "-" and len(suffix) < 2:
            name = os.path.basename(path.rstrip("/")) or path[:1]
            return (name.removesuffix("".join(suffix)) or name) + "\n"
        case ["pwd"] | ["pwd", "-L"] if on_host:
            return process.path(".") + "\n"
        case ["pwd", "-P" as path] | ["realpath", path] | ["readlink", "-f", path] if on_host:
            return os.path.realpath(os.path.join(process.path("."), "." if words[0] == "pwd" else path)) + "\n"
        case ["id", "-u" | "-g" as which] if on_host:
            return f"{os.getuid() if which == '-u' else os.getgid()}\n"
    raise NoBuiltinError


def _formatted(words: list[str]) -> str | None:
    """What `printf` prints, for a format of plain text, `\\n` and `%s`."""
    form, *values = words[words[:1] == ["--"] :] or ["-"]
    if re.search(r"^-|%(?!s)|\\(?!n)|\0", form) or len(form) * len(values) > 2**16:
        return None
    first, *others = form.replace("\\n", "\n").split("%s")
    if any(isinstance(value, Uncounted) for value in values):
        return None
    rounds = range(0, max(len(values), 1), len(others)) if others else [0]
    padded = [*values, *[""] * len(others)]
    return "".join(first + "".join(padded[at + n] + text for n, text in enumerate(others)) for at in rounds)
