"""Bash's `$(...)`, for commands whose output follows from the file alone, such as `dirname` and `echo`."""

import os

from tree_sitter import Node

from autotune.launch.shell_tests import decide, decide_test
from autotune.launch.shell_words import Words, text_of


class _UnknownOutputError(Exception):
    pass


def substitute(node: Node, words: Words) -> str:
    subshell = _Subshell(words)
    try:
        subshell.run_all(node.named_children)
    except _UnknownOutputError:
        return words.reading.unknown(words.line(node), f"{text_of(node).strip()[:60]} runs a command")
    return "\n".join(subshell.output)


class _Subshell:
    def __init__(self, words: Words) -> None:
        self._words, self._directory = words, words.directory
        self.output: list[str] = []

    def run_all(self, nodes: list[Node]) -> bool:
        return [True, *(self._run(node) for node in nodes if node.is_named and node.type != "comment")][-1]

    def _run(self, node: Node) -> bool:
        parts, kinds = node.named_children, [child.type for child in node.children]
        match node.type:
            case "list":
                first = self._run(parts[0])
                return self._run(parts[-1]) if first == ("&&" in kinds) else first
            case "if_statement" if "elif_clause" not in kinds:
                then, otherwise = kinds.index("then"), [part for part in parts if part.type == "else_clause"]
                body = [child for child in node.children[then:] if child not in otherwise]
                taken = self.run_all(node.children[:then])
                return self.run_all(body if taken else [child for part in otherwise for child in part.children])
            case "redirected_statement" if all(map(_is_silencing, parts[1:])):
                before, outcome = len(self.output), self._run(parts[0])
                if not all(text_of(part).startswith("2") for part in parts[1:]):
                    del self.output[before:]
                return outcome
            case "test_command" if (decided := decide_test(node, self._words)) is not None:
                return decided
            case "command":
                return self._command([word for word in self._words.split(parts) if word != "--"])
        raise _UnknownOutputError

    def _command(self, command: list[str]) -> bool:
        unknown, on_host = any("\0" in word for word in [*command, self._directory]), not self._words.in_container
        match command:
            case ["echo", "-n", *text] | ["echo", *text] | ["printf", "%s" | "%s\\n", *text] if text[:1] != ["-e"]:
                self.output.append(" ".join(text))
            case ["true" | ":" | "false"]:
                return command != ["false"]
            case _ if unknown:
                raise _UnknownOutputError
            case ["test", *terms] if (decided := decide(terms)) is not None:
                return decided
            case ["dirname", path]:
                self.output.append(os.path.dirname(path.rstrip("/") or path) or ".")
            case ["basename", path]:
                self.output.append(os.path.basename(path.rstrip("/")))
            case ["cd", folder] | ["cd", "-P", folder] if on_host:
                self._directory = os.path.normpath(os.path.join(self._directory, folder))
            case ["pwd"] | ["pwd", "-P"] if on_host:
                self.output.append(self._directory)
            case ["realpath", path] | ["readlink", "-f", path] if on_host:
                self.output.append(os.path.realpath(os.path.join(self._directory, path)))
            case ["id", "-u" | "-g" as which] if on_host:
                self.output.append(str(os.getuid() if which == "-u" else os.getgid()))
            case _:
                raise _UnknownOutputError
        return True


def _is_silencing(redirect: Node) -> bool:
    return text_of(redirect).endswith(("/dev/null", ">&1"))
