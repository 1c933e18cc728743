# Runs containerd and a kubelet. A kubelet changes its host, so this is the first process of new
# mount and PID namespaces, and it hides what the two would write to before it starts either.
#
# Arguments: the folder with their settings, then the kubelet's command line.
set -eu
[ $$ -eq 1 ] || { echo "refusing to run a kubelet outside a PID namespace" >&2; exit 1; }
folder=$1
shift

for scratch in /run /var/log /var/lib; do
    mount -t tmpfs tmpfs "$scratch"
done

# These are host-wide. The kubelet leaves alone any that already has the value it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp /run/sysctl.XXXXXX)
    echo "${setting#*=}" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/${setting%=*}"
done

socket=/run/containerd/containerd.sock
containerd --config "$folder/containerd.toml" &
daemon=$!
until [ -S $socket ]; do
    kill -0 $daemon
    sleep 0.1
done
for image in "$folder"/image*.tar; do
    ctr --address $socket -n k8s.io images import --snapshotter native "$image"
done

# Not exec: as the first process, the shell reaps what containers leave behind.
"$@"
