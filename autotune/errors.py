"""The errors that reach users. A setting that fails is a result, never one of these."""


class InputError(Exception):
    """Something the user gave cannot be used. The message names the setting, the value and the fix."""


class StudyError(Exception):
    """The study cannot go on, for a reason outside its settings. What it stored is whole."""


class BusyError(InputError):
    """The GPUs are in use, and may come free."""
