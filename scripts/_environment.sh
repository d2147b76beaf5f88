# Sourced by the other scripts: makes .venv, and fills it when it is new or pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin

use_extra() {
    local stamp=$root/.venv/installed-$1
    cmp -s "$root/pyproject.toml" "$stamp" && return
    echo "Installing jaxdrift[$1] in .venv" >&2
    [ -x "$bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    "$bin/pip" install --quiet --quiet --disable-pip-version-check --editable "$root[$1]" >&2
    cp "$root/pyproject.toml" "$stamp"
}
