"""The command line of `spillover verify`, and its report as a table."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from spillover.client import DEFAULT_URL, KEY_VARIABLE, Client, printable, table
from spillover.options.flags import Parser
from spillover.verify.checks import Check, Report, Verifier

_TIMEOUT_S = 330.0  # The server gives up on a probe first, and can say why.
_VERDICTS = {"ok": "ok", "mismatch": "MISMATCH", "no_hit": "NO HIT", "not_shared": "not shared"}


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="spillover verify",
        description="Sends probe prompts through each tier of a running server's cache, and across its replicas. "
        "Exits with 1 if a page or an answer comes back changed, or if a tier never hits.",
        allow_abbrev=False,
    )
    parser.add_argument("url", metavar="URL", nargs="?", help=f"of the server (default: {DEFAULT_URL})")
    parser.add_argument("--admin-api-key", metavar="KEY", help=f"also {KEY_VARIABLE}")
    parser.add_argument(
        "--prefix-tokens",
        type=int,
        default=1024,
        metavar="TOKENS",
        help="tokens that a probe caches: at least two pages, and at most a quarter of a pool (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    arguments = parser.parse_args(argv)
    if arguments.prefix_tokens < 1:
        parser.error("--prefix-tokens must be at least 1")

    report = Verifier(Client(arguments.url, arguments.admin_api_key, _TIMEOUT_S), arguments.prefix_tokens).run()
    print(json.dumps(asdict(report), indent=2) if arguments.json else "\n".join(map(printable, _describe(report))))
    return 0 if report.ok else 1


def _describe(report: Report) -> Iterator[str]:
    yield (
        f"{report.model} in {report.dtype}: cold runs differ by {report.noise:.1e} in log-probability, "
        f"so up to {report.tolerance:.1e} passes"
    )
    headings = "tier|replica|tokens hit|pages equal|difference|cold ms|warm ms|speed-up|verdict"
    yield from table(headings, list(map(_row, report.checks)))
    yield from ("", *report.notes)
    if failed := [check for check in report.checks if check.has_failed]:
        yield f"FAILED: {len(failed)} of {len(report.checks)} checks."
    else:
        yield "Passed." if report.checks else "There is nothing to check."


def _row(check: Check) -> list[object]:
    return [
        check.tier,
        check.writer if check.reader == check.writer else f"{check.writer} to {check.reader}",
        f"{check.hit_tokens}/{check.prefix_tokens}",
        f"{check.pages_equal}/{check.pages_compared}" if check.pages_compared else None,
        f"{check.logprob_difference:.1e}",
        f"{1000 * check.cold_s:.0f}",
        f"{1000 * check.warm_s:.0f}",
        check.speedup and f"{check.speedup:.1f}x",
        _VERDICTS[check.verdict],
    ]
