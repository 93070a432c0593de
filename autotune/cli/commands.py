"""Commands as click should treat them here: listed in the order of use, with grouped options and an example."""

import textwrap
from collections.abc import Iterable
from typing import Any

import click

_CANNOT_BE_COMBINED = {
    "--space": "Give one; a space file can start from a built-in space with `extends:`.",
    "--gpu": "List the GPUs in one, as in --gpu 0,1.",
    **dict.fromkeys(["--from", "--workload", "--objective"], "A study has one; `autotune sweep` takes several."),
    **dict.fromkeys(["--config", "--sampler", "--after"], "A study has one."),
}
"""Whoever repeats these wants both. Others are repeated to override a script's defaults."""
_OPTION_COLUMN = 26


class Option(click.Option):
    """An option that is shown under a heading."""

    def __init__(self, *names: Any, heading: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.heading = heading


class Command(click.Command):
    """A command with an example. It does not keep the last of two values in silence, as click would."""

    def __init__(self, *arguments: Any, example: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.example = f"autotune {self.name} {example}"

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        mentions = self.make_parser(ctx).parse_args(list(args))[2]
        for option in dict.fromkeys(mentions):
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and mentions.count(option) > 1 and not ctx.resilient_parsing:
                if advice := _CANNOT_BE_COMBINED.get(name := option.opts[-1]):
                    raise click.UsageError(f"{name} is given twice. {advice}", ctx)
                click.echo(f"Warning: {name} is given twice, and the last one counts.", err=True)
        return super().parse_args(ctx, args)

    def option_groups(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        """Each option as it is typed, with its help, by heading."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for option in self.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                groups.setdefault(getattr(option, "heading", "Options"), []).append((record[0], option.help or ""))
        return groups

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\nExample:\n  {self.example}\n")
        for heading, options in self.option_groups(ctx).items():
            formatter.write(f"\n{heading}:\n")
            for typed, meaning in options:
                _write_entry(formatter, typed, meaning.splitlines(), _OPTION_COLUMN)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for paragraph in self.paragraphs:
            formatter.write("\n")
            _write_entry(formatter, "", [paragraph], 2)

    @property
    def paragraphs(self) -> list[str]:
        return [" ".join(paragraph.split()) for paragraph in (self.help or "").split("\n\n")]


class WithVllmFlags(Command):
    """A command for which whatever follows `--` is vLLM's, and arrives as `args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} vLLM's own flags go after --.", ctx) from None
        ctx.params["args"] = tuple(args[split + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- VLLM FLAGS]"]


class Program(click.Group):
    """The group of all commands, which lists them in the order in which they were defined."""

    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("\nCommands:\n")
        column = max(map(len, self.commands)) + 4
        for name, command in self.commands.items():
            assert isinstance(command, Command)
            _write_entry(formatter, name, command.paragraphs[:1], column)
            formatter.write(f"{'':{column}}  {command.example}\n")
        formatter.write("\n`autotune COMMAND --help` lists its options, and --version gives the version.\n")


def _write_entry(formatter: click.HelpFormatter, term: str, lines: Iterable[str], column: int) -> None:
    """Write a term and its lines from this column on. Click itself would break an option's name at its hyphens."""
    width = formatter.width - column
    wrapped = [
        part for line in lines for part in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
    ]
    if len(term) + 4 > column and term:
        wrapped.insert(0, "")
    for line in wrapped:
        formatter.write(f"  {term:{column - 2}}{line}".rstrip() + "\n")
        term = ""
