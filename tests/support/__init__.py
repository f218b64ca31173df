from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""Without these, Ray reports usage, and finds and binds this machine's network address."""
RAY_IS_BARRED = False
"""True during a test that lacks the mark `ray`, so that none can start it unmarked."""
