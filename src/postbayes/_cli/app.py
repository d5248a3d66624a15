"""Parse the arguments, run the command, and turn what goes wrong into a message and an exit code."""

import warnings
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from postbayes._cli import cache, certifying, commands, series
from postbayes._cli.console import tell, with_flags
from postbayes._cli.demo import demo
from postbayes._errors import Error, FitError, FitWarning

FAILED = 1
BAD_INPUT = 2


def run(argv: Sequence[str], load_library: Callable[[], None]) -> int:
    """Run one command. `load_library` is called once it is clear that more than help is wanted."""
    try:
        command, bound, _ = _app().parse_args(list(argv), print_error=False, exit_on_error=False)
    except CycloptsError as error:
        name = [word for word in argv[:1] if word in (each.__name__ for each in _COMMANDS)]
        tell(f"Error: {error}\nSee: {' '.join(['postbayes', *name, '--help'])}")
        return BAD_INPUT
    if command in _COMMANDS:
        load_library()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", FitWarning)
            warnings.showwarning = _show_warning
            command(*bound.args, **bound.kwargs)
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        tell("\n".join([f"Error: {with_flags(error)}", *getattr(error, "__notes__", [])]))
        return FAILED if isinstance(error, FitError | OSError) else BAD_INPUT
    except MemoryError:
        tell("Error: There is not enough memory. Try fewer draws, rows or terms.")
        return FAILED
    return 0


_COMMANDS = (
    demo,
    commands.fit,
    commands.compare,
    commands.check,
    commands.predict,
    certifying.certify,
    series.track,
    series.changepoints,
)


def _app() -> App:
    app = App(
        name="postbayes",
        help="Robust, calibrated posteriors from a table and a formula. Start with `postbayes demo`.",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for position, command in enumerate(_COMMANDS):
        app.command(command, sort_key=position)
    return app


def _version() -> str:
    from importlib.metadata import version

    return version("postbayes")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not cache.mend(str(message)):
        tell(f"Warning: {with_flags(message)}")
