"""Parsing bash's commands. Whatever the grammar here lacks is an error, and so cannot be misread."""

import re
from dataclasses import replace
from typing import NoReturn

from autotune.launch.shell import tree
from autotune.launch.shell.scanner import NAME, WORD_ENDS, Scanner
from autotune.launch.shell.tree import Assignment, Node, Redirect, Sequence, Text, Word

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_END = r"(?=[ \t\n|&;()<>]|\\\n|\Z)"
_BLANKS = r"(?:[ \t]+|\\\n|\\\Z)*+(?:#[^\n]*)?"
_CLOSING = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;|;&|\Z"
_OPENING = rf"(?:if|while|until|for|case|function|select|coproc|\{{|\[\[){_END}|\(\(?"
_REDIRECT = r"([0-9]*)(<<<|<<-|<<|<>|<&|>&|>>|>\||&>>|&>|<|>)(?!\()"
_ASSIGNMENT = rf"({NAME})(\[[^\]\n]*\])?(\+?)="


def parse(script: str, line: int = 0) -> Sequence:
    return _Parser(script, line).block("")


class _Parser(Scanner):
    def __init__(self, text: str, line: int = 0) -> None:
        super().__init__(text, line)
        self._documents: list[Redirect] = []
        """The here-documents whose bodies begin after this line."""
        self._depth = -1

    def block(self, end: str) -> Sequence:
        sequence = self._sequence()
        self._expect(end)
        return sequence

    def _sequence(self) -> Sequence:
        items: list[Node] = []
        self._depth += 1
        while not self._next_line().peek(_CLOSING):
            item = self._and_or()
            if not (separator := self._blanks().take(r"&|;(?![;&])|(?=\n)")) and not self.peek(_CLOSING):
                self._unexpected()
            items.append(tree.Subshell(item, background=True) if separator and separator[0] == "&" else item)
        self._depth -= 1
        return Sequence(tuple(items))

    def _and_or(self) -> Node:
        first, rest = self._pipeline(), []
        while sign := self._blanks().take(r"&&|\|\|"):
            rest.append((sign[0], self._next_line()._pipeline()))
        return tree.AndOr(first, tuple(rest)) if rest else first

    def _pipeline(self) -> Node:
        if self._blanks().take(f"!{_END}"):
            return tree.Not(self._pipeline())
        if self.take(f"time( +-p)?{_END}"):
            return self._pipeline()
        stages = [self._command()]
        while self._blanks().take(r"\|&|\|(?!\|)"):
            stages.append(self._next_line()._command())
        return tree.Pipeline(tuple(stages)) if stages[1:] else stages[0]

    def _command(self) -> Node:
        self.count_part()
        if defined := self._blanks().take(r"([\w:.-]+)[ \t]*\([ \t]*\)"):
            return tree.Function(defined[1], self._next_line()._command())
        if (opening := self.take(_OPENING)) is None:
            return self._simple()
        body, redirects = self._compound(opening[0]), []
        while redirect := self._redirect():
            redirects.append(redirect)
        return tree.Redirected(body, tuple(redirects)) if redirects else body

    def _compound(self, opening: str) -> Node:
        line = self.line
        match opening:
            case "((" if expression := self.arithmetic():
                return expression
            case "(" | "((":
                self.at -= len(opening) - 1
                return tree.Subshell(self.block(")"))
            case "{":
                return self.block("}")
            case "[[":
                test = self._tests("||")
                self._expect("]]")
                return tree.Conditional(test)
            case "if":
                return self._if()
            case "while" | "until":
                return tree.While(self.block("do"), self.block("done"), line, until=opening == "until")
            case "for":
                return self._for()
            case "case":
                return self._case()
            case "function" if name := self._blanks().take(r"([\w:.-]+)(?:[ \t]*\([ \t]*\))?"):
                return tree.Function(name[1], self._next_line()._command())
        self.fail(f"`{opening}` is not followed. Keep just the launch")

    def _if(self) -> Node:
        line, condition, then = self.line, self.block("then"), self._sequence()
        if self.take(f"elif{_END}"):
            return tree.If(condition, then, self._if(), line)
        otherwise = self._sequence() if self.take(f"else{_END}") else Sequence()
        self._expect("fi")
        return tree.If(condition, then, otherwise, line)

    def _for(self) -> Node:
        line = self.line
        if self._blanks().take(r"\(\("):
            header = self.arithmetic()
            texts = header.expression.source.split(";") if header else []
            if len(texts) != 3:
                self._unexpected()
            first, check, step = (tree.Arithmetic(self.inner(text.strip() or "1").word("", True)) for text in texts)
            return tree.While(check, self._loop_body(), line, first=first, step=step)
        name, words = self.take(NAME) or self._unexpected(), [self.inner('"$@"').word()]
        if self._next_line().take(f"in{_END}"):
            words = []
            while not self._blanks().peek(r"[;\n]"):
                words.append(self._word())
        return tree.For(name[0], tuple(words), self._loop_body(), line)

    def _loop_body(self) -> Node:
        self._blanks().take(";")
        self._expect("do")
        return self.block("done")

    def _case(self) -> Node:
        subject, items = self._word(), []
        self._expect("in")
        while not self._next_line().take(f"esac{_END}"):
            self.take(r"\(")
            patterns = [self._word()]
            while self._blanks().take(r"\|"):
                patterns.append(self._word())
            self._expect(")")
            body = self._sequence()
            ending = self.take(f";;&|;;|;&|(?=esac{_END})") or self._unexpected()
            items.append(tree.CaseItem(tuple(patterns), body, ending[0]))
        return tree.Case(subject, tuple(items))

    def _tests(self, sign: str) -> Node:
        """Parse tests joined by `sign`. In `[[ ... ]]`, unlike between commands, `&&` binds more tightly than `||`."""
        tests: list[Node] = []
        while not tests or self._next_line().take(re.escape(sign)):
            tests.append(self._tests("&&") if sign == "||" else self._test())
        return tree.AndOr(tests[0], tuple((sign, test) for test in tests[1:])) if tests[1:] else tests[0]

    def _test(self) -> Node:
        if self._next_line().take(f"!{_END}"):
            return tree.Not(self._test())
        if self.take(r"\("):
            inner = self._tests("||")
            self._expect(")")
            return inner
        if unary := self.take(r"-[A-Za-z](?=[ \t])"):
            return tree.Test(unary[0], (self._word(),))
        left = self._word()
        if (sign := self._blanks().take(rf"(?:=[=~]?|!=|-[a-z][a-z]){_END}|[<>]")) is None:
            return tree.Test("-n", (left,))
        # Regular expressions and extended patterns hold signs that would end another word.
        if sign[0] == "=~" or self._blanks().peek(r"[^\s\"'$]*[@+*?!]\("):
            source = self._blanks().take(r"""(?:\([^()\n]*\)|"[^"]*"|'[^']*'|\\.|\S)++""") or self._unexpected()
            return tree.Test("=~", (left, Word((tree.Unsupported(source[0]),), source[0], self.line)))
        return tree.Test(sign[0], (left, self._word()))

    def _simple(self) -> Node:
        line, start = self.line, self.at
        assignments, words, redirects = list[Assignment](), list[Word | Assignment](), list[Redirect]()
        while not self._blanks().peek(r"[\n|;)]|&(?!>)|\Z"):
            if redirect := self._redirect():
                redirects.append(redirect)
            elif self.peek(_ASSIGNMENT) and (not words or words[0].source in DECLARATIONS):
                (words or assignments).append(self._assignment())
            else:
                words.append(self._argument())
        if not (assignments or words or redirects):
            self._unexpected()
        return tree.Command(tuple(assignments), tuple(words), tuple(redirects), line, None if self._depth else start)

    def _assignment(self) -> Assignment:
        line, head = self.line, self.take(_ASSIGNMENT)
        assert head
        value: Word | tuple[Word, ...]
        if self.take(r"\("):
            elements = []
            while not self._next_line().take(r"\)"):
                elements.append(self._word())
            value = tuple(elements)
        else:
            value = self.word(tildes=":")
        indexed = bool(head[2]) or (isinstance(value, tuple) and any(re.match(r"\[.*\]\+?=", e.source) for e in value))
        return Assignment(head[1], value, line, self.text[head.start() : self.at], bool(head[3]), indexed)

    def _argument(self) -> Word:
        """Parse an argument. Bash expands `~` in any that looks like an assignment, as in `-e HF_HOME=~/hub`."""
        if (head := self.take(f"{NAME}=")) is None:
            return self._word()
        value = self.word(tildes=":")
        return replace(value, parts=(Text(head[0], False), *value.parts), source=head[0] + value.source)

    def _redirect(self) -> Redirect | None:
        if (sign := self._blanks().take(_REDIRECT)) is None:
            return None
        redirect = Redirect(sign[1], sign[2], self._word())
        self._documents += [redirect] * (sign[2] in ("<<", "<<-"))
        return redirect

    def _word(self) -> Word:
        word = self._blanks().word(WORD_ENDS)
        return word if word.source else self._unexpected()

    def _blanks(self) -> "_Parser":
        self.take(_BLANKS)
        return self

    def _next_line(self) -> "_Parser":
        """Pass blanks, comments and line ends, and the here-documents that follow those."""
        while self._blanks().take(r"\n" if self._documents else r"\n(?:[ \t\n]+|#[^\n]*)*+"):
            while self._documents:
                self._read_document(self._documents.pop(0))
        return self

    def _read_document(self, redirect: Redirect) -> None:
        typed, tabs = redirect.target.source, r"\t*" * (redirect.operator == "<<-")
        end = re.sub(r"""["'\\]""", "", typed)
        last = re.compile(rf"^{tabs}{re.escape(end)}$|\Z", re.MULTILINE).search(self.text, self.at)
        assert last
        body = re.sub(f"(?m)^{tabs}", "", self.text[self.at : last.start()])
        redirect.target = self.inner(body).word("", True) if end == typed else Word((Text(body, True),), "", self.line)
        self.at = min(last.end() + 1, len(self.text))

    def _expect(self, end: str) -> None:
        if not self._next_line().take(re.escape(end) + ("" if end == ")" else _END) if end else r"\Z"):
            self._unexpected(f", where `{end}` should stand" * bool(end))

    def _unexpected(self, wanted: str = "") -> NoReturn:
        found = self.peek(r"\S{1,20}")
        what = f"`{found[0]}`" if found else "the end of the line"
        self.fail(f"this is not shell syntax that autotune can read: it meets {what}{wanted}. Check the quotes")
