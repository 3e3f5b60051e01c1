# shellcheck shell=bash
# Installs missing programs from the system's package manager: apt or Homebrew.

PATH=$PATH:/usr/sbin:/usr/local/sbin

# has_program PROGRAM: succeeds if PROGRAM is in PATH or in another directory that the tests search.
has_program() {
    local directory
    for directory in /usr/lib/postgresql/*/bin {/opt/homebrew,/usr/local}/opt/postgresql*/bin \
        target/valkey/bin; do
        [[ -x $directory/$1 ]] && return
    done
    command -v "$1" >/dev/null
}

apt_get() {
    local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@")
    if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi
}

# install_npm_packages DIRECTORY NAME@VERSION...: installs the packages into DIRECTORY.
install_npm_packages() {
    install_missing npm:npm:node
    if (($(node --print 'process.versions.node.split(".")[0]') < 26)); then
        echo "The tests require Node.js 26 or later, but found $(node --version)" >&2
        exit 1
    fi
    npm install --silent --prefix "$1" --ignore-scripts --no-audit --no-fund --prefer-offline \
        --save-exact "${@:2}"
}

# install_python_packages DIRECTORY NAME==VERSION...: installs the packages into a virtual environment.
install_python_packages() {
    if [[ ! -x $1/bin/pip ]]; then
        install_missing python3:python3:python
        python3 -c 'import ensurepip' 2>/dev/null || apt_get install -y python3-venv
        python3 -m venv "$1"
    fi
    "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# install_missing PROGRAM:APT_PACKAGE:BREW_FORMULA...: installs the package of each missing PROGRAM.
install_missing() {
    local entry program package formula packages=() formulae=()
    for entry; do
        IFS=: read -r program package formula <<<"$entry"
        if ! has_program "$program"; then
            packages+=("$package")
            formulae+=("${formula:-$package}")
        fi
    done
    if ((${#packages[@]} == 0)); then
        return
    elif has_program apt-get; then
        echo "Installing with apt: ${packages[*]}" >&2
        apt_get update
        apt_get install -y --no-install-recommends "${packages[@]}"
    elif has_program brew; then
        echo "Installing with Homebrew: ${formulae[*]}" >&2
        brew install "${formulae[@]}"
    else
        echo "Install these packages, then run this again: ${packages[*]}" >&2
        exit 1
    fi
}
