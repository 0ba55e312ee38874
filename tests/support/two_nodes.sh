#!/bin/sh
# Stands in for `srun`: two torchrun nodes of one rank each, which meet on loopback. Usage: two_nodes.sh PORT SCRIPT
for node in 0 1; do
    GLOO_SOCKET_IFNAME=lo torchrun --nnodes 2 --nproc-per-node 1 --node-rank $node \
        --master-addr 127.0.0.1 --master-port "$1" "$2" &
    nodes="$nodes $!"
done
for node in $nodes; do wait "$node" || exit; done
