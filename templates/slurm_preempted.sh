# Whether Slurm is preempting the job $1, and its QOS or its partition would have it requeued.
is_preempted() {
    local shown mode qos partition
    shown=$(scontrol --oneliner show job "$1") && [[ $shown == *" PreemptTime="[0-9]* ]] || return
    qos=$(grep -o ' QOS=[^ ]*' <<<"$shown" | head -n 1) partition=$(grep -o ' Partition=[^ ]*' <<<"$shown" | head -n 1)
    if [[ $(scontrol show config) == *preempt/qos* ]]; then
        mode=$(sacctmgr --noheader --parsable2 show qos "${qos#*=}" format=preemptmode)
        [[ ${mode:-cluster} != cluster ]] || mode=$(scontrol show config | grep '^PreemptMode')
    else
        mode=$(scontrol show partition "${partition#*=}" | grep -o 'PreemptMode=[^ ]*')
    fi
    [[ ${mode^^} == *REQUEUE* ]]
}
