"""The one error that is the user's to fix."""


class InputError(Exception):
    """Bad input or usage. The message is one line that names the cause and the fix."""


class DamagedStateError(InputError):
    """A state cannot be read or written. The daemon goes on without it."""
