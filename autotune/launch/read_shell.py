"""Following a shell script to the server that it starts, without running it."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from tree_sitter import Node

from autotune.launch.read_command import RunScript, read_command
from autotune.launch.reading import Reading, Scope
from autotune.launch.shell_prelude import keep_prelude
from autotune.launch.shell_tests import decide, decide_test
from autotune.launch.shell_variables import Variables
from autotune.launch.shell_words import braced, parse, text_of

_MOST_STEPS = 20_000
_MOST_DEPTH = 8
# They prepare a login or a tool, and hold nothing about the launch.
_PROFILES = re.compile(r"\.?(bashrc|zshrc|bash_profile|profile)|conda\.sh|mamba\.sh|env")
_FILE_TEST = re.compile(r"(\[+|test)\s+-[efrs]\s")


class _ScriptEndedError(Exception):
    pass


def script_runner(reading: Reading, depth: int = 0) -> RunScript:
    """For shell text that a command holds, as in `bash -c`, or for a script that it runs."""

    def run(text: str, parameters: list[str], scope: Scope, path: str = "") -> None:
        if depth > _MOST_DEPTH:
            reading.refuse(scope.line, "shells are nested too deeply here. Start vLLM directly.")
        script = Script(reading, scope, depth + 1)
        words = script.words
        words.parameters, words.fixed_line, words.script = parameters, scope.line, path or words.script
        words.directory = scope.host_path(reading, ".")
        script.read(reading.known(text) if "vllm" in text else text.replace("\0", ""))

    return run


class Script:
    def __init__(self, reading: Reading, scope: Scope, depth: int = 0) -> None:
        self._reading, self._scope, self._depth = reading, scope, depth
        self._variables = Variables(reading, scope)
        self._functions: dict[str, Node] = {}
        self._conditions = 0
        self._file_tests: set[int] = set()
        """The lines that ask whether a file exists."""
        self._steps = 0
        self.words = self._variables.words

    def read(self, text: str) -> None:
        with contextlib.suppress(_ScriptEndedError):
            self._run(self._parse(text))

    def _parse(self, text: str) -> Node:
        # People comment inside a continued command with `# this`, which the grammar takes for an open backtick.
        text = re.sub(r"`#[^`\n]*`", "", text)
        # Bash drops a backslash that ends the file.
        text = re.sub(r"(?<=\s)\\\n*\Z", "", text)
        root = node = parse(braced(text))
        if root.has_error:
            while node.type != "ERROR" and (inner := next((c for c in node.children if c.has_error), None)):
                node = inner
            self._reading.refuse(
                self.words.line(node), "this is not shell syntax that autotune can read. Check the quotes."
            )
        return root

    def _run(self, node: Node) -> bool | None:
        """Whether the statement succeeds; None if only running it would tell."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            self._reading.refuse(self.words.line(node), "the script is too long to follow. Keep just the launch.")
        if node.type in ("command", "test_command") and _FILE_TEST.match(text_of(node)):
            self._file_tests.add(self.words.line(node))
        match node.type:
            case "command":
                return self._command(node, [])
            case "redirected_statement":
                return self._redirected(node)
            case "variable_assignment":
                self._variables.assign(node)
                return True
            case "declaration_command" | "unset_command":
                self._variables.declare(node)
            case "list":
                return self._list(node)
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                self._case(node)
            case "test_command":
                return decide_test(node, self.words)
            case "negated_command":
                return None if (inner := self._run(node.named_children[0])) is None else not inner
            case "function_definition":
                self._functions[text_of(node.named_children[0])] = node.named_children[-1]
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._loop(node)
            case "subshell":
                scope = self._scope
                with self._variables.subshell(), contextlib.suppress(_ScriptEndedError):
                    self._run_all(node.named_children)
                self._scope = scope
            case "program" | "compound_statement" | "do_group" | "pipeline" | "variable_assignments":
                return self._run_all(node.named_children)
        return None

    def _run_all(self, nodes: Sequence[Node]) -> bool | None:
        outcomes = [self._run(node) for node in nodes if node.is_named and node.type != "comment"]
        return outcomes[-1] if outcomes else True

    def _branch(self, taken: bool | None, nodes: Sequence[Node], decided_at: Node) -> bool | None:
        if taken is False:
            return None
        self._conditions += 1
        try:
            with self._variables.in_doubt(self.words.line(decided_at) if taken is None else 0):
                return self._run_all(nodes)
        finally:
            self._conditions -= 1

    def _list(self, node: Node) -> bool | None:
        left, right = node.named_children[0], node.named_children[-1]
        wants = any(child.type == "&&" for child in node.children)
        first = self._run(left)
        # In `step && next`, a step that is not a test is there to be done, and is taken to succeed.
        if (
            first is None
            and wants
            and not re.match(r"\s*(\[|!|\(\(|(test|command|grep|which|nvidia-smi)\b)", text_of(left))
        ):
            first = True
        second = self._branch(None if first is None else first == wants, [right], left)
        return None if first is None else second if first == wants else first

    def _if(self, children: list[Node]) -> None:
        then = next(index for index, child in enumerate(children) if child.type == "then")
        taken = self._run_all(children[:then])
        others = [child for child in children[then:] if child.type in ("elif_clause", "else_clause")]
        self._branch(taken, [child for child in children[then:] if child not in others], children[0])
        if taken is True or not others:
            return
        with self._variables.in_doubt(self.words.line(children[0]) if taken is None else 0):
            if others[0].type == "elif_clause":
                self._if([*others[0].children, *others[1:]])
            else:
                self._branch(True, others[0].children, others[0])

    def _case(self, node: Node) -> None:
        value = self._reading.in_empty_environment(self.words.join(node.named_children[0]))
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            taken = None if value is None else any(fnmatch.fnmatchcase(value, self.words.join(p)) for p in patterns)
            self._branch(taken, [child for child in item.named_children if child not in patterns], node)
            if taken:
                return

    def _loop(self, node: Node) -> None:
        body, variable = node.child_by_field_name("body"), node.child_by_field_name("variable")
        if variable:
            self._variables.make_unknown(text_of(variable), self.words.line(node), "a loop sets this value")
        # `while true` restarts one server; `while [ $# -gt 0 ]` reads options that nobody gave.
        taken = self._run_all(node.children_by_field_name("condition")) if text_of(node).startswith("while") else None
        self._branch(taken, [body] if body else [], node)

    def _redirected(self, node: Node) -> bool | None:
        body = node.child_by_field_name("body")
        # The grammar files any arguments that follow a redirection under it.
        late = [word for redirect in node.children for word in redirect.children_by_field_name("destination")[1:]]
        if body and body.type == "command":
            return self._command(body, late)
        if late:
            self._reading.refuse(self.words.line(node), "arguments follow a redirection here. Move it to the end.")
        return self._run(body) if body else None

    def _command(self, node: Node, late: list[Node]) -> bool | None:
        line = self.words.line(node)
        parts = [child for child in node.named_children if not child.type.endswith("redirect")]
        words = self.words.split([*(part for part in parts if part.type != "variable_assignment"), *late])
        if not words:
            return None
        # Bash ends a command at a comment, or at a backslash that a space follows.
        cut_short = words[0].startswith("--") or any(part.type == "comment" for part in parts[:-1])
        if (cut_short and (self._reading.found or "vllm" in text_of(node))) or (
            "vllm" in words and "" in map(str.strip, words) and re.search(r"\\[ \t]+$", text_of(node), re.MULTILINE)
        ):
            self._reading.refuse(
                line,
                "the command is cut short: bash ends it at a comment, a blank line, or a missing or "
                "spaced backslash. Mend that.",
            )
        if words[0] in self._functions or words[0] in ("eval", "source", "."):
            return self._enter(words, line)
        if (outcome := self._builtin(words, line)) is not NotImplemented:
            return None if outcome is None else bool(outcome)
        env = self._variables.environment([part for part in parts if part.type == "variable_assignment"])
        servers = len(self._reading.found)
        scope = replace(self._scope, line=line, env=env)
        read_command(words, scope, self._reading, script_runner(self._reading, self._depth))
        if len(self._reading.found) > servers:
            if self._scope.container:
                keep_prelude(node, self._reading)
            if words[0] == "exec" and not self._variables.doubt:
                raise _ScriptEndedError
        return None

    def _builtin(self, words: list[str], line: int) -> object:
        """NotImplemented for a command that is not one."""
        match words:
            case ["true" | ":" | "false", *_]:
                return words[0] != "false"
            case ["test", *terms]:
                return None if any("\0" in term for term in terms) else decide(terms)
            case ["cd", folder, *_] if not self._scope.container:
                self.words.directory = self._scope.host_path(self._reading, folder)
                self._scope = replace(self._scope, directory=self.words.directory)
            case ["conda" | "mamba" | "micromamba", "activate", name]:
                self._activate_conda(self._scope.conda_root, name)
            case ["module", "load" | "add", *modules]:
                self._reading.notice(
                    line, f"the modules are not loaded: {' '.join(modules)}. Load them before autotune."
                )
            case ["set", "--", *parameters]:
                self.words.parameters = parameters
            case ["set", *options]:
                if switch := next((o for o in options if re.fullmatch(r"[-+]\w*a\w*", o)), None):
                    self._variables.export_all = switch[0] == "-"
            case ["shift", *count]:
                del self.words.parameters[: int(count[0]) if count and count[0].isdecimal() else 1]
            case ["read" | "mapfile" | "readarray", *names]:
                for name in names:
                    self._variables.make_unknown(name, self._scope.line, f"{name} is read from input")
            # An exit under a condition is a guard, such as one against a missing token, and must not hide the launch.
            case ["exit", *_] if not self._variables.doubt and (self._reading.found or not self._conditions):
                raise _ScriptEndedError
            case _:
                return NotImplemented
        return True

    def _enter(self, words: list[str], line: int) -> bool | None:
        """A function, `eval`, or a sourced file: more code in the same shell."""
        head, *rest = words
        if self._depth > _MOST_DEPTH:
            self._reading.refuse(line, "calls are nested too deeply here. Start vLLM directly.")
        before = (self.words.parameters, self.words.fixed_line)
        self._depth += 1
        if head in self._functions:
            self.words.parameters = rest
            self._run(self._functions[head])
        elif text := self._evaluated(rest) if head == "eval" else self._sourced("".join(rest[:1]), rest[1:], line):
            self.words.fixed_line = line
            self._run(self._parse(text))
        self._depth -= 1
        self.words.parameters, self.words.fixed_line = before
        return None

    def _evaluated(self, words: list[str]) -> str:
        text = " ".join(words)
        sets_up_a_tool = any(
            re.search("hook|init|shellenv", unknown.why) for unknown in self._reading.unknowns_in(text)
        )
        return "" if sets_up_a_tool else self._reading.known(text)

    def _activate_conda(self, root: str, name: str) -> None:
        prefix = name if "/" in name or not root else root if name == "base" else f"{root}/envs/{name}"
        self._scope = replace(self._scope, activate=f"conda:{prefix}")

    def _sourced(self, name: str, parameters: list[str], line: int) -> str:
        """The text of a sourced file. One that sets up an environment is noted instead."""
        scope, base = self._scope, os.path.basename(name)
        if (root := name.removesuffix("/etc/profile.d/conda.sh")) != name and not self._reading.unknowns_in(name):
            self._scope = replace(scope, conda_root=scope.host_path(self._reading, root))
        elif base == "activate" and not scope.container:
            path = scope.host_path(self._reading, name)
            if parameters:  # Only conda's takes a name.
                self._activate_conda(os.path.dirname(os.path.dirname(path)) if "/" in name else "", parameters[0])
            else:
                self._scope = replace(scope, activate=path)
        elif _PROFILES.fullmatch(base) or base == "activate":
            pass
        elif file := scope.file_on_host(self._reading, name):
            # `[ -f .env ] && source .env`: the file is there, so the doubt is settled.
            if self._variables.doubt in self._file_tests:
                self._variables.doubt = 0
            return self._reading.include(file)
        elif scope.container:
            self._reading.notice(line, f"{name} is in no mounted folder and was not read. It may change the launch.")
        elif (path := self._reading.known(scope.host_path(self._reading, name))) and not self._variables.doubt:
            self._reading.refuse(line, f"{name} is sourced and could change the launch, but it is not at {path}.")
        return ""
