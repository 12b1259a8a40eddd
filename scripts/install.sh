# shellcheck shell=bash
# Functions that install third-party software. Source this file from the root of the repository.
# Each function returns immediately if the software is already installed, and exits the script if it cannot install it.

tools=$PWD/target/tools

# Usage: fail MESSAGE...
# Prints MESSAGE to stderr and exits with status 1.
fail() {
  echo "$0: $*" >&2
  exit 1
}

# Usage: need_programs PROGRAM:DEBIAN_PACKAGE...
# Installs the package of each PROGRAM that is not on PATH. Installing requires root and apt-get.
need_programs() {
  local requirement
  local missing=()
  for requirement in "$@"; do
    command -v "${requirement%:*}" >/dev/null || missing+=("${requirement#*:}")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    fail "install these first: ${missing[*]}"
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Usage: need_node_modules DIRECTORY
# Installs the packages in the package-lock.json of DIRECTORY.
need_node_modules() {
  need_programs node:nodejs npm:npm
  node -e 'process.exit(parseInt(process.versions.node) >= 26 ? 0 : 1)' || fail "Node.js 26 or later is required"
  local installed_lock_file=$1/node_modules/.installed
  cmp -s "$1/package-lock.json" "$installed_lock_file" && return
  (cd "$1" && npm ci --ignore-scripts --no-audit --no-fund)
  cp "$1/package-lock.json" "$installed_lock_file"
}

# Usage: need_npm_files NAME PACKAGE@VERSION SHA256 FILE...
# Verifies the archive of PACKAGE against SHA256 and extracts each FILE into $tools/NAME. No dependency is installed.
need_npm_files() {
  local directory=$tools/$1
  local package=$2
  local expected_sha256=$3
  local archive
  [[ -f $directory/.installed && $(<"$directory/.installed") == "$*" ]] && return
  need_programs npm:npm sha256sum:coreutils tar:tar
  mkdir -p "$directory"
  archive=$directory/$(cd "$directory" && npm pack --loglevel error --ignore-scripts "$package")
  sha256sum --check --status <<<"$expected_sha256  $archive" || fail "the SHA-256 of $package is not $expected_sha256"
  local files=("${@:4}")
  tar -xzf "$archive" -C "$directory" --strip-components 1 "${files[@]/#/package/}"
  rm "$archive"
  echo "$*" >"$directory/.installed"
}

# Prints the path of a Python whose ssl module verifies certificates strictly (3.13 or later).
# A private installation is preferred, because it can be relocated to a directory that another user can access.
find_strict_python() {
  local python
  if [[ ! -x $tools/python/bin/python3 ]] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$tools/python" --override-channels --channel conda-forge python=3.15 >&2
  fi
  for python in "$tools/python/bin/python3" python3.15 python3.14 python3.13 python3; do
    "$python" -c 'import sys; assert sys.version_info >= (3, 13); print(sys.executable)' 2>/dev/null && return
  done
  fail "Python 3.13 or later is required: put it, or micromamba, on PATH"
}

# Usage: need_conda_programs NAME PROGRAM=VERSION...
# Installs the programs from conda-forge into $tools/NAME, unless all are already on PATH, and extends PATH.
need_conda_programs() {
  local directory=$tools/$1
  local requirement
  local absent_programs=
  PATH=$PATH:$directory/bin
  for requirement in "${@:2}"; do
    command -v "${requirement%=*}" >/dev/null || absent_programs+=" ${requirement%=*}"
  done
  [[ $absent_programs ]] || return 0
  command -v micromamba >/dev/null || fail "put these, or micromamba, on PATH:$absent_programs"
  micromamba create --yes --quiet --prefix "$directory" --override-channels --channel conda-forge "${@:2}"
}

# Usage: need_venv NAME REQUIREMENTS
# Creates the Python virtual environment $tools/NAME with the packages in the file REQUIREMENTS.
need_venv() {
  local venv=$tools/$1
  local python
  cmp -s "$2" "$venv/.installed" && [[ -x $venv/bin/python ]] && return
  python=$(find_strict_python)
  "$python" -m venv --clear "$venv"
  "$venv/bin/python" -m pip install --quiet --requirement "$2"
  cp "$2" "$venv/.installed"
}

# Installs PostgreSQL and adds its server programs to PATH, which Debian's package does not do.
need_postgres() {
  local directory
  compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null || need_programs postgres:postgresql
  for directory in /usr/lib/postgresql/*/bin; do PATH=$directory:$PATH; done
  need_programs openssl:openssl setpriv:util-linux
}
