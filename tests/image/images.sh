# shellcheck shell=bash
# Creates two base images from this machine's files, and builds the Dockerfile on them.

export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker

buildah=(buildah --root "$WORK/storage" --runroot "$WORK/run" --storage-driver vfs)
cargo_home=${CARGO_HOME:-$HOME/.cargo}
sysroot=$(rustc --print sysroot)
target_directory=$(realpath "${CARGO_TARGET_DIR:-target}")
node_directory=$(dirname "$(realpath "$(command -v node)")")
tool_mounts=(--volume /usr:/usr:ro --volume /etc/alternatives:/etc/alternatives:ro)
[[ $node_directory == /usr/* ]] || tool_mounts+=(--volume "$node_directory:$node_directory:ro")

buildah() {
  command "${buildah[@]}" "$@"
}

# Usage: commit_base_image NAME DIRECTORY CONFIG_OPTION...
# Creates the image NAME with DIRECTORY as its root file system.
commit_base_image() {
  local container
  install -d -m 1777 "$2/tmp"
  # Concurrent `buildah run` commands in one container would race to create these mount points.
  mkdir -p "$2"/{dev,proc,sys,run,etc}
  container=$(buildah from scratch)
  buildah copy --quiet "$container" "$2" /
  buildah config "${@:3}" "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

# `tools` is empty, and is used with this machine's /usr mounted into it. It serves as the build image and the agent.
# `runtime` replaces the default RUN_IMAGE: it has the C libraries and the public root certificates, and no shell.
create_base_images() {
  local name
  local library
  mkdir -p "$WORK/tools/usr" "$WORK/tools/etc"
  for name in bin lib lib64; do ln -s "usr/$name" "$WORK/tools/$name"; done
  commit_base_image tools "$WORK/tools" --env "PATH=$sysroot/bin:$node_directory:/usr/local/bin:/usr/bin" \
    --env "CARGO_HOME=$cargo_home" --env "CARGO_TARGET_DIR=$target_directory" --env CARGO_NET_OFFLINE=true

  for library in $(ldd "$target_directory/debug/sentinel" | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do
    install -D "$library" "$WORK/runtime$library"
  done
  commit_base_image runtime "$WORK/runtime" --env PATH=/usr/local/bin:/usr/bin
}

build_image() {
  # The Dockerfile mounts a cache under /usr/local, which must therefore be writable.
  mkdir "$WORK/local"
  local path
  local mounts=("${tool_mounts[@]}" --volume "$WORK/local:/usr/local" --volume "$target_directory:$target_directory")
  for path in "$sysroot" "$cargo_home/registry" "$cargo_home/config.toml"; do
    [[ ! -e $path ]] || mounts+=(--volume "$path:$path:ro")
  done
  TMPDIR=$WORK buildah build --pull-never --tag sentinel "${mounts[@]}" --build-arg BUILD_IMAGE=localhost/tools \
    --build-arg RUN_IMAGE=localhost/runtime --build-arg PROFILE=dev --build-arg "CARGO_FLAGS=$CARGO_FLAGS" .
  buildah images sentinel
}

# Sets the arrays start_command and health_command from the image's configuration.
# shellcheck disable=SC2034
read_image_commands() {
  mapfile -t start_command < <(buildah inspect --type image sentinel | jq -r '.Docker.config | .Entrypoint + .Cmd | .[]')
  mapfile -t health_command < <(buildah inspect --type image sentinel | jq -r '.Docker.config.Healthcheck.Test[1:][]')
}
