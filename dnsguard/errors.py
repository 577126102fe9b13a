"""The errors that the user can fix, which are reported as one line with no traceback."""


class InputError(Exception):
    """Bad input or usage. The message is one line that names the cause and the fix."""


class DamagedStateError(InputError):
    """The state directory cannot be read or written. The daemon keeps running without it."""
