# shellcheck shell=bash

# print_median LABEL COMMAND...: runs COMMAND five times and prints the median. COMMAND must print
# its duration in seconds. @N@ in an argument is replaced with a unique id in each iteration.
print_median() {
    local iteration arguments=("${@:2}")
    for iteration in 1 2 3 4 5; do
        "${arguments[@]//@N@/$$-$iteration}"
    done | sort -n | awk -v label="$1" 'NR == 3 { printf "%8.1f ms  %s\n", 1000 * $1, label }'
}
