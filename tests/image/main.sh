# shellcheck shell=bash
# Builds the image and tests it, standalone and in each Compose project. scripts/image runs this in new namespaces.
set -euo pipefail
source tests/image/expect.sh
source tests/image/images.sh

ip link set lo up
create_base_images
build_image
read_image_commands

container=$(buildah from sentinel)
expect_output "the image runs the demo" 'ledger counts 0.26 of 0.26 USD.* exit=0$' buildah run "$container" -- "${start_command[0]}" demo
expect_output "the proxy refuses to start without client authentication" 'anyone who can connect.* exit=1$' buildah run "$container" -- "${start_command[@]}"
expect_output "the health check fails when no proxy is running" 'no proxy answers.* exit=1$' buildah run "$container" -- "${health_command[@]}"

for compose_files in "deploy/compose.yaml" "deploy/compose.yaml deploy/compose.postgres.yaml"; do
  echo "--- $compose_files"
  COMPOSE_FILE=${compose_files// /:} unshare --mount --net --pid --fork --kill-child --mount-proc bash tests/image/project.sh
done
