#!/usr/bin/env bash
# A one-node Slurm on loopback, for trying rl-sweep --slurm. It has no authentication, so use it
# only on a machine of your own. It needs root, and Debian's slurmctld, slurmd and slurm-client.
#
#     tests/slurm/cluster.sh start FOLDER && export SLURM_CONF=FOLDER/slurm.conf
#     tests/slurm/cluster.sh stop FOLDER
set -euo pipefail
[[ $# == 2 && $1 =~ ^(start|stop)$ ]] || { echo "usage: $0 start|stop FOLDER" >&2; exit 2; }
mkdir -p "$2"
folder=$(realpath "$2")
export SLURM_CONF=$folder/slurm.conf

if [[ $1 == stop ]]; then
    scancel --partition=test
    while [[ -n $(squeue --noheader) ]]; do sleep 1; done
    scontrol shutdown
    while [[ -e $folder/slurmd.pid ]] && kill -0 "$(cat "$folder/slurmd.pid")" 2> /dev/null; do
        sleep 1
    done
    exit
fi

cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
StateSaveLocation=$folder
SlurmdSpoolDir=$folder
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=test Nodes=localhost Default=YES State=UP
CONF
slurmctld -D > "$folder/slurmctld.log" 2>&1 &
slurmd -D -N localhost > "$folder/slurmd.log" 2>&1 &
for _ in {1..30}; do
    sleep 1
    [[ $(sinfo --noheader --format=%T) == idle ]] && exit
done
echo "Slurm did not start: see the logs in $folder" >&2
exit 1
