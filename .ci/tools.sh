# shellcheck shell=bash
# Installs missing programs under target/, without root. The scripts beside this one source it from the checkout's root.

tools="$PWD/target/ci-tools"
export PATH="$tools/conda/bin:$tools/bin:$PATH"

# Each argument is PROGRAM, or PROGRAM:PACKAGE where conda-forge has another name for it.
install_from_conda() {
  local packages=() tool installer action=create
  for tool in "$@"; do
    command -v "${tool%%:*}" >/dev/null || packages+=("${tool#*:}")
  done
  ((${#packages[@]})) || return 0
  installer=$(command -v micromamba || command -v conda) || {
    echo "micromamba or conda is needed to install: ${packages[*]}" >&2
    return 1
  }
  if [[ -d $tools/conda/conda-meta ]]; then action=install; fi
  "$installer" "$action" --yes --quiet --prefix "$tools/conda" --override-channels --channel conda-forge "${packages[@]}"
}

# conda-forge's Prometheus has no promtool, so it is unpacked from the package of Debian or Ubuntu. Fails elsewhere.
install_promtool() {
  command -v promtool >/dev/null && return
  command -v apt-get >/dev/null || return
  local apt=(apt-get -qq -o "Dir::State::Lists=$tools/apt" -o "Dir::Cache=$tools/apt")
  mkdir -p "$tools/apt/partial" "$tools/bin"
  (
    cd "$tools/apt" && "${apt[@]}" update &&
      { "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus; } &&
      dpkg --extract ./*.deb unpacked && cp unpacked/usr/bin/promtool "$tools/bin"
  )
}
