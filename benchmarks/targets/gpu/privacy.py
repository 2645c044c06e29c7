"""Takes paths, the user's name and the host's name out of text that will be published."""

import contextlib
import getpass
import platform
import re
from pathlib import PurePosixPath

#: A traceback quotes its paths, which may then hold spaces.
_PATH = re.compile(r'(?<=")/[^"\n]+(?=")|(?<![\w.)\]/])~?(?:/[^\s/:,;\'"()]+){2,}')


def _names():
    names = {platform.node(): "HOST"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    return names


def anonymous(text):
    text = _PATH.sub(lambda path: PurePosixPath(path[0]).name, text)
    for name, stand_in in _names().items():
        if name:
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", stand_in, text)
    return text
