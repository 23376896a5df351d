# Sourced by the other scripts: `use_environment EXTRAS` creates or updates .venv and sets $python.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python

use_environment() {
    local stamp=$root/.venv/installed-$1
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing torchdensity[$1] into .venv" >&2
        "$python" -m pip install --quiet "torch==${TORCH_VERSION:-2.13.0}" >&2
        # CUDA builds of torch bring their own Triton; beside a CPU build, test on the oldest supported.
        if [ "$1" = dev ] && [ "$(uname)" = Linux ] && ! "$python" -c "import triton" 2>/dev/null; then
            "$python" -m pip install --quiet "triton==3.6.0" >&2
        fi
        "$python" -m pip install --quiet --editable "$root[$1]" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
}
