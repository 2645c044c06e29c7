# Shared by scripts/demo, scripts/gpu and scripts/test. Set PYTHON to choose the interpreter.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"
python=${PYTHON:-python3}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_packages NAME...: installs those Debian or Ubuntu packages that are missing.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "Without apt-get, install your system's counterparts of: $*" >&2
        return 0
    fi
    local name missing=()
    for name in "$@"; do
        [ "$(dpkg-query -W -f='${db:Status-Status}\n' "$name" 2>/dev/null | sort -u)" = installed ] ||
            missing+=("$name")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing system packages: ${missing[*]}" >&2
    as_root apt-get update -qq >&2 || true # One unreachable source should not stop us.
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

check_python() {
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "staged needs Python 3.11 or later. Set PYTHON to one." >&2
        return 1
    fi
}

# install_wheels FOLDER TARGET: puts FOLDER's wheels in TARGET, offline, and TARGET on PYTHONPATH.
install_wheels() {
    check_python
    local wheels=("$1"/*.whl) pip=("$1"/pip-*.whl)
    if [ ! -f "${wheels[0]}" ]; then
        echo "There are no wheels in $1." >&2
        return 2
    fi
    rm -rf "$2"
    # pip runs from its own wheel, if there is one, so the machine needs neither pip nor venv.
    PYTHONPATH="${pip[0]}" "$python" -m pip install --quiet --no-index --no-deps --no-compile \
        --disable-pip-version-check --target "$2" "${wheels[@]}" >&2
    export PYTHONPATH="$2${PYTHONPATH:+:$PYTHONPATH}"
}

# install_staged [EXTRA]: puts this checkout, with that extra, into .venv.
install_staged() {
    check_python
    local extra=${1:+[$1]} stamp="$venv/installed-${1:-core}"
    if [ ! -x "$venv/bin/pip" ]; then
        "$python" -c 'import ensurepip' 2>/dev/null ||
            install_packages "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
        "$python" -m venv --clear "$venv"
    fi
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing staged$extra into $venv" >&2
        "$venv/bin/pip" install --quiet --no-compile --editable "$root$extra" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
}

# from_conda_forge FOLDER ARGUMENT...: makes an environment there.
from_conda_forge() {
    command -v micromamba >/dev/null || install_packages micromamba || {
        echo "This needs a program from conda-forge. Install micromamba, which fetches it." >&2
        return 1
    }
    micromamba create --quiet --yes --channel conda-forge --prefix "$@" >&2
}

# install_foreign FOLDER PYTHON_VERSION PIP_ARGUMENT...: another system's wheels for the CPU's tests.
install_foreign() {
    local folder=$1 version=$2
    shift 2
    install_staged
    rm -rf "$folder"
    "$venv/bin/pip" install --quiet --target "$folder" --python-version "$version" \
        --only-binary :all: --no-compile "$@" "$root[test-cpu]" >&2
    rm -r "$folder/staged" # The tests import this checkout.
}
