# shellcheck shell=bash
# root.img, with UCX, libfabric, both MPIs and a compiler in place of the release's own list.
export PACKAGE_LIST=packages.middleware
# shellcheck source=/dev/null
. ./root.sh
