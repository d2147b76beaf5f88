# Sourced by the other scripts: makes .venv, and fills it when it is new or pyproject.toml or the C++ has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin

use_extra() {
    local stamp=$root/.venv/installed-$1 sources
    sources=$(cd "$root" && cat pyproject.toml jaxdrift/*/*.{h,cpp,cu} jaxdrift/*/CMakeLists.txt tests/*/*.cpp | cksum)
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$sources" ] && return
    echo "Installing jaxdrift[$1] in .venv, and compiling its kernels" >&2
    [ -x "$bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    "$bin/pip" install --quiet --quiet --disable-pip-version-check --editable "$root[$1]" >&2
    echo "$sources" > "$stamp"
}
