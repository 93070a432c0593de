"""Random scripts from bash's grammar, each of which ends by starting `vllm serve` with its variables."""

import random

NAMES = ("A", "B", "C", "E")
TEXTS = ("1", "2", "7", "0", "a", "ab", "b/c.d", "x_y", "12")
QUOTED = ("", "a b", " a", "*", "a*", "-n", "=", "!", "a'b", "x;y", "$A", "a\nb", "[ab]", "#", "(")


class Script:
    """With `inside`, it keeps to the subset that docs/containers.md defines, all of which must be read."""

    def __init__(self, seed, inside):
        self.draw, self.inside = random.Random(seed), inside
        self.functions, self.in_function, self.loops, self.counters, self.files = [], False, 0, 0, {}
        self.in_subshell = False

    def text(self):
        lines = [f"{name}={self.draw.choice(TEXTS)}" for name in NAMES] + ["N=3 M=1", "L=(p 'q r')"]
        lines += [self.one("set -e", "set -o pipefail", "set -- u 'v w'", "set -a", "IFS=$'\\n\\t'", *[":"] * 6)]
        for number in range(self.draw.randrange(3)):
            lines.append(self.function(f"f{number}"))
        lines += [self.statement(2) for _ in range(self.draw.randint(1, 6))]
        launch = 'vllm serve m --served-model-name x "x$A" "x$B" "x$C" "x$N" "x$M" "x${L[*]}" "x$#"'
        launch += "".join(f" x{self.word(1)}" for _ in range(self.draw.randrange(3)))
        forms = [
            "{}",
            "{}",
            "exec {}",
            "E=9 {}",
            "{} &\nwait",
            "{} 2>&1 | cat",
            "({})",
            "go() {{\n local B=8; {}\n}}\ngo",
        ]
        return "\n".join([*lines, self.one(*forms).format(launch)]) + "\n"

    def one(self, *choices, outside=()):
        """One of the choices, called if it is a function. Those of `outside` are beyond the subset."""
        beyond = outside and not self.inside and self.draw.random() < 0.12
        choice = self.draw.choice(outside if beyond else choices)
        return choice() if callable(choice) else choice

    def name(self):
        return self.draw.choice(NAMES)

    def literal(self):
        text = self.draw.choice(QUOTED)
        return self.one(
            self.draw.choice(TEXTS), "'" + text.replace("'", "'\\''") + "'", f'"{text}"', "a\\ b", "$'a\\tb'"
        )

    def expansion(self, depth):
        name = self.name()
        simple = [f"${name}", f"${{{name}}}", f"${{#{name}}}", "${L[1]:-none}", "${#L[@]}", "$#", "$?", "${1:-one}"]
        simple += [f"${{{name}{sign}}}" for sign in ("#*/", "##*a", "%.*", "%%b*", "/a/z", "//b/", ":1", ":0:1", "^^")]
        if not depth:
            return self.one(*simple)
        return self.one(
            *simple,
            *[lambda: f"${{{self.one(name, 'U')}{self.one(':-', '-', ':+', '+')}{self.operand(depth - 1)}}}"] * 6,
            lambda: f"${{{name}:={self.operand(0)}}}",
            *[lambda: f"$(({self.arithmetic(2)}))"] * 3,
            *[lambda: f"$( {self.subshell(depth - 1)}; echo {self.word(depth - 1)})"] * 3,
            lambda: f"$(printf '%s-' {self.word(0)} {self.word(0)})",
            lambda: f'$({self.one("basename", "dirname")} "x${name}")',
            f"`echo ${name}`",
            outside=(
                *("$U", "$1", "$(uname)", "$RANDOM", "${!A}", f"${{{name}@Q}}", "${L[@]:1}", "$((16#f))", "${@:2}"),
                *(f"${{{name}/[ab]/z}}", f"${{{name}: -1}}", f"$(({name}+1))", "$(echo a | tr a b)", "${L[-1]}", "$*"),
                *("${L[@]}", "${U:?no}", "${L[@]:+z}", "${@:-z}", "${L[@]#p}", "$(cat <<<$A)", "${U:-'q'}", "$_"),
            ),
        )

    def operand(self, depth):
        return self.one("d", "d e", "", '"q r"', lambda: self.expansion(depth), lambda: f'"{self.expansion(depth)}"')

    def word(self, depth):
        return self.one(
            self.literal,
            lambda: f'"{self.expansion(depth)}"',
            lambda: f'"{self.expansion(depth)} {self.draw.choice(TEXTS)}"',
            lambda: f"{self.expansion(depth)}{self.one('', '.z', lambda: '.' + self.literal())}",
            lambda: self.one('"${L[@]}"', '"$@"', '"${L[*]}"', "~/h", '"$*"'),
            outside=("{a,b}", "{1..3}", "/dev/nul*", "~nobody", "$'\\x41'", '$"a"', "a{b}c", "[ab]"),
        )

    def arithmetic(self, depth):
        if not depth:
            return self.one("N", "M", "$N", "2", "0", "5", "010", "0x1f", "-3")
        left, right = self.arithmetic(depth - 1), self.arithmetic(depth - 1)
        sign = self.one(*"+-*<>&|^", "==", "!=", "<=", "&&", "||", ",")
        return self.one(
            *(f"{left} {sign} {right}", f"({left}) {sign} {right}", f"({left}) / 2", f"({left}) % 3", f"!({left})"),
            *(f"{left} ? {right} : 4", f"(M += {right})", "M++", "--N", "N ** 2", left),
            outside=(f"{left} / {right}", "L[0]", "A", "1.5", f"{left} << {right}", "08", "N++ + ++N", "2 -- 1"),
        )

    def test(self):
        value, other = f'"${self.name()}"', self.literal()
        return self.one(
            f"[ {value} = {other} ]",
            f"[ {value} != {other} ]",
            f"test {self.one('-n', '-z')} {value}",
            f"[ ${self.name()} = a ]",
            f'[ "$N" {self.one("-lt", "-ge", "-eq")} 3 {self.one("-a", "-o")} "x${self.name()}" = xa ]',
            f"[ ! {value} -gt 1 ]",
            '[ -z "$U" ]',
            f"[[ ${self.name()} == {self.one('a*', '?', other, '*[0-9]', '$B')} ]]",
            f"[[ -n $A && ( $N -gt 2 || ! $B != {other} ) ]]",
            f"[[ -z $U || $N -lt M && {value} ]]",
            f"(( {self.arithmetic(1)} ))",
            outside=(
                *("[ -d /tmp ]", "[ -f none ]", "[[ $A =~ ^[0-9]+$ ]]", "grep -q a /dev/null", "[[ -v A ]]", "uname"),
                *(
                    "[[ $A < b ]]",
                    "[[ $A == @(a|1) ]]",
                    "cd /none 2>/dev/null",
                    "[ $A $B $C ]",
                    "[ $U = a ]",
                    "ls /none",
                ),
            ),
        )

    def condition(self, depth):
        return self.one(self.test, self.test, "true", "false", lambda: f"! {self.test()}", lambda: self.command(depth))

    def function(self, name):
        self.in_function = True
        local = self.one(
            ":", lambda: f"local {self.name()}={self.word(0)}", f"local {self.name()}=$1 M=4", "declare N=5"
        )
        body, self.in_function = self.block(2), False
        self.functions.append(name)
        return self.one("{}() {{\n{}\n{}\n}}", "function {} {{ {}; {}; }}").format(name, local, body)

    def block(self, depth):
        return self.one("\n", "; ", " # note\n").join(self.statement(depth) for _ in range(self.draw.randint(1, 3)))

    def subshell(self, depth, make=None):
        before, self.loops, self.in_subshell = (self.loops, self.in_subshell), 0, True
        text = (make or self.block)(depth)
        self.loops, self.in_subshell = before
        return text

    def loop(self, depth):
        self.counters += 1
        self.loops, count = self.loops + 1, f"i{self.counters}"
        body, self.loops = self.block(depth), self.loops - 1
        return self.one(
            f"for {self.name()} in {self.word(0)} {self.word(0)}; do {body}; done",
            f"for (({count} = 0; {count} < 2; {count}++)); do\n{body}\ndone",
            f"{{ {count}=0; while [ ${count} -lt 2 ]; do {count}=$(({count} + 1)); {body}; done; }}",
            f"{{ {count}=0; until ((++{count} > 2)); do {body}; done; }}",
            outside=(
                f"for {self.name()} in $(seq {self.draw.randrange(3)}); do {body}; done",
                f"while read -r {self.name()}; do {body}; done <<<'k'",
                f"for {self.name()} in {{1..2}} $U; do {body}; done",
            ),
        )

    def case(self, depth):
        items = [
            f"{self.one('a*', '1|2', '?', '*', self.literal, '$B', '[0-7]')}) {self.block(depth)} "
            + self.one(";;", ";;", ";&", ";;&")
            for _ in range(self.draw.randint(1, 3))
        ]
        return (
            f"case {self.one(lambda: '$' + self.name(), outside=('$(uname)', '$U'))} in\n" + "\n".join(items) + "\nesac"
        )

    def sourced(self, depth):
        before, self.loops = self.loops, 0
        text = self.block(depth) + self.one("", "\nreturn 1", "\n[ $N = 3 ] && return\nA=late")
        self.loops, name = before, f"part{len(self.files)}.sh"
        self.files[name] = text
        return f"{self.one('source', '.')} ./{name}"

    def simple(self, depth):
        name = self.name()
        jumps = [self.one("return", "return 0", "return 3")] * 2 * self.in_function
        jumps += [self.one("break", "continue", "break 2")] * 2 * bool(self.loops)
        jumps += [self.one("exit", "exit 0", "exit 1")] * 2 * self.in_subshell
        calls = [lambda: f"{self.draw.choice(self.functions)} {self.word(0)}"] * 4 * bool(self.functions)
        return self.one(
            *[lambda: f"{name}={self.word(depth)}"] * 5,
            *(lambda: f"{name}+={self.word(0)}", lambda: f"export {name}={self.word(depth)} {self.name()}=$A"),
            *(f"export {name}", f"export -n {name}", f"unset {name}; {name}=u".join(("{ ", "; }")), f"{name}=p true"),
            *(
                lambda: f"N=$(({self.arithmetic(2)}))",
                lambda: f"L+=({self.word(depth)})",
                lambda: f"L=({self.word(0)} z)",
            ),
            *(lambda: f"echo {self.word(depth)}", lambda: f": {self.word(depth)}", "echo hidden >/dev/null", "shift"),
            *(lambda: f"set -- {self.word(0)} s", f"eval '{name}=$B$N'", f'printf -v {name} %s "$B"', "let M=N+1"),
            f"{name}=$(cat <<END\n$B \\$x '$N'\nEND\n)",
            f"trap '{name}=t' {self.one('INT', 'TERM')}" if not self.in_subshell and not self.in_function else ":",
            *jumps,
            *calls,
            outside=(
                *(f"unset {name}", f"read {name} <<<r", f"declare -i {name}", f"declare -n {name}=M", "L[3]=k", "L=w"),
                *(
                    f"readonly {name}",
                    f"trap '{name}=t' {self.one('ERR', 'DEBUG', 'EXIT', 'RETURN')}",
                    "IFS=b",
                    "set -u",
                ),
                *(
                    "set +e",
                    "set -f",
                    "shopt -s lastpipe",
                    "exit 0",
                    "exit 1",
                    "return",
                    "break",
                    f"declare -g {name}=g",
                ),
                *(
                    f"{name}=$(uname)",
                    f"{name}=k {self.one(':', 'eval B=$A', *self.functions)}",
                    "unset 'L[0]'",
                    "cd /",
                ),
                *(
                    "unset -f f0",
                    "f0() { A=again; }",
                    f"local {name}",
                    f"$U export {name}=v",
                    f"command export {name}=c",
                ),
                *(f"declare -x {name}", f"{name}=(m n)", "getopts a A", f"export ${name}", "exec >/dev/null", "set +a"),
                *(
                    f"echo {name}=w >made.sh",
                    "source ./made.sh",
                    f": >${{{name}:=/dev/null}}.out",
                    "mapfile L </dev/null",
                ),
            ),
        )

    def command(self, depth):
        if depth <= 0:
            return self.simple(0)
        inner = depth - 1
        return self.one(
            *[lambda: self.simple(1)] * 6,
            lambda: f"if {self.condition(inner)}; then {self.block(inner)}; fi",
            lambda: (
                f"if {self.condition(inner)}\nthen\n{self.block(inner)}\nelif {self.condition(inner)}; then "
                f"{self.block(inner)}; else {self.block(inner)}\nfi"
            ),
            lambda: f"( {self.subshell(inner)} )",
            lambda: f"{{ {self.block(inner)}; }}{self.one('', ' 2>/dev/null', ' >/dev/null')}",
            lambda: self.loop(inner),
            lambda: self.case(inner),
            lambda: self.sourced(inner),
        )

    def statement(self, depth):
        return self.one(
            *[lambda: self.command(depth)] * 5,
            *[lambda: f"{self.condition(depth - 1)} {self.one('&&', '||')} {self.command(depth - 1)}"] * 2,
            lambda: f"{self.condition(0)} && {self.command(depth - 1)} \\\n || {self.command(depth - 1)}",
            # The first stage prints nothing, or whether it met a closed pipe would be a matter of timing.
            lambda: f"{{ {self.subshell(depth - 1, self.command)}; }} >/dev/null | {self.subshell(0, self.command)}",
            lambda: f"{{ {{ {self.subshell(depth - 1, self.command)}; }} >/dev/null & }}",
        )
