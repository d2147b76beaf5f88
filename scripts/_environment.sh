# Sourced by the other scripts: makes .venv, and fills it when it is new or pyproject.toml or the C++ has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin
# Compiling every module that pip installs takes a minute. Python compiles the few that it imports, and must keep them.
unset PYTHONDONTWRITEBYTECODE

# Shows a line for each download and each file that is compiled, and all that pip said if it fails.
install() {
    local log=$root/.venv/install.log
    PATH=$bin:$PATH "$bin/pip" install --verbose --no-compile --disable-pip-version-check "$@" 2>&1 | tee "$log" |
        awk '/^Collecting|^Installing collected|^ *\[[0-9]+\/[0-9]+\]|Warning:/ { print "  " substr($0, 1, 76); fflush() }' >&2 ||
        { cat "$log" >&2; return 1; }
}

# The kernels are built in place, against the jaxlib in .venv, so another extra compiles nothing again.
use_extra() {
    local stamp=$root/.venv/installed-$1 sources
    sources=$(cd "$root" && cat pyproject.toml jaxdrift/*/*.{h,cpp,cu} jaxdrift/*/CMakeLists.txt tests/*/*.cpp | cksum)
    sources+=" ${JAXDRIFT_PORTABLE:-} ${JAXDRIFT_CUDA:-}"
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$sources" ] && return
    echo "Installing jaxdrift[$1] in .venv, and compiling its kernels" >&2
    [ -x "$bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    install jaxlib scikit-build-core cmake ninja
    install --no-build-isolation --editable "$root[$1]"
    echo "$sources" > "$stamp"
}

use_dev() { JAXDRIFT_STAND_IN=ON use_extra dev; }
