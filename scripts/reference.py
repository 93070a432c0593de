"""Print docs/options.md from the command line's own help: python scripts/reference.py > docs/options.md"""

import re

import click

from autotune.cli.main import cli

INTRODUCTION = """# Commands and options

This page is generated from `autotune --help` by `scripts/reference.py`.

A time is written as `90s`, `45m` or `1h30m`. A length in tokens may end in `K` (1,024) or `k` (1,000). An option that
is given twice draws a warning and the last one counts, unless both values seem to be meant, which is an error.

| Exit code | Meaning |
|---|---|
| 0 | It is done. |
| 1 | Nothing usable was found, or the study had to stop. |
| 2 | The input cannot be used. |
| 3 | `compare` could not tell. |
| 130 | It was interrupted. |"""


def as_markdown(text):
    """The text for a table's cell, with options and values that Markdown would garble as code."""
    text = re.sub(r"(?<![\w`])(--?[a-z][\w-]*|'[^' ]+'|\$\w+)", r"`\1`", text)
    return text.replace("|", "\\|").replace("\n", "<br>")


def main():
    print(INTRODUCTION)
    of_run = [*cli.commands["run"].option_groups(click.Context(cli)).values()]
    for name, command in cli.commands.items():
        context = click.Context(command, info_name=name)
        usage = " ".join(["autotune", name, *command.collect_usage_pieces(context)])
        print(f"\n## {name}\n\n`{usage}`\n\n{as_markdown(' '.join(command.paragraphs))}")
        shared = []
        for heading, options in command.option_groups(context).items():
            known = [option for option in options if name != "run" and any(option in group for group in of_run)]
            shared += [f"`{typed.split()[0]}`" for typed, _ in known]
            if own := [option for option in options if option not in known]:
                print(f"\n| {heading} | Meaning |\n|---|---|")
                for typed, meaning in own:
                    print("| `{}` | {} |".format(typed.replace("|", "\\|"), as_markdown(meaning)))
        if shared:
            print(f"\nAs in `run`, it takes {', '.join(shared)}.")


if __name__ == "__main__":
    main()
