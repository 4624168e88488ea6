# What a rented container runs at every start, after lines that set the variables in capitals. It needs a POSIX shell,
# coreutils, tar and curl. Comments and indentation are not sent.
# Nothing that becomes of the provider's terminal or log may end the timer.
trap '' HUP PIPE
export HOME=/root
began=$(date +%s)
# Both limits hold, so neither a restart nor a slow clock puts the end off.
until_left() {
    while now=$(date +%s); [ $((now + $1)) -lt "$DEADLINE" ] && [ $((now + $1 - began)) -lt "$SPAN" ]; do sleep 1; done
}
(
    # The node stops first, so that its last events reach the coordinator.
    until_left "$NOTICE"
    [ ! -e "$FOLDER/pid" ] || kill "$(cat "$FOLDER/pid")"
    until_left 0
    echo "baton: the deadline has come"
    # Success ends this loop with the container. The key stays out of the command line.
    while :; do
        printf 'Authorization: Bearer %s\n' "$CONTAINER_API_KEY" |
            curl -sS -m 30 -H @- -X DELETE "$API/api/v0/instances/$CONTAINER_ID/"
        sleep 4
    done
) </dev/null &
umask 077
mkdir -p "$FOLDER" "$HOME/.ssh"
cd "$FOLDER" || exit
rm -f failed pid
printf '\n%s\n' "$SSH_KEY" >>"$HOME/.ssh/authorized_keys"
fail() {
    echo "baton: $1"
    echo "$1" >failed.part
    mv failed.part failed
    exit 1
}
# They are base64, in pieces, so that the provider has nothing to quote, split or cut.
settings() {
    index=0
    while eval "piece=\$RENTAL_$index"; [ -n "$piece" ]; do
        printf %s "$piece"
        index=$((index + 1))
    done | base64 -d
}
install_package() {
    url=$(eval "$(settings | head -n 1)"; printf %s "$url")
    if [ -n "$url" ]; then
        printf 'url = "%s"\n' "$url" |
            curl -K - -gfsSL --retry 3 --max-filesize "$BYTES" -o package.part || fail "the package could not be fetched"
        mv package.part package.tar
    fi
    until [ -e package.tar ]; do sleep 0.2; done
    [ "$(sha256sum <package.tar)" = "$SHA256  -" ] || fail "the package's SHA-256 is not that of --package"
    tar -xf package.tar && baton-node-agent/baton install --prefix /usr/local || fail "the install failed"
    touch installed
    rm -rf package.tar baton-node-agent
}
main() {
    command -v curl >/dev/null && [ -n "$CONTAINER_API_KEY" ] && [ -n "$CONTAINER_ID" ] ||
        fail "it could not destroy itself, for want of curl or of a key of its own"
    text=$(settings)
    [ "$(printf %s "$text" | sha256sum)" = "$SETTINGS_SHA256  -" ] || fail "its settings arrived damaged"
    [ -e installed ] || install_package
    tries=0
    while [ $tries -lt 3 ]; do
        since=$(date +%s)
        (unset CONTAINER_API_KEY; eval "$text"; exec /usr/local/bin/baton serve) &
        echo $! >pid
        wait $!
        status=$?
        rm -f pid
        # It was asked to stop, or a setting is wrong.
        case $status in 0 | 2 | 130 | 143) break ;; esac
        tries=$(($(date +%s) - since < 300 ? tries + 1 : 1))
        sleep 2
    done
    fail "the node ended with status $status"
}
main </dev/null 2>&1 | tee -a output.log
wait
