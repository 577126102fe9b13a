"""Units of time."""

SECOND = 10**9  # Times are nanoseconds since the epoch, unless their name says otherwise.
NEVER = 2**63 - 1
WINDOW_SECONDS, HOUR_SECONDS, DAY_SECONDS = 20, 3600, 86400
