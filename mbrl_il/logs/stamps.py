"""Reads time stamps as historians and spreadsheets write them."""

from dataclasses import dataclass

import numpy as np

from mbrl_il.logs.formats import duckdb_connection

HOUR = 3600

_REWRITES = {  # of 20240201233000, 01feb2024 and feb 1 23:30:00 2024, to a date and then a clock
    r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:[-t_ ]?(\d\d):?(\d\d):?(\d\d)?)?(?:\.0$)?": (
        r"\1-\2-\3 \4:\5:\6"
    ),
    r":+$": "",
    r"^(\d\d?)([a-z]{3})(\d)": r"\1-\2-\3",
    r"^([a-z ]+ \d\d?) ([\d:]+)(?: [a-z]+)? (\d{4})$": r"\1 \3 \2",
}
_STAMP = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+)?"
    r"((?:\d{1,4}|[a-z]{3,9})[-/., ]+(?:\d{1,2}|[a-z]{3,9})[-/., ]+\d{1,4})?"
    r"(?:(?:^|[-t ,_:.]+)(\d+)[:.]([0-5]\d)(?:[:.]([0-5]\d)(?:[.,:](\d+))?)?|[ :]*)"
    r" *(?:([ap])\.? ?m\.?)? *(?:(z|utc|gmt)|[a-z]{2,4}t|mes?z)? *(?:([-+])(\d\d?):?(\d\d)?)?$"
)
_PARTS = ["day", "hour", "minute", "second", "fraction", "half", "utc", "sign", "east", "more"]
_CLOCK = """
    3600 * CASE WHEN half = '' THEN whole(hour) ELSE whole(hour) % 12 + 12 * (half = 'p')::INT END
    + 60 * whole(minute) + whole(second) + ('0.' || fraction)::DOUBLE
    - if(sign = '-', -1, 1) * (3600 * whole(east) + 60 * whole(more))
"""
_PLAIN_DATES = ["%d %b %y", "%d %b %Y", "%b %d %y", "%b %d %Y"]
_ORDERS = {
    "day first": ["%d %m %y", "%d %m %Y"],
    "month first": ["%m %d %y", "%m %d %Y"],
    "year first": ["%y %m %d"],
}
# One for each set of dates and hours at which many plants' clocks change.
_ZONES = [
    *("America/New_York", "America/Santiago", "Australia/Sydney", "Pacific/Auckland"),
    *("Europe/London", "Europe/Berlin", "Europe/Helsinki"),
]


@dataclass(frozen=True)
class Stamps:
    """One way to read a column of time stamps."""

    times: np.ndarray  # NaN where a cell holds none
    kind: str  # "local" or "utc" seconds since 1970, "clock" with no date, or any "number"
    order: str = ""  # of the date's parts, where they can be read in another

    @property
    def count(self) -> int:
        return int(np.isfinite(self.times).sum())


def read_stamps(texts: np.ndarray, time_format: str | None) -> list[Stamps]:
    """The readings of `texts` that explain the most cells. 01/02/2024 has two."""
    if time_format:
        failure = f"`time_format` is {time_format!r}, not a pattern such as '%d/%m/%Y %H:%M'."
        with duckdb_connection(failure) as database:
            database.register("cells", {"text": texts})
            query = "SELECT epoch(try_strptime(trim(text), ?)) AS times FROM cells"
            times = _filled(database.execute(query, [time_format]).fetchnumpy()["times"])
        zoned, whole = "%z" in time_format.lower(), "%y" in time_format.lower()
        return [Stamps(times, "utc" if zoned else "local" if whole else "clock")]
    found = _parsed(texts)
    kind = "utc" if found["zoned"].any() else "local"
    dated = [Stamps(_filled(found[order]), kind, order) for order in _ORDERS]
    others = [Stamps(_filled(found[name]), name) for name in ("clock", "number")]
    most = max(each.count for each in dated + others)
    if not (best := [each for each in dated if each.count == most]):
        return [max(others, key=lambda each: each.count)]
    if len(best) == len(dated) and all(
        np.array_equal(each.times, best[0].times, equal_nan=True) for each in best
    ):
        return [Stamps(best[0].times, kind)]
    return best


def _parsed(texts: np.ndarray) -> dict[str, np.ndarray]:
    dates = ", ".join(
        rf"""epoch(if(regexp_matches(date, '^\d{{4}}'),
            try_strptime(date, ['%Y %m %d', '%Y %b %d']),
            try_strptime(date, {formats + _PLAIN_DATES}))) + seconds AS "{order}" """
        for order, formats in _ORDERS.items()
    )
    rewritten = "text"
    for pattern, replacement in _REWRITES.items():
        rewritten = f"regexp_replace({rewritten}, '{pattern}', '{replacement}')"
    query = rf"""
        WITH plain AS (SELECT trim(regexp_replace(lower(text), '[\s\pZ]+', ' ', 'g'), ' ''') AS text
            FROM cells),
        parts AS (SELECT text, unnest(regexp_extract({rewritten}, '{_STAMP}', {_PARTS}))
            FROM plain),
        split AS (SELECT *, {_CLOCK} AS seconds, regexp_replace(
            regexp_replace(day, '([a-z]{{3}})[a-z]*', '\1'), '[-/., ]+', ' ', 'g') AS date
            FROM parts)
        SELECT {dates}, if(day = '' AND contains(text, ':') AND hour != '', seconds, NULL) AS clock,
            TRY_CAST(replace(text, ',', '.') AS DOUBLE) AS number, utc || sign != '' AS zoned
        FROM split
    """
    with duckdb_connection("its time stamps cannot be read.") as database:
        database.execute("CREATE MACRO whole(digits) AS coalesce(TRY_CAST(digits AS DOUBLE), 0)")
        database.register("cells", {"text": texts})
        return database.execute(query).fetchnumpy()


def _filled(column: np.ndarray) -> np.ndarray:
    times = np.ma.filled(column.astype(float), np.nan)
    return np.where(np.isfinite(times), times, np.nan)


def clocks_change(before: np.ndarray, after: np.ndarray, by: int) -> np.ndarray:
    """For each two local times: whether daylight saving moves clocks `by` seconds about then."""
    query = """
        SELECT bool_or(ahead(zone, late) - ahead(zone, early) = $by) AS changes
        FROM jumps, (SELECT unnest($zones) AS zone) GROUP BY place ORDER BY place
    """
    jumps = {
        "place": np.arange(len(before)),
        "early": np.minimum(before, after).round() - HOUR / 2,
        "late": np.maximum(before, after).round() + HOUR / 2,
    }
    with duckdb_connection("its time stamps cannot be read.") as database:
        database.execute(
            "CREATE MACRO ahead(zone, t) AS "
            "t - epoch(timezone(zone, make_timestamp((t * 1e6)::BIGINT)))"
        )
        database.register("jumps", jumps)
        found = database.execute(query, {"by": by, "zones": _ZONES}).fetchnumpy()
    return np.asarray(found["changes"], bool)
