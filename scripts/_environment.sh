# Sourced by the other scripts: makes .venv, and fills it when it is new or pyproject.toml or the C++ has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin
# Compiling every module that pip installs takes a minute. Python compiles the few that it imports, and must keep them.
unset PYTHONDONTWRITEBYTECODE

# Shows a line for each download, and all that pip said if it fails.
install() {
    local log=$root/.venv/install.log
    "$bin/pip" install --no-compile --disable-pip-version-check "$@" 2>&1 | tee "$log" |
        { grep --line-buffered -Eo '^(Collecting|Installing collected).{0,60}' >&2 || true; } ||
        { cat "$log" >&2; return 1; }
}

# In place, so that a change or another extra compiles only what it must.
build_kernels() {
    local folder=$root/jaxdrift/_native/kernels
    "$bin/cmake" -S "$folder" -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM="$bin/ninja" \
        -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$bin/python" \
        -DJAXDRIFT_PORTABLE="${JAXDRIFT_PORTABLE:-OFF}" -DJAXDRIFT_STAND_IN="${JAXDRIFT_STAND_IN:-OFF}" >/dev/null &&
        TERM=dumb "$bin/cmake" --build "$folder" >&2
}

# The extra with the build of JAX that this machine's card and driver take, if it has any. CUDA 13 needs a card of
# compute capability 7.5 or more.
cuda_extra() {
    local driver oldest
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+') || return 0
    oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -n | head -1)
    if ((driver >= 580 && oldest >= 75)); then
        echo cuda
    elif ((driver >= 525)); then
        echo cuda12
    else
        echo "Warning: JAX needs NVIDIA's driver 525 or newer, and this is $driver, so the CPU does the work" >&2
    fi
}

use_extra() {
    local stamp=$root/.venv/installed-$1 sources cuda extras
    cuda=$(cuda_extra)
    extras=$1${cuda:+,$cuda}
    sources=$(cd "$root" && cat pyproject.toml jaxdrift/_native/{*.h,rules/*.h,kernels/*.{h,cpp,cu},kernels/CMakeLists.txt} tests/*/*.cpp | cksum)
    sources+=" ${JAXDRIFT_PORTABLE:-} $extras"
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$sources" ] && return
    echo "Installing jaxdrift[$extras] in .venv, and compiling its kernels" >&2
    [ -x "$bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    # The kernels need only these, and compile while pip fetches the rest.
    install --no-deps jaxlib cmake ninja scikit-build-core packaging pathspec
    build_kernels &
    install --no-build-isolation --config-settings=wheel.cmake=false --editable "$root[$extras]"
    if ! wait $!; then
        [[ "${JAXDRIFT_PORTABLE:-} ${JAXDRIFT_STAND_IN:-}" != *ON* ]] || return 1
        rm -f "$root"/jaxdrift/_native/kernels-*.so
        echo "Warning: the kernels did not compile, so everything runs on JAX" >&2
    fi
    echo "$sources" > "$stamp"
}

use_dev() { JAXDRIFT_STAND_IN=ON use_extra dev; }
