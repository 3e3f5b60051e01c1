# shellcheck shell=bash
# Starts a node for the scripts that test it with external tools.

# start_node ARGUMENT...: builds carom and runs `carom serve` with the arguments until the script exits.
# Sets node_url, api_key and data_directory.
start_node() {
    cargo build --quiet --locked --bin carom
    # No inherited variable may point this node at real data, or make it fetch target URLs.
    unset "${!CAROM_@}"
    data_directory=$(mktemp -d)
    api_key=a-key-for-this-run-only
    : >"$data_directory/stdout"
    target/debug/carom serve --listen 127.0.0.1:0 --data-dir "$data_directory" --api-key "$api_key" \
        --log-format json "$@" >"$data_directory/stdout" 2>"$data_directory/log" &
    node_pid=$!
    trap 'kill "$node_pid"; wait; rm -r "$data_directory"' EXIT
    # shellcheck disable=SC2034 # The caller reads node_url.
    until node_url=$(grep -om 1 'http://[0-9.:]*' "$data_directory/stdout"); do
        kill -0 "$node_pid" || { cat "$data_directory/log" && exit 1; }
        sleep 0.1
    done
}

# check_node_log: fails if the node has logged an error.
check_node_log() {
    ! grep '"level":"ERROR"' "$data_directory/log"
}
