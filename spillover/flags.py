"""The command line's grammar, derived from the table of options."""

import argparse
from collections.abc import Sequence
from typing import Literal, NoReturn, get_args, get_origin

from spillover import __version__, config_file
from spillover.access_options import take_keys_from_environment
from spillover.errors import ConfigError
from spillover.options import ALIASES, ServeOptions, dashed, unknown_option

# Each is a module of `spillover.bench` whose `main` reads the rest of the command line.
BENCHMARKS = {
    "kernels": "each kernel beside the device's measured limits",
    "latency": "prefill and decode of one batch, with no server",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """In place of a screenful of usage."""
        raise ConfigError(f"{message}; see {self.prog} --help")


def benchmark_name(argv: Sequence[str]) -> str:
    """Which benchmark `spillover bench ...` asks for. The arguments after its name are its own."""
    return str(_parser().parse_args(argv[:2]).benchmark)


def serve_options(argv: Sequence[str]) -> ServeOptions:
    """The options that `spillover serve ...` asks for, in its config file and its flags."""
    arguments, unknown = _parser().parse_known_args(argv)
    for argument in unknown:
        if argument.startswith("-"):
            raise unknown_option(argument.partition("=")[0], map(_flag, [*ServeOptions.names(), "config", "help"]))
    if unknown:
        raise ConfigError(f"unexpected argument {unknown[0]!r}; serve takes one model, and a switch takes no value")

    flags = {name: value for name, value in vars(arguments).items() if name in ServeOptions.model_fields}
    if arguments.MODEL is not None and flags.setdefault("model", arguments.MODEL) != arguments.MODEL:
        raise ConfigError(f"two models given: {arguments.MODEL!r} and {flags['model']!r}")
    from_file = {} if arguments.config is None else config_file.read_file(arguments.config)
    return ServeOptions.compose(from_file, take_keys_from_environment(), flags)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="spillover",
        description="Serves language models with a KV cache that spills to host memory and a shared store.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"spillover {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    serve = commands.add_parser(
        "serve",
        help="serve a model over an OpenAI-compatible API",
        usage="spillover serve MODEL [options]",
        epilog="example: spillover serve HuggingFaceTB/SmolLM2-135M-Instruct --hicache-size 4GiB",
        allow_abbrev=False,
    )
    serve.add_argument("MODEL", nargs="?", help=ServeOptions.model_fields["model"].description)
    serve.add_argument("--config", metavar="FILE", help="a YAML or JSON file of these options; flags win over it")
    for name in ServeOptions.model_fields:
        add_flag(serve, name)
    bench = commands.add_parser("bench", help="measure this machine", allow_abbrev=False)
    benchmarks = bench.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)
    for name, text in BENCHMARKS.items():
        benchmarks.add_parser(name, help=text)
    return parser


def add_flag(parser: argparse.ArgumentParser, name: str) -> None:
    """A flag only collects text. The table checks it, as it does a config file's."""
    field = ServeOptions.model_fields[name]
    flags = [_flag(name), *(_flag(alias) for alias, target in ALIASES.items() if target == name)]
    text = field.description or ""
    if field.annotation is bool:
        parser.add_argument(*flags, action="store_true", default=argparse.SUPPRESS, help=text)
        return
    if name == "api_key":
        parser.add_argument(*flags, nargs="+", action="extend", default=argparse.SUPPRESS, metavar="KEY", help=text)
        return
    if isinstance(field.default, str | int | float):
        text += f" (default: {field.default})"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    metavar = "|".join(choices) or ("NUMBER" if field.annotation is float else name.rpartition("_")[2].upper())
    parser.add_argument(*flags, default=argparse.SUPPRESS, metavar=metavar, help=text)


def _flag(name: str) -> str:
    return f"--{dashed(name)}"
