"""The command line of `spillover verify`, and its report as a table."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from spillover.client import admin_client, admin_parser
from spillover.terminal import printable, table
from spillover.verify.checks import Check, Report, Verifier

_TIMEOUT_S = 330.0  # The server gives up on a probe first, and can say why.
_VERDICTS = {"ok": "ok", "mismatch": "MISMATCH", "no_hit": "NO HIT", "not_shared": "not shared"}


def main(argv: Sequence[str]) -> int:
    parser = admin_parser(
        "verify",
        "Sends probe prompts through each tier of a running server's cache, and across its replicas. "
        "Exits with 1 if a page or an answer comes back changed, or if a tier never hits.",
    )
    text = "tokens that a probe caches: at least two pages, and at most a quarter of a pool (default: %(default)s)"
    parser.add_argument("--prefix-tokens", type=int, default=1024, metavar="TOKENS", help=text)
    arguments = parser.parse_args(argv)
    if arguments.prefix_tokens < 1:
        parser.error("--prefix-tokens must be at least 1")

    report = Verifier(admin_client(arguments.url, arguments.admin_api_key, _TIMEOUT_S), arguments.prefix_tokens).run()
    print(json.dumps(asdict(report), indent=2) if arguments.json else "\n".join(map(printable, _describe(report))))
    return 0 if report.ok else 1


def _describe(report: Report) -> Iterator[str]:
    yield (
        f"{report.model} in {report.dtype}: cold runs differ by {report.noise:.1e} in log-probability, "
        f"so up to {report.tolerance:.1e} passes"
    )
    yield from ("", *table(list(map(_row, report.checks))), "", *report.notes)
    if failed := [check for check in report.checks if check.has_failed]:
        yield f"FAILED: {len(failed)} of {len(report.checks)} checks."
    else:
        yield "Passed." if report.checks else "There is nothing to check."


def _row(check: Check) -> dict[str, object]:
    return {
        "tier": check.tier,
        "replica": check.writer if check.reader == check.writer else f"{check.writer} to {check.reader}",
        "tokens hit": f"{check.hit_tokens}/{check.prefix_tokens}",
        "pages equal": f"{check.pages_equal}/{check.pages_compared}" if check.pages_compared else None,
        "difference": f"{check.logprob_difference:.1e}",
        "cold ms": f"{1000 * check.cold_s:.0f}",
        "warm ms": f"{1000 * check.warm_s:.0f}",
        "speed-up": check.speedup and f"{check.speedup:.1f}x",
        "verdict": _VERDICTS[check.verdict],
    }
