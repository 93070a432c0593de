"""Following a script's control flow: lists, conditions, loops, subshells and pipelines."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

from autotune.launch.shell import tree
from autotune.launch.shell.conditions import status_of
from autotune.launch.shell.expansion import Words
from autotune.launch.shell.process import Process
from autotune.launch.shell.state import FAILURE, Defined, State, Uncounted
from autotune.launch.shell.tree import Node

_EXACT_TURNS = 100
"""The loop iterations that are followed exactly. After those, whatever still changes is taken as unknown."""


class Flow(ABC):
    """The interpreter of compound commands. The subclass runs simple ones."""

    def __init__(self, process: Process) -> None:
        self.process, self.reading, self.words = process, process.reading, Words(process, self._capture)
        self.in_condition = False
        """Whether a condition is running, where a failure does not count for `set -e`."""
        self.substitutions = 0
        self._status_before_test: int | None = 0

    @abstractmethod
    def run_command(self, command: tree.Command) -> None: ...

    @abstractmethod
    def run_test(self, test: tree.Test) -> None: ...

    @abstractmethod
    def run_traps(self, *signals: str) -> None: ...

    @abstractmethod
    def is_doubted(self, words: tuple[tree.Word, ...], values: list[str]) -> bool: ...

    @abstractmethod
    def redirected(self, redirects: tuple[tree.Redirect, ...]) -> contextlib.AbstractContextManager[None]: ...

    def run(self, node: Node) -> None:
        process = self.process
        if not process.running:
            return
        self.reading.spend(process.line, 1)
        match node:
            case tree.Sequence(items):
                self.run_all(items)
            case tree.AndOr() | tree.Not():
                process.follow(self._outcomes(node))
            case tree.If(condition, then, otherwise, line):
                paths = zip(self._condition(condition), (then, otherwise), strict=True)
                process.follow([self._from(path, branch) for path, branch in paths], line)
            case tree.While():
                self._while(node)
            case tree.For():
                self._for(node)
            case tree.Case():
                self._case(node)
            case tree.Function(name, body):
                self.reading.spend(process.line, len(process.state.functions) / 300)
                process.state.functions = process.state.functions | {name: Defined(body, process.file)}
                process.state.status = 0
            case tree.Redirected(body, redirects):
                with self.redirected(redirects):
                    self.run(body)
            case tree.Test():
                process.state.status = self._status_before_test
                self.run_test(node)
            case _:
                self._fallible(node)
                self._stop_on_failure()

    def run_all(self, items: tuple[Node, ...]) -> None:
        if not items:
            self.process.state.status = 0
        for item in items:
            self.run(item)

    def _fallible(self, node: Node) -> None:
        """Run a command of a kind whose failure `set -e` acts on."""
        process, state = self.process, self.process.state
        match node:
            case tree.Command():
                self.run_command(node)
            case tree.Subshell(body, background):
                state.status, output = self._subshell(body, state.output)
                if background:
                    state.status = 0
                    output = output if output == state.output else process.unknown("a background job prints this")
                state.output = output
            case tree.Pipeline(stages):
                statuses = [self._subshell(stage, None)[0] for stage in stages[:-1]]
                state.status, state.output = self._subshell(stages[-1], state.output)
                if "pipefail" in state.options and not state.status:
                    state.status = FAILURE if any(statuses) else None if None in statuses else state.status
            case tree.Conditional(body):
                self._status_before_test = state.status
                process.follow(self._condition(body))
            case tree.Arithmetic(expression):
                value = self.words.calculate(expression)
                state.status = None if value is None or self.is_doubted((expression,), []) else status_of(bool(value))

    def _stop_on_failure(self) -> None:
        process, state = self.process, self.process.state
        if self.in_condition or not process.running or state.status == 0 or not ("e" in state.options or state.traps):
            return
        succeeded, failed = process.by_status()
        process.follow([failed])
        self.run_traps("ERR")
        if "e" in process.state.options:
            process.jump(process.exits, process.state.status)
        process.follow([succeeded, process.leave()])

    def _from(self, path: State | None, node: Node) -> State | None:
        self.process.follow([path])
        self.run(node)
        return self.process.leave()

    def _condition(self, node: Node) -> tuple[State | None, State | None]:
        before, self.in_condition = self.in_condition, True
        outcomes, self.in_condition = self._outcomes(node), before
        return outcomes

    def _outcomes(self, node: Node) -> tuple[State | None, State | None]:
        """Run the node, and leave the paths on which it succeeds and fails. Kept apart, each stays exact."""
        process = self.process
        if isinstance(node, tree.Not):
            failed, succeeded = self._condition(node.body)
            for path, status in ((succeeded, 0), (failed, 1)):
                if path:
                    path.status = status
            return succeeded, failed
        if not isinstance(node, tree.AndOr):
            self.run(node)
            return process.by_status()
        paths = list(self._condition(node.first))
        for count, (sign, command) in enumerate(node.rest, 1):
            taken, line = int(sign == "||"), process.line
            process.follow([paths[taken]])
            after = self._outcomes(command) if count == len(node.rest) else self._condition(command)
            process.follow([paths[1 - taken], after[1 - taken]], line)
            paths[taken], paths[1 - taken] = after[taken], process.leave()
        return paths[0], paths[1]

    @contextlib.contextmanager
    def _loop(self, line: int) -> Iterator[list[State]]:
        """Enter a loop, yielding the list of the paths that leave it. They are merged at its end."""
        self.process.loops.append(([], []))
        yield self.process.loops[-1][0]
        self.process.follow(self.process.loops.pop()[0], line)

    def _turn(self, body: Node, line: int) -> None:
        self.run(body)
        continued = self.process.loops[-1][1]
        self.process.follow([self.process.leave(), *continued], line)
        continued.clear()

    def _repeats(self, before: State, exact: bool, line: int) -> bool:
        """Whether a loop has reached a fixed point. Unless `exact`, the state is first merged with the one before."""
        if not exact and self.process.running:
            self.process.state.merge(before, line, self.reading)
        return not self.process.running or self.process.state == before

    def _while(self, loop: tree.While) -> None:
        process = self.process
        if loop.first:
            self.words.calculate(loop.first.expression)
        with self._loop(loop.line) as ends:
            for turn in itertools.count():
                before = process.fork(process.state.status)
                inside, done = self._condition(loop.condition)[:: -1 if loop.until else 1]
                if inside and loop.step:
                    inside.status = before.status
                if done:
                    done.status = before.status if turn else 0
                    ends.append(done)
                process.follow([inside])
                self._turn(loop.body, loop.line)
                if loop.step and process.running:
                    self.words.calculate(loop.step.expression)
                if self._repeats(before, not done and turn < _EXACT_TURNS, loop.line) and (turn or not done):
                    break

    def _for(self, loop: tree.For) -> None:
        process, values = self.process, self.words.split(loop.words)
        with self._loop(loop.line) as ends:
            if not values or all(isinstance(value, Uncounted) for value in values):
                ends.append(process.fork(0))
            for value in values:
                while process.running:
                    before, process.line = process.fork(process.state.status), loop.line
                    process.assign(loop.name, self.reading.opaque(value) if isinstance(value, Uncounted) else value)
                    self._turn(loop.body, loop.line)
                    if not isinstance(value, Uncounted) or self._repeats(before, False, loop.line):
                        # It may also have stood for no word at all.
                        process.follow([process.leave(), before if isinstance(value, Uncounted) else None], loop.line)
                        break
            ends += filter(None, [process.leave() if values else None])

    def _case(self, case: tree.Case) -> None:
        process, line, value = self.process, case.subject.line, self.words.join(case.subject)
        subject = None if self.is_doubted((case.subject,), [value]) else self.reading.in_empty_environment(value)
        unmatched, falling, ends = process.leave(), None, list[State | None]()
        untouched: State | None = unmatched
        for item in case.items:
            process.follow([unmatched])
            found = self._matches(subject, item.patterns) if unmatched else False
            matched = process.fork(process.state.status) if found is None else unmatched if found else None
            unmatched, untouched = (None, None) if found else (unmatched, untouched)
            process.follow([matched, falling], line)
            self.run(item.body)
            if item.ending == ";;&":
                ran, either = process.running, process.running and unmatched
                process.follow([process.leave(), unmatched], line)
                unmatched, falling, untouched = process.leave(), None, None if ran else untouched
                if either and unmatched:
                    unmatched.status = None
            else:
                falling = process.leave() if item.ending == ";&" else None
                ends.append(process.leave())
        if untouched:
            untouched.status = 0
        process.follow([*ends, falling, unmatched], line)

    def _matches(self, subject: str | None, patterns: tuple[tree.Word, ...]) -> bool | None:
        if any(pattern.source == "*" for pattern in patterns):
            return True
        found = [None if subject is None else self.words.matches(subject, pattern) for pattern in patterns]
        return True if True in found else None if None in found else False

    def _subshell(self, body: Node, output: str | None, dropped: str = "") -> tuple[int | None, str | None]:
        """Run the body on a copy of the state without the option `dropped`. Only its status and its output last."""
        process = self.process
        outer = (process.state, process.exits, process.returns, process.loops)
        process.state = inner = process.fork(process.state.status)
        inner.output, inner.options, inner.traps = output, inner.options - {dropped}, frozenset()
        process.exits, process.loops = [], []
        process.returns = None if process.returns is None else process.exits
        self.run(body)
        process.jump(ends := process.exits, process.state.status)
        (process.state, process.exits, process.returns, process.loops), process.running = outer, True
        # A trap may change both as the subshell ends.
        statuses = {None if end.traps else end.status for end in ends}
        outputs = {None if end.traps else end.output for end in ends}
        status = statuses.pop() if len(statuses) == 1 else FAILURE if statuses and all(statuses) else None
        printed = outputs.pop() if len(outputs) == 1 else None
        return status, process.unknown(
            "a command's output varies"
        ) if printed is None and output is not None else printed

    def _capture(self, substitution: tree.Substitution) -> str:
        line, status_before_test = self.process.line, self._status_before_test
        self.process.state.status, output = self._subshell(substitution.body, "", dropped="e")
        self.process.line, self._status_before_test = line, status_before_test
        self.substitutions += 1
        if self.reading.in_empty_environment(output or "") is None:
            return self.reading.unknown(line, f"{substitution.source[:60]} runs a command")
        return (output or "").rstrip("\n")
