"""Calling one of this package's functions in a fresh Python."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from truewarp.errors import TruewarpError

_CHILD = """
import json, pkgutil, sys
sys.path[:], target, arguments = json.loads(sys.argv[1])
print(json.dumps(pkgutil.resolve_name(target)(*arguments)))
"""
# Items have a pipe of their own, because libraries print on standard output.
_STREAMING_CHILD = """
import json, pkgutil, sys
sys.path[:], target, (descriptor, *arguments) = json.loads(sys.argv[1])
try:
    with open(descriptor, "w") as pipe:
        for item in pkgutil.resolve_name(target)(*arguments):
            print(json.dumps(item), file=pipe, flush=True)
except KeyboardInterrupt:
    sys.exit(130)
"""


def _command(function: Callable[..., Any], arguments: tuple[Any, ...], script: str = _CHILD) -> list[str]:
    request = [sys.path, f"{function.__module__}:{function.__name__}", arguments]
    return [sys.executable, "-P", "-c", script, json.dumps(request)]


def call(function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str]) -> Any:
    """Return the function's result. It and the arguments travel as JSON."""
    command = _command(function, arguments)
    child = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    if child.returncode:
        raise TruewarpError(f"a child process ended with status {child.returncode}: {child.stderr[-1000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def stream(generator: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    """Yield the generator's items as they come. If its process dies, raise after the last that came."""
    reading, writing = os.pipe()
    command = _command(generator, (writing, *arguments), _STREAMING_CHILD)
    with open(reading) as pipe, subprocess.Popen(command, pass_fds=[writing]) as child:  # noqa: PTH123
        os.close(writing)
        try:
            yield from map(json.loads, pipe)
            status = child.wait()
        finally:
            child.send_signal(signal.SIGINT)
    if status:
        raise TruewarpError(f"its process ended with status {status}")


@contextlib.contextmanager
def in_background(function: Callable[..., Any], *arguments: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run the function in silence. On leaving, stop it and the compilers that it started."""
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(_command(function, arguments), start_new_session=True, **silent) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGTERM)
