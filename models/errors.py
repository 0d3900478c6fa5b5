"""Errors that a user can act on. Any other exception out of opwright is a bug in it."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


class OpwrightError(Exception):
    """The base of every error below."""

    exit_status = 2


class InputError(OpwrightError):
    """A bad call, or a file that cannot be read."""


class DefinitionError(OpwrightError):
    """A mistake in the definition of an op or in its kernel."""


class RunError(OpwrightError):
    """A runtime refused the model or failed on its inputs."""

    exit_status = 1


class IllegalModelError(OpwrightError):
    """Some nodes cannot be made to run on the target."""

    exit_status = 1


class UnverifiedError(OpwrightError):
    """There was no input on which two models could be compared."""

    exit_status = 1


class MismatchError(OpwrightError):
    """Two computations that should agree do not."""

    exit_status = 1
