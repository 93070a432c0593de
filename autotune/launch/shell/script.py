"""Following a shell script to the server that it starts, without running it."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.launch.read_command import read_command
from autotune.launch.reading import Reading, Scope
from autotune.launch.shell import tree
from autotune.launch.shell.builtins import CHANGING, Assigned, NoBuiltinError, activate_conda, declare, run_builtin
from autotune.launch.shell.conditions import NUMERIC, status_of, test_status
from autotune.launch.shell.expansion import has_braces
from autotune.launch.shell.flow import Flow
from autotune.launch.shell.parser import DECLARATIONS, parse
from autotune.launch.shell.process import Process
from autotune.launch.shell.scanner import ShellSyntaxError
from autotune.launch.shell.state import Uncounted, Variable

# They prepare a login or a tool, and hold nothing about the launch.
_PROFILES = re.compile(r"\.?(bashrc|zshrc|bash_profile|profile)|conda\.sh|mamba\.sh|activate")
_CUT_SHORT = (
    "the command is cut short: bash ends it at a comment, a blank line, or a missing or spaced backslash. Mend that."
)
_Place = tuple[int, str]
"""A test's identity: its line and its text."""


def read_script(text: str, parameters: Sequence[str], scope: Scope, reading: Reading, path: str, line: int) -> None:
    """Add the script's servers to `reading.found`. With `line`, all of the text counts as that line of the file.

    A script may stop for want of a variable or an argument that its user always gives. Such a test is then taken as
    undecided, and the script is followed again.
    """
    body, servers, doubted = _parsed(text, line, reading), len(reading.found), set[_Place]()
    while True:
        script = _Script(Process(reading, scope, parameters, path), text, doubted)
        with reading.nested(scope.line):
            script.run(body)
        if len(reading.found) > servers or script.process.running or script.last_assumed is None:
            break
        doubted.add(script.last_assumed)
    if len(reading.found) == servers and not script.process.running and not line:
        reading.notice(script.process.line, "the script ends here.")
    for place in sorted(doubted) * (len(reading.found) > servers):
        reading.notice(place[0], "in an empty environment the script would stop at this test. It is taken to pass.")


def _parsed(text: str, line: int, reading: Reading) -> tree.Sequence:
    reading.spend(line or 1, min(len(text), 50_000) / 10 if line else 0)
    try:
        return parse(text, line)
    except ShellSyntaxError as error:
        reading.refuse(error.line, f"{error}.")


class _Script(Flow):
    def __init__(self, process: Process, text: str, doubted: set[_Place]) -> None:
        super().__init__(process)
        self._text, self._own, self._doubted = text, True, doubted
        """`_own` says whether the script's own text is running, and not sourced or evaluated text."""
        self.last_assumed: _Place | None = None
        """The last test, if it was decided by taking the environment as empty."""
        self._input: str | None = None
        """What a here-document gives the command in progress to read."""
        self._sought = set[str]()
        """The files that the script has tested for, and so can do without."""
        self._in_trap = False

    def run_all(self, items: tuple[tree.Node, ...]) -> None:
        servers = len(self.reading.found)
        super().run_all(items)
        for item in items if len(self.reading.found) > servers else ():
            while isinstance(item, tree.Subshell | tree.Pipeline):
                item = item.body if isinstance(item, tree.Subshell) else item.stages[0]
            if isinstance(item, tree.Command) and item.words and re.match("--?[a-zA-Z]", item.words[0].source):
                self.reading.refuse(item.line, _CUT_SHORT)

    def is_doubted(self, words: tuple[tree.Word, ...], values: list[str]) -> bool:
        place = (words[0].line, " ".join(word.source for word in words))
        empty = self.process.asked_environment and not all(values)
        assumed = place not in self._doubted and (empty or "$#" in place[1] or "\0" in "".join(values))
        self.last_assumed = place if assumed else None
        return place in self._doubted

    def run_test(self, test: tree.Test) -> None:
        sign, process, holds = test.operator, self.process, None
        values = [self.words.join(word) for word in test.operands[: 2 if sign in NUMERIC else 1]]
        known = [self.reading.in_empty_environment(value) for value in values]
        if not self.is_doubted(test.operands, values) and (left := known[0]) is not None:
            if len(test.operands) == 1:
                holds = self._unary(sign, left)
            elif sign in NUMERIC and known[1] is not None:
                first, second = (process.calculate(text or "") for text in known)
                holds = None if first is None or second is None else NUMERIC[sign](first, second)
            elif sign in ("=", "==", "!=") and (found := self.words.matches(left, test.operands[1])) is not None:
                holds = found != (sign == "!=")
        process.state.status = status_of(holds)

    def _unary(self, sign: str, operand: str) -> bool | None:
        if sign in ("-n", "-z"):
            return bool(operand) == (sign == "-n")
        self._sought.add(operand)
        # A file that is there settles `[ -f .env ] && source .env`. One that is not may be made first.
        is_there = sign in ("-e", "-f", "-r") and self.process.command_scope().file_on_host(self.reading, operand)
        return True if is_there else None

    def run_traps(self, *signals: str) -> None:
        """Run the traps, each as one that may not run: functions and subshells inherit traps by rules of their own."""
        process, status = self.process, self.process.state.status
        for signal, action in sorted(process.state.traps):
            if (signal in signals or not (signals or signal in ("ERR", "EXIT"))) and not self._in_trap:
                skipped, self._in_trap = process.fork(status), True
                self._run_text(self.reading.in_empty_environment(action) or action.replace("\0", ""))
                process.state.status, self._in_trap = status, False
                process.follow([process.leave(), skipped])

    @contextlib.contextmanager
    def redirected(self, redirects: tuple[tree.Redirect, ...]) -> Iterator[None]:
        process, input_before = self.process, self._input
        if not redirects:
            yield
            return
        before, targets = process.fork(process.state.status), [self.words.join(r.target) for r in redirects]
        # An expansion here lasts for a builtin, and not for a program.
        process.state.merge(before, process.line, self.reading)
        output, hidden, may_fail = process.state.output, False, False
        for redirect, target in zip(redirects, targets, strict=True):
            if redirect.operator.startswith("<") and redirect.descriptor in ("", "0"):
                self._input = {"<<": target, "<<-": target, "<<<": f"{target}\n"}.get(redirect.operator)
            elif redirect.descriptor in ("", "1") and target not in ("1", "/dev/stdout"):
                hidden = True
            elif target == "1" and not hidden:
                process.print(process.unknown("a command may print errors"))
            if "<<" not in redirect.operator and "&" not in redirect.operator[1:] and not target.startswith("/dev/"):
                may_fail = True
                self.reading.written.update([process.path(target)] * (">" in redirect.operator))
        jumps = [process.exits, process.returns or [], *(paths for loop in process.loops for paths in loop)]
        counts = list(map(len, jumps))
        yield
        self._input = input_before
        for state in [process.state, *(s for paths, count in zip(jumps, counts, strict=True) for s in paths[count:])]:
            state.output = output if hidden else state.output
        if may_fail and process.running and not process.state.status:
            process.state.status = None

    def run_command(self, command: tree.Command) -> None:
        process, substitutions = self.process, self.substitutions
        arguments: list[str | Assigned] = []
        for word in command.words:
            arguments += [self._assigned(word, True)] if isinstance(word, tree.Assignment) else self.words.split([word])
        # As bash does, pass over a variable that is not set, unless it may have been meant to name the program.
        while arguments[1:] and self._is_nothing(arguments[0]) and self._is_own(str(arguments[1])):
            del arguments[0]
        if not arguments or all(map(self._is_nothing, arguments)):
            for assignment in command.assignments:
                name, value, appends = self._assigned(assignment)
                process.assign(name, "" if value is None else value, appends)
            process.state.status = process.state.status if self.substitutions > substitutions else 0
            with self.redirected(command.redirects):
                return
        with self.redirected(command.redirects), self._prefixed(command.assignments):
            process.line = command.line
            self._execute(arguments, command)
        if arguments == ["exec"]:
            process.print(process.unknown("`exec` redirects this output"))

    def _is_nothing(self, argument: str | Assigned) -> bool:
        return isinstance(argument, Uncounted) and self.reading.in_empty_environment(argument) == ""

    def _is_own(self, name: str) -> bool:
        return name in CHANGING or name in self.process.state.functions

    def _assigned(self, assignment: tree.Assignment, declared: bool = False) -> Assigned:
        value = assignment.value
        expanded = tuple(self.words.split(value)) if isinstance(value, tuple) else self.words.join(value)
        self.process.line = assignment.line
        if declared and isinstance(value, tree.Word) and has_braces(value):
            expanded = self.process.unknown(f"bash expands the braces in {value.source[:60]}, unless they are quoted")
        if assignment.indexed:
            return Assigned(assignment.name, (self.process.unknown(f"{assignment.name}[...] is not followed"),))
        return Assigned(assignment.name, expanded, assignment.appends)

    @contextlib.contextmanager
    def _prefixed(self, assignments: tuple[tree.Assignment, ...]) -> Iterator[None]:
        """Export the assignments before a command for as long as that command runs."""
        process, names = self.process, {assignment.name for assignment in assignments}
        before = {name: process.state.scope_of(name).get(name) for name in names}
        for assignment in assignments:
            name, value, appends = self._assigned(assignment)
            if isinstance(value, tuple) or process.state.variable(name).array:
                self.reading.refuse(process.line, f"{name} is an array, which a command cannot inherit. Rename it.")
            process.assign(name, value or "", appends)
            process.state.scope_of(name)[name] = process.state.variable(name)._replace(exported=True)
        during = {name: process.state.variable(name) for name in names}
        yield
        for name, variable in before.items() if process.running else ():
            scope = process.state.scope_of(name)
            if scope.get(name) is not during[name]:
                # Whether a change by the command outlasts it depends on how that was made. `export` is one too.
                scope[name] = Variable(
                    (unknown := process.unknown(f"{name} is changed while it is a prefix"),), unknown
                )
            elif variable is None:
                del scope[name]
            else:
                scope[name] = variable

    def _execute(self, arguments: list[str | Assigned], command: tree.Command) -> None:
        process, words = self.process, [word for word in arguments if isinstance(word, str)]
        if words[0] in process.state.functions:
            return self._call(words)
        while words[0] in ("command", "builtin") and words[1:] and words[1][:1] != "-":
            words, arguments = words[1:], arguments[1:]
        match words:
            case [keyword, *_] if keyword in DECLARATIONS:
                if command.assignments:
                    self.reading.refuse(process.line, f"assignments stand before `{keyword}`. Put them after it.")
                status: int | None = declare(keyword, arguments[1:], process)
            case ["[", *terms, "]"] | ["test", *terms]:
                status = self._test(terms, command)
            case ["eval", *text]:
                return self._evaluate(" ".join(text))
            case ["source" | ".", name, *parameters]:
                return self._source(name, parameters)
            case ["exec"]:
                status = 0
            case ["cat"] if self._input is not None:
                process.print(self._input)
                status, self._input = 0, None
            case _:
                try:
                    status = run_builtin(words, process)
                except NoBuiltinError:
                    return self._run_program(words, command)
        if process.running:
            process.state.status = status
        return None

    def _test(self, terms: list[str], command: tree.Command) -> int | None:
        known = [self.reading.in_empty_environment(term) for term in terms if not self._is_nothing(term)]
        if None in known or self.is_doubted(tuple(w for w in command.words if isinstance(w, tree.Word)), terms):
            return None
        return test_status([term or "" for term in known], self._unary)

    def _run_program(self, words: list[str], command: tree.Command) -> None:
        process, reading, servers = self.process, self.reading, len(self.reading.found)
        if "\0" in words[0] and "/" not in words[0] and any(map(self._is_own, process.first_words)):
            reading.known(words[0])
        read_command(words, process.command_scope(process.state.environment()), reading)
        if len(reading.found) > servers:
            if any(
                isinstance(word, tree.Word) and re.fullmatch(r"\\[ \t]", word.source[-2:]) for word in command.words
            ):
                reading.refuse(command.line, _CUT_SHORT)
            if process.scope.container:
                self._keep_prelude(command)
        process.print(process.unknown("a command prints this"))
        process.state.status, self._input = None, None
        if words[0] == "kill":
            self.run_traps()
        if words[0] == "exec":
            process.jump(process.exits, None)

    def _keep_prelude(self, command: tree.Command) -> None:
        """Store the steps that a container's entry point takes before vLLM, since each trial must run them too."""
        found = self.reading.found[-1]
        steps = re.sub(r"(&&|;)\Z", "", self._text[: command.start].rstrip(" \t\\\n"))
        if command.start is None or not self._own or re.search(r"(\||(?<!\S)(!|time))\Z", steps):
            self.reading.refuse(found.line, "the entry point starts vLLM inside a block. Make it the last plain step.")
        if container := found.launch.container:
            container = container.but(prelude="\n".join(filter(None, [steps, container.prelude])))
            self.reading.found[-1] = replace(found, launch=found.launch.but(container=container))

    def _call(self, words: list[str]) -> None:
        process = self.process
        if (function := process.state.functions[words[0]]) is None:
            self.reading.refuse(process.line, f"which `{words[0]}` is called depends on a condition. Define it once.")
        loops, process.loops = process.loops, []
        process.state.scopes.append({})
        with self._entered(function.file, words[1:]):
            self.run(function.body)
        process.loops = loops
        if process.running:
            process.state.scopes.pop()

    @contextlib.contextmanager
    def _entered(self, file: str, parameters: list[str] | None) -> Iterator[None]:
        """Enter a function or a sourced file, which `return` leaves. Without `parameters` it shares its caller's."""
        process = self.process
        outer, line, own = (process.returns, process.file), process.line, process.state.parameters
        returns = process.returns = []
        process.file, process.state.parameters = file, own if parameters is None else tuple(parameters)
        with self.reading.nested(line):
            yield
        process.follow([process.leave(), *returns], line)
        process.returns, process.file = outer
        if parameters is not None and process.running:
            process.state.parameters = own

    def _run_text(self, text: str) -> None:
        own, self._own, line = self._own, False, self.process.line
        with self.reading.nested(line):
            self.run(_parsed(text, line, self.reading))
        self._own = own

    def _evaluate(self, text: str) -> None:
        if any(re.search("hook|init|shellenv", unknown.why) for unknown in self.reading.unknowns_in(text)):
            self.process.state.status = 0  # It sets up a tool, such as conda.
        else:
            self._run_text(self.reading.known(text))

    def _source(self, name: str, parameters: list[str]) -> None:
        """Run `source`. A file that activates an environment is only noted, and any other is followed."""
        process, state, base = self.process, self.process.state, os.path.basename(name)
        if base == "activate" and not process.scope.container:
            if parameters:  # Only conda's takes a name.
                root = os.path.dirname(os.path.dirname(process.path(name))) if "/" in name else ""
                activate_conda(root, parameters[0], process)
            else:
                state.activate = process.path(name)
        elif (root := name.removesuffix("/etc/profile.d/conda.sh")) != name and "\0" not in name:
            state.conda_root = process.path(root)
        elif _PROFILES.fullmatch(base) or name.endswith(("/bin/env", ".cargo/env")):
            pass
        elif file := process.command_scope().file_on_host(self.reading, name):
            with self._entered(name, parameters or None):
                self._run_text(self.reading.include(file))
            return
        elif process.scope.container:
            shown = self.reading.in_empty_environment(name) or "a sourced file"
            self.reading.notice(
                process.line, f"{shown} is in no mounted folder and was not read. It may change the launch."
            )
        elif (path := self.reading.known(process.path(name))) in self.reading.written or name not in self._sought:
            self.reading.refuse(
                process.line, f"{name} is sourced and could change the launch, but it is not at {path}."
            )
        state.status = 0
